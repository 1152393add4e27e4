import copy
import gc

import pytest
import torch
from torch import nn

from accel_ext import PrecisionError, PrecisionPolicy
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.causal_lm.plan.memory import LiveBytes
from accel_ext.optim.rules.adam import Adam
from accel_ext.precision import compact, layout
from tests.support import (
    DTYPES,
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    poisoned,
    regression_batches,
    stock_loop,
    tiny_lm,
    token_batches,
)

COMPACT = PrecisionPolicy(master_weights="compact")
both_halves = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def prepared(model, precision, device="cpu", policy=COMPACT, inductor=False, **options):
    accelerator = accelerator_on(device, precision, inductor, precision_policy=policy)
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **options))


def run(way, accelerator, loss_fn, model, optimizer, batches, clip=None):
    if way == "stock loop":
        return stock_loop(accelerator, loss_fn, model, optimizer, batches, clip=clip)
    step = accelerator.make_step(loss_fn, model, optimizer, max_grad_norm=clip, **MODES[way])
    return [step(batch).loss.item() for batch in batches]


@both_halves
def test_weight_and_remainder_are_the_fp32_number(precision, device):
    dtype = DTYPES[precision]
    master = (torch.randn(200_000) * 10 ** torch.empty(200_000).uniform_(-12, 4)).to(device)
    master = torch.cat([master, torch.tensor([0.0, -0.0, 1.0, 2 - 2**-23, 1 + 2**-8, 1 + 2**-11], device=device)])
    weight, remainder = compact.split(master, dtype)
    joined = compact.join(weight, remainder)
    exact = master.abs() > (1.6e-5 if precision == "fp16" else -1)
    assert torch.equal(joined[exact], master[exact]) and (joined - master).abs().max() < 1e-10
    assert ((weight.float() - master).abs() <= (master.to(dtype).float() - master).abs() + 2e-12).all()
    assert_same(compact.split(joined, dtype), (weight, remainder))


@both_halves
@pytest.mark.parametrize("way", ["stock loop", "capture", "compile"])
def test_tiny_updates_add_up(precision, way, device):
    model = nn.ParameterList([torch.ones(64)])
    accelerator, model, optimizer = prepared(model, precision, device, inductor=True, lr=1e-6, weight_decay=0)
    batches = [torch.ones((), device=device)] * 100
    run(way, accelerator, lambda m, x: (m[0].float() * x).mean(), model, optimizer, batches)
    assert model[0].dtype == DTYPES[precision]
    assert_same(1 - accelerator.get_state_dict(model)["0"], torch.full((64,), 1e-4), 2e-6)


def test_second_moment_decays():
    accelerator, model, optimizer = prepared(nn.ParameterList([torch.ones(64)]), "bf16", lr=0)
    step = accelerator.make_step(lambda m, x: (m[0] * x).sum(), model, optimizer)
    step(torch.ones(()))
    for _ in range(2000):
        step(torch.zeros(()))
    assert_same(optimizer.state[model[0]]["exp_avg_sq"].float() * 1000, torch.full((64,), 0.999**2000), 0.01)


@pytest.mark.traces_updates
@both_halves
@pytest.mark.parametrize("way", ["stock loop", *MODES])
def test_trains_like_the_fp32_layout(precision, way, device):
    batches = regression_batches(4, device=device) * 6
    batches[5] = poisoned(batches[5])
    losses = []
    for policy, its_way in ((COMPACT, way), (PrecisionPolicy(), "eager")):
        accelerator, model, optimizer = prepared(mlp(), precision, device, policy, lr=1e-2)
        losses.append(run(its_way, accelerator, mse, model, optimizer, batches, clip=0.5))
    assert losses[0] == pytest.approx(losses[1], rel=0.02) and losses[0][-1] < 0.6 * losses[0][3]


def tensor_bytes():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided)
    return sum({x.untyped_storage()._cdata: x.untyped_storage().nbytes() for x in tensors if x.is_cpu}.values())


@pytest.mark.parametrize("way", ["stock loop", "eager"])
def test_ten_bytes_per_parameter_and_never_a_second_copy(way):
    before = tensor_bytes()
    with LiveBytes() as live:
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False, dtype=torch.bfloat16) for _ in range(32)))
        count = sum(p.numel() for p in model.parameters())
        accelerator, model, optimizer = prepared(model, "bf16")
        run(way, accelerator, lambda m, x: m(x).float().sum(), model, optimizer, [torch.ones(1, 512)] * 2, clip=1.0)
    assert 9.9 < (tensor_bytes() - before) / count < 10.01
    assert live.peak / count < 10.5


@both_halves
def test_checkpoints_resume_exactly_and_cross_layouts(precision, tmp_path):
    def start(policy):
        accelerator, model, optimizer = prepared(tiny_lm("gpt2"), precision, policy=policy)
        return accelerator, model, optimizer, accelerator.make_step(causal_lm_loss, model, optimizer)

    batches = token_batches(6)
    accelerator, model, optimizer, step = start(COMPACT)
    for index, batch in enumerate(batches):
        if index == 3:
            accelerator.save_state(tmp_path / "compact")
            halfway = accelerator.get_state_dict(model)
            by_hand = copy.deepcopy((model.state_dict(), optimizer.optimizer.state_dict()))
        step(batch)
    final = accelerator.get_state_dict(model)

    def finishes_alike(load):
        accelerator, model, optimizer, step = start(COMPACT)
        load(accelerator, model, optimizer)
        assert_same(accelerator.get_state_dict(model), halfway)
        for batch in batches[3:]:
            step(batch)
        assert_same(accelerator.get_state_dict(model), final)

    finishes_alike(lambda a, m, o: a.load_state(tmp_path / "compact"))
    finishes_alike(lambda a, m, o: (o.optimizer.load_state_dict(by_hand[1]), m.load_state_dict(by_hand[0])))
    accelerator, model, optimizer, step = start(PrecisionPolicy())
    accelerator.load_state(tmp_path / "compact")
    assert_same(model, halfway)
    accelerator.save_state(tmp_path / "fp32")
    finishes_alike(lambda a, m, o: a.load_state(tmp_path / "fp32"))


def test_the_fp16_update_has_no_bf16_in_it_which_a_t4_could_not_compile(monkeypatch):
    dtypes, kernel = set(), Adam.kernel
    monkeypatch.setattr(Adam, "kernel", lambda *args: (dtypes.update(x.dtype for x in args[1]), kernel(*args)))
    accelerator, model, optimizer = prepared(tiny_lm(), "fp16")
    step = accelerator.make_step(causal_lm_loss, model, optimizer)
    for batch in token_batches(8):
        step(batch)
    assert torch.float16 in dtypes and torch.bfloat16 not in dtypes
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.bfloat16}


def test_saved_parameters_are_plain_half_ones(tmp_path):
    _, model, _ = prepared(tiny_lm(), "bf16")
    torch.save(dict(model.named_parameters()), tmp_path / "parameters.pt")
    loaded = torch.load(tmp_path / "parameters.pt").values()
    assert all(map(compact.is_compact, model.parameters())) and not any(map(compact.is_compact, loaded))


def test_zeroing_a_weight_by_hand_stays_finite():
    accelerator, model, optimizer = prepared(mlp(), "bf16")
    model[0].weight.data.zero_()
    run("eager", accelerator, mse, model, optimizer, regression_batches(2))
    assert model[0].weight.abs().max() < 0.01


def test_what_it_cannot_serve_is_refused():
    model = mlp()
    with pytest.raises(PrecisionError, match="SGD"):
        accelerator_on("cpu", "bf16", precision_policy=COMPACT).prepare(model, torch.optim.SGD(model.parameters(), 1))
    assert_same(model, mlp())
    with pytest.raises(PrecisionError, match="mixed_precision"):
        prepared(mlp(), "no")
    accelerator, model, optimizer = prepared(mlp(), "fp16")
    with pytest.raises(PrecisionError, match="clip_grad_norm_"):
        accelerator.unscale_gradients()
    with pytest.raises(PrecisionError, match="prepare"):
        optimizer.optimizer.step()


def test_clipping_reports_the_true_norm():
    reference, batch = mlp(), regression_batches(1)[0]
    mse(reference, batch).backward()
    accelerator, model, _ = prepared(mlp(), "fp16")
    accelerator.backward(mse(model, batch))
    expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    assert_same(accelerator.clip_grad_norm_(model.parameters(), 0.1), expected, 2e-3)
    assert_same(accelerator.clip_grad_norm_(model.parameters(), 1.0), torch.tensor(0.1), 1e-3)


@pytest.mark.parametrize(("count", "expected"), [(2_594_000_000, "compact"), (1_500_000_000, "fp32")])
def test_auto_on_a_40_gb_card(count, expected):
    choice, reason = layout.choose_layout(count, 0, int(39.39 * 2**30), None)
    assert choice == expected and "39.39 GiB" in reason


def test_auto_acts_on_its_choice_and_logs_why(monkeypatch, caplog):
    monkeypatch.setattr(layout, "card_memory", lambda device: 4000)
    _, model, _ = prepared(mlp().half(), "fp16", policy=PrecisionPolicy())
    assert model[0].weight.dtype == torch.float16 and "master_weights: compact" in caplog.text
