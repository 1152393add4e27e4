"""On a GPU, whether an update was skipped is read once the next micro-batch is running. Here a CPU does the same."""

import pytest
import torch
from torch.optim import lr_scheduler

from accel_ext import DivergenceError
from accel_ext.step import aftermath
from tests.support import MODES, accelerator_on, assert_same, mlp, mse, poisoned, regression_batches

SCHEDULES = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 20),  # it changes the betas too
}


def start(monkeypatch, late, schedule=None, device="cpu", mode="eager", loss=mse, in_the_step=True, **options):
    monkeypatch.setattr(aftermath, "runs_ahead", lambda device: late)
    accelerator, model = accelerator_on(device, **options), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1))
    scheduler = schedule and accelerator.prepare(SCHEDULES[schedule](optimizer))
    step = accelerator.make_step(loss, model, optimizer, scheduler if in_the_step else None, **MODES[mode])
    return model, optimizer, scheduler, step


@pytest.mark.parametrize("in_the_step", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("precision", "accumulation", "mode"), [("no", 1, "capture"), ("fp16", 2, "eager")])
def test_the_run_is_the_same_whatever_the_loop_does_after_a_skip(
    monkeypatch, schedule, precision, accumulation, mode, in_the_step, device
):
    def run(late):
        options = {"mixed_precision": precision, "gradient_accumulation_steps": accumulation}
        model, optimizer, scheduler, step = start(
            monkeypatch, late, schedule, device, mode, mse, in_the_step, **options
        )
        step._accelerator.scaler and step._accelerator.scaler.load_state_dict(
            step._accelerator.scaler.state_dict() | {"scale": 64.0}
        )
        rates = []
        for index, batch in enumerate(regression_batches(12 * accumulation, device=device)):
            update = index // accumulation
            if (output := step(poisoned(batch) if update in (2, 5, 6, 9, 11) else batch)).updated:
                in_the_step or scheduler.step()
                rates.append((step.learning_rate, scheduler.get_last_lr(), bool(output.skipped)))
                if update == 2:
                    scheduler.scheduler.base_lrs = [0.05]
                if update == 9:
                    optimizer.param_groups[0]["lr"] *= 0.5
        return model, rates, optimizer.step_was_skipped, optimizer.state_dict()["param_groups"]

    (found, *ours), (expected, *theirs) = run(late=True), run(late=False)
    assert_same(found, expected)
    assert ours == theirs and sum(skipped for *_, skipped in ours[0]) == 5


def test_the_read_follows_the_next_launch(monkeypatch):
    def loss(model, batch):
        events.append("launch")
        return mse(model, batch)

    events, tolist = [], torch.Tensor.tolist
    step = start(monkeypatch, late=True, loss=loss)[-1]
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: events.append("read") or tolist(tensor))
    for batch in regression_batches(4):
        step(batch)
        events.append("return")
    assert events[3:] == ["launch", "return", *["launch", "read", "return"] * 2]


def test_divergence_is_raised_by_the_same_call(monkeypatch):
    def calls(late):
        step, (batch,) = start(monkeypatch, late)[-1], regression_batches(1)
        with pytest.raises(DivergenceError, match="25 updates"):
            for count in range(99):
                step(poisoned(batch) if count > 2 else batch)
        return count

    assert calls(late=True) == calls(late=False)


def test_a_rate_in_a_tensor_is_reported_as_it_was_used():
    accelerator, model = accelerator_on(), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), torch.tensor(0.5)))
    step = accelerator.make_step(mse, model, optimizer, SCHEDULES["lambda"](optimizer))
    step(regression_batches(1)[0])
    assert (step.learning_rate, optimizer.param_groups[0]["lr"]) == (0.5, 0.25)
