"""The schedule follows the updates that were made, and whatever the loop does to it."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from tests.support import MODES, accelerator_on, mlp, mse, poisoned, regression_batches


def start(optimizer_of, device="cpu", mode="eager"):
    accelerator, model = accelerator_on(device), mlp()
    model, optimizer = accelerator.prepare(model, optimizer_of(model.parameters()))
    scheduler = LambdaLR(optimizer, lambda n: 1 / (1 + n))
    return optimizer, scheduler, accelerator.make_step(mse, model, optimizer, scheduler, **MODES[mode])


@pytest.mark.parametrize("mode", ["eager", "capture"])
def test_an_edit_just_after_a_skipped_update_is_kept(mode, device):
    optimizer, scheduler, step = start(lambda weights: torch.optim.AdamW(weights, 0.12), device, mode)
    rates = []
    for index, batch in enumerate(regression_batches(7, device=device)):
        step(poisoned(batch) if index in (1, 4) else batch)
        assert optimizer.step_was_skipped == (index in (1, 4))
        rates.append(step.learning_rate)
        if index == 1:
            scheduler.base_lrs = [0.6]
        if index == 4:
            optimizer.param_groups[0]["lr"] = 0.01
    assert rates == pytest.approx([0.12, 0.06, 0.06, 0.2, 0.15, 0.01, 0.12])


def test_a_rate_in_a_tensor_is_reported_as_it_was_used():
    optimizer, _, step = start(lambda weights: torch.optim.SGD(weights, torch.tensor(0.5)))
    step(regression_batches(1)[0])
    assert (step.learning_rate, optimizer.param_groups[0]["lr"]) == (0.5, 0.25)
