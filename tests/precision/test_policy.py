import copy
import itertools
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

from accel_ext import Accelerator, PrecisionError, PrecisionPolicy
from accel_ext.causal_lm import causal_lm_loss
from tests.support import (
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    own_loss,
    regression_batches,
    stock_loop,
    tiny_lm,
    token_batches,
    weights,
)


def dtypes(module):
    return {p.dtype for p in module.parameters()}


def adamw(model, rate=1e-3):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)


@pytest.fixture(params=["stock loop", *MODES])
def train(request):
    """Each rule holds with only the import changed, and through `make_step` in every mode."""

    def run(accelerator, loss_fn, model, optimizer, batches):
        if request.param == "stock loop":
            bare = (lambda m, b: loss_fn(m, b).loss) if loss_fn is causal_lm_loss else loss_fn
            return stock_loop(accelerator, bare, model, optimizer, batches)
        step = accelerator.make_step(loss_fn, model, optimizer, **MODES[request.param])
        return [step(batch).loss.item() for batch in batches]

    return run


# A language model takes seconds to trace, and "both" runs the same graphs uncaptured while it warms up.
traced_once = pytest.mark.parametrize("train", ["stock loop", "eager", "capture", "both"], indirect=True)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_argument_order_does_not_matter(order):
    model, teacher = mlp().half(), mlp().requires_grad_(False)
    objects = [model, teacher, adamw(model)]
    accelerator_on("cpu", "fp16").prepare(*(objects[i] for i in order))
    assert dtypes(model) == {torch.float32} and teacher[0].weight.dtype == torch.float16
    assert all(a is b for a, b in zip(objects[2].param_groups[0]["params"], model.parameters(), strict=True))


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_half_loaded_model_equals_the_same_weights_in_fp32(train, precision):
    results = []
    for model in (mlp().half(), mlp().half().float()):
        accelerator = accelerator_on("cpu", precision)
        model, optimizer = accelerator.prepare(model, adamw(model))
        train(accelerator, mse, model, optimizer, regression_batches(5))
        results.append(weights(model))
    assert_same(*results)
    assert not torch.equal(results[0]["0.weight"], mlp().half().float()[0].weight)


def test_half_inputs_still_reach_an_upcast_model():
    model = mlp().half()
    assert accelerator_on().prepare(model)(torch.ones(1, 8).half()).dtype == torch.float32


def test_small_updates_move_every_weight_of_a_bf16_model(train):
    accelerator, model = accelerator_on("cpu", "bf16"), mlp().bfloat16()
    model, optimizer = accelerator.prepare(model, adamw(model, 1e-5))
    before = weights(model)
    train(accelerator, mse, model, optimizer, regression_batches(20))
    assert all((value != before[name]).all() for name, value in weights(model).items())


@traced_once
@pytest.mark.parametrize("way", ["modules_to_save", "add_adapter"])
def test_lora_on_a_half_base(train, way):
    model = tiny_lm().half()
    if way == "add_adapter":
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    else:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]))
    accelerator = accelerator_on("cpu", "fp16")
    model, optimizer = accelerator.prepare(model, adamw(model, 1e-2))
    losses = train(accelerator, causal_lm_loss, model, optimizer, token_batches(1) * 5)
    assert all(p.dtype == (torch.float32 if p.requires_grad else torch.float16) for p in model.parameters())
    assert losses[-1] < losses[0]


@traced_once
@pytest.mark.parametrize(("family", "precision"), [("gpt2", "no"), ("llama", "no"), ("llama", "bf16")])
def test_partly_frozen_half_model(train, family, precision):
    model = tiny_lm(family, tie_word_embeddings=False).half()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".1." in name)
    batches = token_batches(1) * 4
    expected = own_loss(copy.deepcopy(model).float(), batches[0]).item()
    accelerator = accelerator_on("cpu", precision)
    model, optimizer = accelerator.prepare(model, adamw(model))
    losses = train(accelerator, causal_lm_loss, model, optimizer, batches)
    assert losses[0] == pytest.approx(expected, rel=1e-5 if precision == "no" else 1e-2) and losses[-1] < losses[0]


def test_rope_frequencies_are_not_cast():
    model = tiny_lm().requires_grad_(False)
    before = model.model.rotary_emb.inv_freq.clone()
    accelerator_on("cpu", "bf16").prepare(model)
    assert model.lm_head.weight.dtype == torch.bfloat16 and model.model.norm.weight.dtype == torch.float32
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, before, rtol=0, atol=0)


def test_modules_that_the_model_keeps_in_fp32_stay_so_and_compute_so():
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2)
    model = transformers.T5EncoderModel(config).eval().requires_grad_(False)
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense
    feed_forward.wo.weight *= 1e5  # as in real T5, its outputs pass 65504
    ids = torch.arange(8)[None]
    expected = model(ids).last_hidden_state
    accelerator_on("cpu", "fp16").prepare(model)
    assert (feed_forward.wo.weight.dtype, feed_forward.wi.weight.dtype) == (torch.float32, torch.float16)
    torch.testing.assert_close(model(ids).last_hidden_state, expected, rtol=0, atol=0.02)


class Vae(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 8), nn.GroupNorm(2, 8), nn.Linear(8, 4)
        self.codebook = nn.Parameter(torch.randn(4, 4))
        self.gain = gain
        self.requires_grad_(False)

    def encode(self, x):
        return self.down(self.norm(self.up(x * self.gain))) @ self.codebook

    def forward(self, x):
        return self.encode(x)


@pytest.mark.parametrize("entry", ["module", "vae", "v*"])
def test_keep_fp32_survives_large_activations(entry):
    x = torch.randn(3, 8)
    plain = accelerator_on("cpu", "fp16").prepare(Vae(1e6))
    assert not plain(x).isfinite().all()
    model = nn.ModuleDict({"vae": Vae(1e6), "other": Vae()})
    expected = model.vae.encode(x)
    policy = PrecisionPolicy(keep_fp32=(model.vae if entry == "module" else entry,))
    accelerator = accelerator_on("cpu", "fp16", precision_policy=policy)
    accelerator.prepare(model)
    with accelerator.autocast():
        assert torch.equal(model.vae.encode(x), expected) and torch.equal(model.vae(x), expected)
    assert model.other.up.weight.dtype == torch.float16


def test_keep_fp32_that_matches_nothing_is_an_error():
    accelerator, model = accelerator_on("cpu", "bf16", precision_policy=PrecisionPolicy(keep_fp32=("typo",))), mlp()
    model, optimizer = accelerator.prepare(model, adamw(model))
    with pytest.raises(PrecisionError, match="typo"):
        stock_loop(accelerator, mse, model, optimizer, regression_batches(1))


def test_weight_too_large_for_fp16_is_left_wider_and_reported():
    model, accelerator = Vae(), accelerator_on("cpu", "fp16")
    model.up.weight[0, 0] = 1e6
    accelerator.prepare(model)
    assert (model.up.weight.dtype, model.down.weight.dtype) == (torch.float32, torch.float16)
    assert "too large for float16" in accelerator.precision_report()
    assert model(torch.randn(2, 8)).isfinite().all()


@pytest.mark.parametrize("loaded", [torch.float32, torch.float16])
def test_frozen_module_works_outside_autocast(loaded):
    model, x = Vae(), torch.randn(3, 8)
    expected = model.encode(x)
    accelerator_on("cpu", "fp16").prepare(model.to(loaded))
    for candidate in (model, copy.deepcopy(model)):
        torch.testing.assert_close(candidate.encode(x), expected, rtol=0, atol=0.02)
        assert candidate.up(x).dtype == torch.float32


def test_frozen_half_batch_norm_keeps_updating_its_statistics():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).half().requires_grad_(False)
    accelerator_on().prepare(model)
    assert model(torch.randn(5, 8) + 3).isfinite().all() and model[1].running_mean.any()


def test_ties_norms_and_quantised_weights():
    model = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 4), "n": nn.LayerNorm(4)})
    model.q = nn.Linear(4, 4)
    model.requires_grad_(False).a.requires_grad_(True)
    model.b.weight = model.a.weight
    model.c.weight = nn.Parameter(model.a.weight.data, requires_grad=False)
    model.q.weight = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    accelerator = accelerator_on("cpu", "bf16")
    model, optimizer = accelerator.prepare(model, adamw(model))
    accelerator.make_step(lambda m, x: m.a(x).sum(), model, optimizer)(torch.ones(4))
    assert model.b.weight is model.a.weight and model.c.weight.data_ptr() == model.a.weight.data_ptr()
    assert model.a.weight.dtype == model.n.weight.dtype == model.q.bias.dtype == torch.float32
    assert (model.q.weight.dtype, model.b.bias.dtype) == (torch.int8, torch.bfloat16)


def test_frozen_weight_held_by_an_optimizer_keeps_its_master(train):
    accelerator, model = accelerator_on("cpu", "bf16"), mlp()
    model[0].requires_grad_(False)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    train(accelerator, mse, model, optimizer, regression_batches(4))
    assert_same(model[0], mlp()[0])
    model[0].requires_grad_(True)
    train(accelerator, mse, model, optimizer, regression_batches(4))
    assert (model[0].weight != mlp()[0].weight).all()


def test_optimizer_prepared_later_gets_masters_and_a_warning():
    accelerator, model = accelerator_on("cpu", "bf16"), mlp()
    model[0].requires_grad_(False)
    accelerator.prepare(model)
    with pytest.warns(UserWarning, match="in one call"):
        accelerator.prepare(torch.optim.AdamW(model.parameters()))
    assert dtypes(model) == {torch.float32}


def test_unfreezing_a_half_weight_names_the_fix(train):
    accelerator, model = accelerator_on("cpu", "bf16"), mlp()
    model[0].requires_grad_(False)
    model, optimizer = accelerator.prepare(model, adamw(model))
    model[0].requires_grad_(True)
    with pytest.raises(PrecisionError, match=r"0\.weight.*before prepare"):
        train(accelerator, mse, model, optimizer, regression_batches(1))


@torch.no_grad()
def average(way, ema, model):
    if way == "load_state_dict":
        ema.load_state_dict({k: 0.999 * v + 0.001 * model.state_dict()[k] for k, v in ema.state_dict().items()})
    for target, source in zip(ema.parameters(), model.parameters(), strict=True):
        if way == "in place":
            target.mul_(0.999).add_(source, alpha=0.001)
        elif way == "through data":
            target.data.mul_(0.999).add_(source.data, alpha=0.001)
        elif way == "assigning data":
            target.data = (target.data * 0.999 + source.data * 0.001).to(target.dtype)


@pytest.mark.parametrize("way", ["in place", "through data", "assigning data", "load_state_dict"])
@pytest.mark.parametrize("kept", [False, True])
def test_moving_average_is_refused_unless_kept_in_fp32(way, kept):
    model, ema = mlp(), mlp(seed=1).requires_grad_(False)
    accelerator = accelerator_on("cpu", "bf16", precision_policy=PrecisionPolicy(keep_fp32=(ema,) * kept))
    model, ema, optimizer = accelerator.prepare(model, ema, adamw(model))
    step, batch = accelerator.make_step(mse, model, optimizer), regression_batches(1)[0]
    step(batch)
    ema.load_state_dict(weights(ema))  # loses nothing, so it is allowed
    ema.to("cpu")
    step(batch)
    average(way, ema, model)
    if kept:
        step(batch)
        assert (ema[0].weight != mlp(seed=1)[0].weight).all()
    else:
        with pytest.raises(PrecisionError, match="keep_fp32"):
            step(batch)


@pytest.mark.parametrize("and_back", [False, True])
def test_half_on_the_live_model_is_named(train, and_back):
    accelerator, model = accelerator_on("cpu", "fp16"), mlp()
    model, optimizer = accelerator.prepare(model, adamw(model))
    train(accelerator, mse, model, optimizer, regression_batches(4))
    model.half().float() if and_back else model.half()
    with pytest.raises(PrecisionError, match=r"\d\.(weight|bias)"):
        train(accelerator, mse, model, optimizer, regression_batches(1))


@traced_once
def test_fp32_validation_leaves_training_unchanged(train):
    def run(validates):
        model = peft.get_peft_model(tiny_lm(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
        wide = copy.deepcopy(model)
        accelerator = accelerator_on("cpu", "bf16")
        model, optimizer = accelerator.prepare(model, adamw(model))
        batches = token_batches(4)
        train(accelerator, causal_lm_loss, model, optimizer, batches)
        if validates:
            wide.load_state_dict(model.state_dict())
            with accelerator.full_precision(), torch.no_grad():
                assert_same(model(**batches[0]).logits, wide(**batches[0]).logits, 1e-6)
        train(accelerator, causal_lm_loss, model, optimizer, batches)
        return model

    assert_same(run(True), run(False))


def test_error_policy_names_the_weights_and_changes_nothing():
    model = mlp().half()
    with pytest.raises(PrecisionError, match=r"0\.weight"):
        accelerator_on(precision_policy=PrecisionPolicy(on_half_trainable="error")).prepare(model)
    assert dtypes(model) == {torch.float16}


@pytest.mark.parametrize(
    ("precision", "asked", "expected"),
    [("no", "auto", torch.float32), ("fp16", None, torch.float32), ("no", torch.bfloat16, torch.bfloat16)],
)
def test_frozen_dtype(precision, asked, expected):
    model = accelerator_on("cpu", precision, precision_policy=PrecisionPolicy(frozen_dtype=asked)).prepare(Vae())
    assert model.up.weight.dtype == expected and model(torch.ones(1, 8)).isfinite().all()


@pytest.mark.parametrize("bad", [{"master_weights": "fp16"}, {"frozen_dtype": torch.int8}, {"keep_fp32": (3,)}])
def test_bad_policy_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PrecisionPolicy(**bad)


def test_report_and_preparing_twice():
    accelerator, model = accelerator_on("cpu", "bf16"), mlp().half()
    model[0].requires_grad_(False)
    report = (accelerator.prepare(model), accelerator.precision_report())[1]
    rows = [line.split() for line in report.splitlines()]
    assert ["Sequential.0", "frozen", "float16", "bfloat16", "frozen_dtype", "288"] in rows
    assert ["Sequential.4", "trainable", "float16", "float32", "fp32", "master", "272"] in rows
    assert (accelerator.prepare(model), accelerator.precision_report())[1] == report


def test_unwrapped_model_pickles():
    accelerator, model = accelerator_on("cpu", "bf16"), mlp()
    model[0].requires_grad_(False)
    model, optimizer = accelerator.prepare(model, adamw(model))
    accelerator.make_step(mse, model, optimizer)(regression_batches(1)[0])
    assert_same(pickle.loads(pickle.dumps(accelerator.unwrap_model(model, keep_fp32_wrapper=False))), model)


@pytest.mark.parametrize("layout", ["fp32", "compact"])
def test_trainer_gets_the_policy_with_one_line(tmp_path, layout):
    def train(model, adopt):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=20, learning_rate=1e-5, bf16=True, use_cpu=True, report_to=[], save_strategy="no"
        )
        data = [{key: value[0] for key, value in batch.items()} for batch in token_batches(16)]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        if adopt:
            Accelerator.adopt(trainer.accelerator, PrecisionPolicy(master_weights=layout))
        trainer.train()
        return trainer.accelerator.get_state_dict(model)["model.norm.weight"]

    assert (train(tiny_lm().bfloat16(), adopt=False) == 1).all()
    assert (train(tiny_lm().bfloat16(), adopt=True) != 1).all()


def test_adapter_that_reparametrizes_a_frozen_weight_is_no_write():
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["self_attn.q_proj.weight"])
    accelerator, model = accelerator_on("cpu", "bf16"), peft.get_peft_model(tiny_lm(), config)
    step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, adamw(model, 1e-2)))
    losses = [step(batch).loss for batch in token_batches(1) * 4]
    assert losses[-1] < losses[0]


def test_frozen_constant_stored_as_a_parameter_is_not_cast():
    model = mlp()
    model.frequencies = nn.Parameter(torch.rand(4, 4), requires_grad=False)
    assert accelerator_on("cpu", "bf16").prepare(model).frequencies.dtype == torch.float32


def test_moving_average_that_was_loaded_in_half_gets_a_warning():
    model, ema, accelerator = mlp().bfloat16(), mlp().bfloat16().requires_grad_(False), accelerator_on("cpu", "bf16")
    model, ema, optimizer = accelerator.prepare(model, ema, adamw(model))
    with pytest.warns(UserWarning, match="keep_fp32"):
        for batch in regression_batches(2):
            stock_loop(accelerator, mse, model, optimizer, [batch])
            average("through data", ema, model)


def test_a_card_without_bf16_is_left_no_bf16_tensor(monkeypatch):
    def prepared():
        model = peft.get_peft_model(tiny_lm().bfloat16(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
        return accelerator_on("cpu", "fp16").prepare(model)

    elsewhere, (batch,) = prepared(), token_batches(1)
    monkeypatch.setattr("accel_ext.precision.casting.has_bf16", lambda device: False)
    on_a_t4 = prepared()
    assert dtypes(elsewhere) - dtypes(on_a_t4) == {torch.bfloat16}
    assert_same(own_loss(on_a_t4, batch), own_loss(elsewhere, batch), 1e-3)
