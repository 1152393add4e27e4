"""QLoRA by import. The reference is a plain loop over peft's and bitsandbytes' own layers."""

import copy

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers.quantizers import AutoHfQuantizer

from accel_ext import Accelerator, CaptureError, PrecisionError, PrecisionPolicy
from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, sequence_logprobs, supports_packing
from tests.quantised import quantised_lm, trainable, with_lora
from tests.support import (
    CAPTURE,
    MODES,
    accelerator_on,
    assert_same,
    own_loss,
    plain_loop,
    stock_loop,
    tiny_lm,
    token_batches,
)

bnb = pytest.importorskip("bitsandbytes")
BF16, FP16 = torch.bfloat16, torch.float16


def sgd(model):
    return torch.optim.SGD(trainable(model).values(), 0.05)


def layers(model):
    return [module for module in model.modules() if isinstance(module, bnb.nn.Linear4bit)]


def codes(model):
    return [(m.weight.dtype, m.weight.data.view(torch.uint8).cpu().flatten().tolist()) for m in layers(model)]


def padded_batches(count, device="cpu"):
    batches = token_batches(count, rows=3, device=device)
    for index, batch in enumerate(batches):
        lengths = torch.tensor([16, 3 + index % 2, 5], device=device)
        batch["attention_mask"] = (torch.arange(16, device=device) < lengths[:, None]).long()
        batch["labels"].masked_fill_(batch["attention_mask"] == 0, -100)
    return batches


def stepped(model, batches, mode, precision="no", device="cpu", loss=causal_lm_loss, **options):
    accelerator = accelerator_on(device, precision, **options)
    step = accelerator.make_step(loss, *accelerator.prepare(model, sgd(model)), **MODES[mode])
    return step, [step(batch).loss.item() for batch in batches]


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("no", {}),
        ("no", {"family": "gpt2", "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}),
        ("no", {"family": "qwen2", "bnb_4bit_compute_dtype": FP16, "bnb_4bit_quant_storage": FP16}),
        ("no", {"llm_int8_skip_modules": []}),  # the head is quantised too
        ("bf16", {"dtype": BF16, "bnb_4bit_quant_storage": torch.float32}),
        ("bf16", {"family": "qwen2", "dtype": BF16, "bnb_4bit_compute_dtype": torch.float32}),  # transformers' default
        ("fp16", {"dtype": FP16, "bnb_4bit_quant_storage": BF16}),
        ("no", {"family": "gpt2", "load_in_8bit": True, "llm_int8_threshold": 0.0}),
    ],
)
def test_a_stock_loop_and_a_step_follow_the_plain_loop(precision, settings, device):
    reference, model, other = (with_lora(quantised_lm(device=device, **settings)) for _ in range(3))
    batches, before = token_batches(4, device=device), codes(model)
    expected, _ = plain_loop(own_loss, reference, sgd(reference), batches, precision=precision)
    accelerator = accelerator_on(device, precision)
    model, optimizer = accelerator.prepare(model, sgd(model))
    found = stock_loop(accelerator, own_loss, model, optimizer, batches)
    # On a GPU bitsandbytes has kernels of its own for so few rows, which round differently.
    assert found == (expected if device == "cpu" else pytest.approx(expected, rel=2e-3))
    assert_same(trainable(model), trainable(reference), 0 if device == "cpu" else 1e-3)
    step, found = stepped(other, batches, "capture", precision, device)
    assert found == pytest.approx(expected, rel=1e-5 if (precision, device) == ("no", "cpu") else 2e-3)
    assert step.stats.replays == 2 and codes(model) == codes(other) == before


def test_unpadded_batches_replay_exactly_and_compile_without_breaks(device):
    reference, *models = (with_lora(quantised_lm(device=device, sizes={"num_hidden_layers": 3})) for _ in range(4))
    batches = padded_batches(5, device)
    expected, _ = plain_loop(own_loss, reference, sgd(reference), batches)
    enable_activation_checkpointing(models[1])
    runs = [stepped(m, batches, x, device=device) for m, x in zip(models, ("eager", "capture", "both"), strict=True)]
    assert runs[1][1] == (runs[0][1] if device == "cpu" else pytest.approx(runs[0][1], rel=1e-5))
    for model, (step, losses) in zip(models[1:], runs[1:], strict=True):
        assert losses == pytest.approx(expected, rel=1e-5) and step.stats.replays >= 2
        assert_same(trainable(model), trainable(reference), 1e-5)
    assert "Graph break" not in step.explain() and not step._compiler.recompiles  # one graph serves every block


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_keeps_no_dequantised_weight(compiled):
    model = accelerator_on("cpu", "bf16").prepare(with_lora(quantised_lm()))
    mlp, saved = model.get_base_model().model.layers[0].mlp, []
    run = torch.compile(mlp, backend="aot_eager", fullgraph=True) if compiled else mlp
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        with torch.autocast("cpu", BF16):
            output = run(torch.randn(3, 32, requires_grad=True))
        output.sum().backward()
    assert 0 < max(x.numel() for x in saved if x.is_floating_point()) < 32 * 64


@pytest.mark.parametrize("kept", [(), ("input_layernorm",)])
def test_compiled_bridges_do_not_depend_on_the_registry_of_tree_types(kept):
    """Inductor writes to that registry whenever it compiles."""
    accelerator = accelerator_on("cpu", "bf16", precision_policy=PrecisionPolicy(keep_fp32=kept))
    model, graphs = accelerator.prepare(with_lora(quantised_lm(dtype=BF16))), []
    norm = model.get_base_model().model.layers[0].input_layernorm
    compiled = torch.compile(lambda x: norm(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for x in (torch.randn(2, 32), torch.randn(2, 32, dtype=BF16)) * 2:
        assert_same(compiled(x), norm(x))
        torch.utils._pytree.register_constant(type("New", (), {"__eq__": lambda *_: True, "__hash__": lambda _: 0}))
    assert len(graphs) == 2


def test_log_probabilities_and_their_gradients():
    reference, model, batch = with_lora(quantised_lm()), with_lora(quantised_lm()), padded_batches(1)[0]
    logits = reference(**batch).logits[:, :-1].transpose(1, 2)
    expected = -torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none").sum(dim=1)
    found = sequence_logprobs(accelerator_on().prepare(model), batch)
    torch.testing.assert_close(found, expected)
    ours, theirs = (
        torch.autograd.grad(x.mean(), [*trainable(m).values()]) for x, m in [(found, model), (expected, reference)]
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("widened", [False, True])
def test_every_weight_follows_the_policy(widened):
    model = quantised_lm("qwen2", BF16, bnb_4bit_quant_storage=BF16)
    model = with_lora(peft.prepare_model_for_kbit_training(model) if widened else model)
    attention = model.get_base_model().model.layers[0].self_attn
    attention.q_proj.base_layer.bias.requires_grad_()
    for parameter in trainable(model).values():  # as TRL does
        parameter.data = parameter.data.to(BF16)
    reference = copy.deepcopy(model)
    for parameter in trainable(reference).values():
        parameter.data = parameter.data.float()
    expected, _ = plain_loop(own_loss, reference, sgd(reference), token_batches(1), precision="bf16")
    bias, before = attention.q_proj.base_layer.bias.detach().float(), codes(model)
    step, losses = stepped(model, token_batches(4), "capture", "bf16")
    assert losses[0] == pytest.approx(expected[0], rel=2e-3) and step.stats.replays == 2 and codes(model) == before
    assert {p.dtype for p in trainable(model).values()} == {torch.float32}
    assert not torch.equal(attention.q_proj.base_layer.bias, bias)
    assert model.get_input_embeddings().weight.dtype == attention.k_proj.base_layer.bias.dtype == BF16


def test_an_optimizer_may_hold_the_packed_weights_and_a_bias_gets_its_gradient():
    reference, model = (with_lora(quantised_lm("gpt2", bnb_4bit_quant_storage=BF16), bias="all") for _ in range(2))
    expected, _ = plain_loop(own_loss, reference, sgd(reference), token_batches(3))
    accelerator, before = accelerator_on(), codes(model)
    model = accelerator.prepare(model)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.05))
    assert stock_loop(accelerator, own_loss, model, optimizer, token_batches(3)) == pytest.approx(expected, rel=1e-6)
    assert_same(trainable(model), trainable(reference), 1e-6)
    assert codes(model) == before and "quantised" in accelerator.precision_report()


@pytest.mark.parametrize("how", ["full_precision", "keep_fp32"])
def test_a_layer_can_be_made_to_compute_in_fp32(how):
    policy = PrecisionPolicy(keep_fp32=("q_proj",) if how == "keep_fp32" else ())
    accelerator = accelerator_on("cpu", "bf16", precision_policy=policy)
    layer = layers(accelerator.prepare(with_lora(quantised_lm(bnb_4bit_compute_dtype=BF16))))[0]
    x = torch.randn(40, 32)
    expected = x @ bnb.functional.dequantize_4bit(layer.weight, layer.quant_state).T
    with accelerator.full_precision() if how == "full_precision" else accelerator.autocast():
        torch.testing.assert_close(layer(x), expected)


def test_a_device_hook_still_runs():
    model, calls = with_lora(quantised_lm("gpt2", bnb_4bit_compute_dtype=BF16)), []
    hook = AlignDevicesHook("cpu")
    hook.post_forward = lambda module, output: calls.append(module) or output
    layer = add_hook_to_module(layers(model)[0], hook)
    own_loss(accelerator_on().prepare(model), token_batches(1)[0])
    assert calls == [layer] and layer.bias.dtype == torch.float32  # bitsandbytes' forward would have cast it


def test_evaluation_does_not_repack_the_weights():
    """The flag is what bitsandbytes sets on a CPU with AVX512-BF16. Repacking itself needs no such CPU."""
    sizes = {"hidden_size": 64, "head_dim": 16}
    model, stock = (with_lora(quantised_lm(sizes=sizes)) for _ in range(2))
    ids, before = token_batches(1)[0]["input_ids"], codes(model)
    with torch.no_grad():
        expected = stock(ids).logits, stock.eval().generate(input_ids=ids, max_new_tokens=3, do_sample=False)
    for layer in (*layers(model), *layers(stock)):
        layer.support_avx512bf16_for_cpu = True
    assert supports_packing(model) and codes(model) == before
    model = accelerator_on().prepare(model).eval()
    with torch.no_grad():
        assert_same((model(ids).logits, model.generate(input_ids=ids, max_new_tokens=3)), expected, 1e-5)
    assert codes(model) == before
    layers(stock)[0].support_avx512bf16_for_cpu = False
    weight = layers(stock)[0].weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(PrecisionError, match=r"repacked .*q_proj"):
        accelerator_on().prepare(stock)


def test_an_adopted_trainer_follows_the_stock_one(tmp_path):
    rows = [{key: value[0] for key, value in batch.items()} for batch in token_batches(8)]
    arguments = {"use_cpu": True, "max_steps": 3, "per_device_train_batch_size": 2, "save_strategy": "no"}
    results = []
    for adopts in (False, True):
        model = with_lora(quantised_lm())
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **arguments), train_dataset=rows)
        if adopts:
            Accelerator.adopt(trainer.accelerator)
        trainer.train()
        results.append(trainable(model))
    assert_same(*results)
    assert "quantised" in trainer.accelerator.precision_report()


def test_full_fine_tuning_is_refused_but_a_head_or_a_reference_is_not():
    model = quantised_lm()
    with pytest.raises(PrecisionError, match=r"Full fine-tuning .* bitsandbytes.*get_peft_model"):
        accelerator_on().prepare(model, sgd(model))
    accelerator = accelerator_on()
    model = accelerator.prepare(model)
    with pytest.raises(PrecisionError, match="Full fine-tuning"):
        accelerator.prepare(sgd(model))
    model.model.requires_grad_(False)
    losses = stock_loop(accelerator, own_loss, model, accelerator.prepare(sgd(model)), token_batches(1) * 2)
    assert losses[1] < losses[0]


def test_packed_weights_that_require_gradients_are_refused():
    accelerator, model = accelerator_on(), with_lora(quantised_lm(bnb_4bit_quant_storage=torch.float32))
    model, optimizer = accelerator.prepare(model, sgd(model))
    layers(model)[0].weight.requires_grad_()
    with pytest.raises(PrecisionError, match=r"q_proj.* is quantised and cannot be trained"):
        stock_loop(accelerator, own_loss, model, optimizer, token_batches(1))
    with pytest.raises(PrecisionError, match=r"Quantised weights cannot be trained.*q_proj"):
        accelerator_on().prepare(model)


def test_what_8_bits_cannot_do_is_refused():
    model = with_lora(quantised_lm("gpt2", load_in_8bit=True), bias="all")
    with pytest.raises(PrecisionError, match=r"biases .* load_in_8bit"):
        accelerator_on().prepare(model, sgd(model))
    # In evaluation mode a CPU takes the path that a GPU always takes.
    accelerator, model = accelerator_on(), with_lora(quantised_lm(load_in_8bit=True)).eval()
    step = accelerator.make_step(own_loss, *accelerator.prepare(model, sgd(model)), **CAPTURE)
    with pytest.raises(CaptureError, match=r"load_in_8bit reads .* load_in_4bit"):
        step(token_batches(1)[0])


def test_a_quantiser_with_no_backward_pass_is_refused():
    model = with_lora(tiny_lm())
    base = model.get_base_model()
    base.hf_quantizer = AutoHfQuantizer.from_config(transformers.FbgemmFp8Config())
    weight = base.model.layers[0].mlp.up_proj.base_layer.weight
    weight.data = weight.data.to(torch.float8_e4m3fn)
    with pytest.raises(PrecisionError, match="quantised with fbgemm_fp8"):
        accelerator_on().prepare(model, sgd(model))
