"""The scaler and the schedule with only the import changed."""

import copy
import pickle

import pytest
import torch
from accelerate.utils import GradScalerKwargs

from accel_ext import DivergenceError
from tests.support import (
    accelerator_on,
    assert_same,
    mlp,
    mse,
    poisoned,
    regression_batches,
    stock_loop,
    weights,
)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_optimizer_of_another_copy_is_an_error(precision):
    accelerator, model = accelerator_on("cpu", precision), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(copy.deepcopy(model).parameters()))
    with pytest.raises(ValueError, match="another copy"):
        stock_loop(accelerator, mse, model, optimizer, regression_batches(1), clip=1.0)
    with pytest.raises(ValueError, match="another copy"):
        accelerator.make_step(mse, model, optimizer)(regression_batches(1)[0])


def test_layer_replaced_after_the_optimizer_was_built_is_named():
    accelerator, model = accelerator_on(), mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    model[4] = torch.nn.Linear(16, 4)
    model, optimizer = accelerator.prepare(model, optimizer)
    with pytest.warns(UserWarning, match=r"4\.weight"):
        stock_loop(accelerator, mse, model, optimizer, regression_batches(1))


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_is_reported_and_changes_nothing(fused, device):
    accelerator, model = accelerator_on(device, "fp16"), mlp().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    good = regression_batches(1, device=device)[0]
    stock_loop(accelerator, mse, model, optimizer, [good], schedule)
    assert not accelerator.optimizer_step_was_skipped
    before = copy.deepcopy((weights(model), optimizer.state_dict()["state"], schedule.get_last_lr()))
    stock_loop(accelerator, mse, model, optimizer, [poisoned(good)], schedule)
    assert accelerator.optimizer_step_was_skipped and accelerator.scaler.get_scale() == 2**15
    assert_same((weights(model), optimizer.state_dict()["state"], schedule.get_last_lr()), before)


def test_bad_batches_end_in_an_error_that_names_the_module():
    accelerator, model = accelerator_on("cpu", "fp16"), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    batch = regression_batches(1)[0]
    batches = iter([{**batch, "x": batch["x"] * 1e6}] * 200)
    with pytest.raises(DivergenceError, match=r"from 0 \(Linear\).*keep_fp32"):
        stock_loop(accelerator, mse, model, optimizer, batches)
    assert len(list(batches)) > 150
    assert_same(model, mlp())


@pytest.mark.parametrize("pattern", ["one clip", "a clip each", "a backward each"])
def test_two_optimizers_share_one_scale(pattern):
    batches, reference = regression_batches(4), mlp()
    handler = GradScalerKwargs(init_scale=256.0, growth_interval=1)
    accelerator, model = accelerator_on("cpu", "fp16", kwargs_handlers=[handler]), mlp()
    model, *optimizers = accelerator.prepare(
        model, *(torch.optim.SGD(m.parameters(), 0.1) for m in (model[:2], model[2:]))
    )
    plain_optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (reference[:2], reference[2:])]

    def train(model, optimizers, backward, clip):
        for batch in batches:
            backward(mse(model, batch))
            for part in {"one clip": [model], "a clip each": [model[:2], model[2:]]}.get(pattern, []):
                clip(part.parameters(), 0.5)
            optimizers[0].step()
            if pattern == "a backward each":
                backward(mse(model, batch))
            optimizers[1].step()
            model.zero_grad()

    train(model, optimizers, accelerator.backward, accelerator.clip_grad_norm_)
    train(reference, plain_optimizers, torch.Tensor.backward, torch.nn.utils.clip_grad_norm_)
    assert_same(model, reference, 1e-3)
    if pattern != "a backward each":
        assert accelerator.scaler.get_scale() == 256 * 2**4


def test_overflow_in_one_optimizer_skips_all_that_were_clipped_with_it():
    accelerator, model = accelerator_on("cpu", "fp16"), mlp()
    model, *optimizers = accelerator.prepare(
        model, *(torch.optim.AdamW(m.parameters()) for m in (model[:2], model[2:]))
    )
    accelerator.backward(mse(model, regression_batches(1)[0]))
    model[0].weight.grad[0, 0] = float("nan")
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
    assert_same(model, mlp())


def test_tensor_learning_rate_survives_prepare_and_the_optimizer_pickles():
    rate, model = torch.tensor(0.1), mlp()
    optimizer = accelerator_on("cpu", "fp16").prepare(model, torch.optim.AdamW(model.parameters(), rate))[1]
    assert optimizer.param_groups[0]["lr"] is rate
    assert pickle.loads(pickle.dumps(optimizer)).param_groups[0]["lr"] == rate
