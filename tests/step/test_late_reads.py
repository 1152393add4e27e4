"""On a GPU, whether an update was skipped is read once the next micro-batch is running. Here a CPU does the same."""

import pytest
import torch
from torch.optim import lr_scheduler

from accel_ext import DivergenceError
from accel_ext.step import aftermath
from tests.support import MODES, accelerator_on, assert_same, mlp, mse, poisoned, regression_batches


class Halving(lr_scheduler.LRScheduler):
    """It edits its state in place, so its state dict is no snapshot."""

    def __init__(self, optimizer):
        self.rates = [0.2]
        super().__init__(optimizer)

    def get_lr(self):
        self.rates.append(self.rates[-1] / 2)
        return self.rates[-1:]


SCHEDULES = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 20),  # it changes the betas too
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.ExponentialLR(o, 0.5)], [3]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o, 0.1), lr_scheduler.StepLR(o, 2)]),
    "the user's": Halving,
    "the user's, nested": lambda o: lr_scheduler.ChainedScheduler([Halving(o), lr_scheduler.StepLR(o, 2)]),
}


def start(monkeypatch, late, schedule="lambda", device="cpu", mode="eager", loss=mse, prepared=False, **options):
    monkeypatch.setattr(aftermath, "runs_ahead", lambda device: late)
    accelerator, model = accelerator_on(device, **options), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1))
    scheduler = SCHEDULES[schedule](optimizer)
    scheduler = accelerator.prepare(scheduler) if prepared else scheduler
    return model, optimizer, scheduler, accelerator.make_step(loss, model, optimizer, scheduler, **MODES[mode])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("precision", "accumulation", "mode"), [("no", 1, "capture"), ("fp16", 2, "eager")])
def test_the_run_is_the_same(monkeypatch, schedule, precision, accumulation, mode, device):
    def run(late):
        options = {"mixed_precision": precision, "gradient_accumulation_steps": accumulation}
        model, optimizer, scheduler, step = start(monkeypatch, late, schedule, device, mode, prepared=True, **options)
        step._accelerator.scaler and step._accelerator.scaler.load_state_dict(
            step._accelerator.scaler.state_dict() | {"scale": 64.0}
        )
        rates = []
        for index, batch in enumerate(regression_batches(12 * accumulation, device=device)):
            update = index // accumulation
            if (output := step(poisoned(batch) if update in (2, 5, 6, 9, 11) else batch)).updated:
                rates.append((step.learning_rate, bool(output.skipped)))
                optimizer.param_groups[0].update({"lr": 0.03} if update == 9 else {})
        return model, rates, optimizer.step_was_skipped, optimizer.state_dict()["param_groups"], scheduler.get_last_lr()

    (found, *ours), (expected, *theirs) = run(late=True), run(late=False)
    assert_same(found, expected)
    assert ours == theirs and sum(skipped for _, skipped in ours[0]) == 5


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


def test_a_checkpoint_after_a_skip_has_the_right_schedule(monkeypatch, tmp_path):
    _, _, scheduler, step = start(monkeypatch, late=True, prepared=True)
    for index, batch in enumerate(regression_batches(3)):
        step(poisoned(batch) if index == 2 else batch)
    assert scheduler.scheduler.last_epoch == 3
    step._accelerator.save_state(tmp_path / "saved")
    assert torch.load(tmp_path / "saved/scheduler.bin")["last_epoch"] == 2


@pytest.mark.parametrize("schedule", ["lambda", "sequential", "chained"])
def test_a_schedule_that_is_loaded_after_a_skip_is_not_taken_back(monkeypatch, schedule):
    _, optimizer, scheduler, step = start(monkeypatch, True, schedule)
    saved = scheduler.state_dict()
    for index, batch in enumerate(regression_batches(3)):
        step(poisoned(batch) if index == 2 else batch)
    scheduler.load_state_dict(saved)
    assert optimizer.step_was_skipped and scheduler.state_dict() == saved


def test_a_rate_in_a_tensor_is_reported_as_it_was_used():
    accelerator, model = accelerator_on(), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), torch.tensor(0.5)))
    step = accelerator.make_step(mse, model, optimizer, SCHEDULES["lambda"](optimizer))
    step(regression_batches(1)[0])
    assert (step.learning_rate, optimizer.param_groups[0]["lr"]) == (0.5, 0.25)
