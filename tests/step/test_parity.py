"""Eager equals the textbook loop, captured equals eager, compiled equals eager within rounding."""

import pytest
import torch
from accelerate.utils import GradScalerKwargs

from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing
from tests.support import (
    CAPTURE,
    EAGER,
    MODES,
    accelerator_on,
    assert_same,
    own_loss,
    plain_loop,
    tiny_lm,
    token_batches,
)

DROPOUT = {"gpt2": {"resid_pdrop": 0.1, "attn_pdrop": 0.1, "embd_pdrop": 0.1}, "gpt_neox": {"hidden_dropout": 0.1}}
every_precision = pytest.mark.parametrize("precision", ["no", "fp16", "bf16"])


def with_dropout(family):
    return tiny_lm(family, **DROPOUT.get(family, {"attention_dropout": 0.1}))


def sgd(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)


def adamw(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=21)


def train(model, make, batches, mode, device, precision="no", loss_fn=causal_lm_loss, **options):
    accelerator = accelerator_on(device, precision, **options)
    optimizer, schedule = make(model)
    model, optimizer = accelerator.prepare(model, optimizer)
    step = accelerator.make_step(loss_fn, model, optimizer, schedule, max_grad_norm=1.0, **mode)
    torch.manual_seed(5)
    return step, [step(batch) for batch in batches]


@pytest.mark.traces_updates
@every_precision
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_equals_the_textbook_loop(mode, precision, device):
    batches, reference, model = token_batches(8, device=device), tiny_lm().to(device), tiny_lm()
    optimizer, schedule = sgd(reference)
    losses, norms = plain_loop(own_loss, reference, optimizer, batches, schedule, precision, 1.0, accumulation=2)
    step, outputs = train(model, sgd, batches, MODES[mode], device, precision, gradient_accumulation_steps=2)
    tolerance = {"no": 1e-5, "fp16": 2e-3, "bf16": 2e-2}[precision]
    assert [out.loss.item() for out in outputs] == pytest.approx(losses, rel=tolerance)
    assert [out.grad_norm.item() for out in outputs if out.updated] == pytest.approx(norms, rel=tolerance)
    assert_same(model, reference, tolerance / 10)
    assert (step.stats.replays, step.stats.uncaptured) == ((6, 2) if MODES[mode]["capture"] else (0, 8))
    assert (step.stats.compiles > 0) == MODES[mode]["compile"]


@pytest.mark.parametrize(
    ("family", "precision", "checkpointing"),
    [
        *((family, "fp16", False) for family in ("gpt2", "llama", "qwen2", "gpt_neox")),
        ("gpt2", "bf16", True),
        ("llama", "no", True),
    ],
)
def test_twenty_captured_steps_equal_eager(family, precision, checkpointing, device):
    """With dropout, a schedule and, in fp16, overflows: the scale doubles until it meets one."""
    results = []
    for mode in (EAGER, CAPTURE):
        model = with_dropout(family)
        if checkpointing and mode is CAPTURE:
            enable_activation_checkpointing(model)
        scaling = [GradScalerKwargs(init_scale=2.0**14, growth_interval=1)]
        step, outputs = train(
            model, adamw, token_batches(20, device=device), mode, device, precision, kwargs_handlers=scaling
        )
        results.append((model, [(out.loss, out.skipped) for out in outputs]))
    assert step.stats.replays == 18 and any(skipped for _, skipped in results[1][1][3:]) == (precision == "fp16")
    if device == "cpu":
        assert_same(results[1][0], results[0][0])
    # A GPU's attention backward adds with atomics, so two eager runs differ as well.
    assert_same(results[1][1], results[0][1], 0 if device == "cpu" else 1e-2)


@pytest.mark.parametrize(("family", "precision", "checkpointing"), [("gpt2", "no", True), ("llama", "fp16", False)])
def test_inductor_equals_eager_and_draws_the_same_dropout(family, precision, checkpointing, device, capfd):
    results = {}
    for mode in ("eager", "compile", "both"):
        model = with_dropout(family)
        if checkpointing:
            enable_activation_checkpointing(model)
        capfd.readouterr()
        step, _ = train(model, sgd, token_batches(5, device=device), MODES[mode], device, precision, inductor=True)
        results[mode] = model
    assert ("CPU tape" if device == "cpu" else "CUDA graphs") in step.explain() and step.stats.replays == 3
    assert "with inductor" in step.explain() and capfd.readouterr().err == ""
    assert_same(results["compile"], results["eager"], 1e-5 if precision == "no" else 2e-4)
    assert_same(results["both"], results["compile"], 0 if device == "cpu" else 2e-4)


@pytest.mark.parametrize("loss_fn", [causal_lm_loss, lambda model, batch: model(**batch).loss])
def test_repeated_blocks_compile_once(loss_fn):
    def compiles(layers):
        model = tiny_lm(num_hidden_layers=layers)
        step, _ = train(model, adamw, token_batches(3), MODES["compile"], "cpu", loss_fn=loss_fn)
        assert "forward" not in vars(model.model.layers[0]) and "Recompile" not in step.explain()
        return step.stats.compiles

    assert compiles(12) == compiles(2)


@pytest.mark.parametrize("mode", MODES)
def test_a_steady_step_reads_from_the_device_once_per_update(mode, device):
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if not torch.compiler.is_compiling():
                self.count += func.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "equal", "cpu")
            return func(*args, **(kwargs or {}))

    batches = token_batches(12, device=device)
    step, _ = train(tiny_lm(), adamw, batches[:8], MODES[mode], device, "fp16", gradient_accumulation_steps=2)
    with Reads() as reads:
        for batch in batches[8:]:
            step(batch)
    assert reads.count == 2
