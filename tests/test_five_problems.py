"""The five problems that accel_ext exists to solve."""

import copy

import accelerate
import pytest
import torch
from accelerate.utils import GradScalerKwargs

from accel_ext import Accelerator, WeightedLoss
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.causal_lm.plan.memory import LiveBytes
from tests.support import (
    CAPTURE,
    EAGER,
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    own_loss,
    plain_loop,
    regression_batches,
    reset_accelerate,
    stock_loop,
    tiny_lm,
    token_batches,
)


def stock_with_real_fp16():
    """Stock builds no scaler on CPU, so one is put in by hand."""
    reset_accelerate()
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="fp16")
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    return accelerator


def test_half_loaded_model():
    def train(accelerator, model):
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))
        stock_loop(accelerator, own_loss, model, optimizer, token_batches(3), clip=1.0)
        return model

    half = tiny_lm("gpt2").half()
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        train(stock_with_real_fp16(), copy.deepcopy(half))
    loaded_in_fp32 = train(stock_with_real_fp16(), copy.deepcopy(half).float())
    assert_same(train(accelerator_on("cpu", "fp16"), half), loaded_in_fp32)


def test_cuda_graphs_with_a_loss_scaler(device):
    """With DDP as well: `tests/distributed`."""
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    scaler.scale(mse(model, regression_batches(1)[0])).backward()
    optimizer.zero_grad()  # a replay then fills gradients that the optimizer no longer has
    with pytest.raises(AssertionError, match="No inf checks were recorded"):
        scaler.step(optimizer)

    def train(mode):
        accelerator = accelerator_on(device, "fp16", kwargs_handlers=[GradScalerKwargs(init_scale=2.0**22)])
        model = mlp()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        step = accelerator.make_step(mse, model, optimizer, **mode)
        return model, [bool(step(batch).skipped) for batch in regression_batches(14, device=device)], step.stats

    (eager, eager_skips, _), (captured, skips, stats) = train(EAGER), train(CAPTURE)
    assert skips == eager_skips and skips[3] and not skips[-1] and stats.replays == 12
    assert_same(captured, eager, 0 if device == "cpu" else 1e-5)


@pytest.mark.parametrize("precision", ["no", "fp16", "bf16"])
def test_one_loop_for_every_precision(precision):
    batches, reference = regression_batches(5), mlp()
    plain_loop(mse, reference, torch.optim.AdamW(reference.parameters()), batches, precision=precision, clip=1.0)
    accelerator, model = accelerator_on("cpu", precision), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    stock_loop(accelerator, mse, model, optimizer, batches, clip=1.0)
    assert_same(model, reference)
    with accelerator.full_precision():
        assert torch.equal(model(batches[0]["x"]), reference(batches[0]["x"]))


def test_stock_fp16_on_cpu_is_really_fp32():
    assert accelerate.Accelerator(cpu=True, mixed_precision="fp16").scaler is None
    assert Accelerator(cpu=True, mixed_precision="fp16").scaler.is_enabled()


def test_compiled_optimizer_with_a_schedule(device, capfd, recwarn):
    def train(groups, mode):
        accelerator = accelerator_on(device, inductor=True)
        torch.manual_seed(0)
        model = torch.nn.ParameterList([torch.randn(3 + i % 5) for i in range(groups)])
        optimizer = torch.optim.AdamW([{"params": [p], "lr": 1e-2 * (1 + i % 7)} for i, p in enumerate(model)])
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [g["lr"] for g in optimizer.param_groups], 8)

        @torch.compiler.disable
        def loss_fn(model, batch):
            return (torch.cat(list(model)) - batch).square().sum()

        batches = [torch.full((), float(i), device=device) for i in range(6)]
        if mode is None:
            plain_loop(loss_fn, model.to(device), optimizer, batches, schedule)
            return model, None
        model, optimizer = accelerator.prepare(model, optimizer)
        step = accelerator.make_step(loss_fn, model, optimizer, schedule, **mode)
        return model, [(step(batch), step.stats.compiles)[1] for batch in batches]

    (model, compiles), (_, compiles_for_four) = train(400, MODES["compile"]), train(4, MODES["compile"])
    assert compiles == compiles_for_four == [compiles[0]] * 6 and compiles[0] > 0
    assert_same(model, train(400, None)[0], 1e-5)
    assert capfd.readouterr().err == ""


def test_compiled_loss_that_blows_up(device):
    tokens, vocabulary = 8 * 64, 4096
    model = tiny_lm("gpt2", vocab_size=vocabulary).to(device)
    batch = token_batches(1, 8, 64, device)[0]
    with LiveBytes() as stock:
        output = model(**batch)
        output.loss.backward()
    with LiveBytes() as ours:
        causal_lm_loss(model, batch).loss.backward()
    assert stock.largest >= tokens * vocabulary * 4 >= 4 * ours.largest

    def loss_fn(model, batch):
        result = causal_lm_loss(model, batch)
        return WeightedLoss(result.loss, result.weight, {"correct": result.metrics["correct"]})

    accelerator = accelerator_on(device)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    step = accelerator.make_step(loss_fn, model, optimizer, **MODES["both"])
    correct = [step(batch).metrics["correct"] for _ in range(4)][-1]
    assert correct.dtype == torch.int64 and correct.device.type == device
    assert correct == (output.logits[:, :-1].argmax(-1) == batch["labels"][:, 1:]).sum()
