"""Seeded sequences of what users do between steps. Captured must equal eager, and eager a plain PyTorch loop."""

import copy
import random

import pytest
import torch
from torch import nn

from tests.support import CAPTURE, EAGER, accelerator_on, assert_same, mse, poisoned, regression_batches

ACTIONS = ["step"] * 24 + [
    *("shape", "rate", "momentum", "evaluate", "eval mode", "save", "load", "load by hand"),
    *("zero", "overflow", "freeze", "move", "reset state", "dropout"),
]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4))


class Plain:
    def __init__(self, make_optimizer, accumulation, device):
        self.model = network().to(device)
        self.optimizer = make_optimizer(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.accumulation, self.calls = accumulation, 0

    def step(self, batch):
        loss = mse(self.model, batch)
        (loss / self.accumulation).backward()
        self.calls += 1
        if self.calls % self.accumulation == 0:
            if nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
                self.optimizer.step()
                self.schedule.step()
            self.optimizer.zero_grad()
        return loss.detach()

    def save(self):
        parts = [part.state_dict() for part in (self.model, self.optimizer, self.schedule)]
        gradients = [p.grad for p in self.model.parameters()]
        self.saved = copy.deepcopy((parts, gradients, self.calls))

    def load(self):
        parts, gradients, self.calls = copy.deepcopy(self.saved)
        for part, state in zip((self.model, self.optimizer, self.schedule), parts, strict=True):
            part.load_state_dict(state)
        for parameter, gradient in zip(self.model.parameters(), gradients, strict=True):
            parameter.grad = gradient


class Ours(Plain):
    def __init__(self, make_optimizer, accumulation, device, mode, folder, precision):
        super().__init__(make_optimizer, accumulation, device)
        self.accelerator = accelerator_on(device, precision, gradient_accumulation_steps=accumulation)
        model, optimizer = self.accelerator.prepare(self.model, self.optimizer)
        self.made = self.accelerator.make_step(mse, model, optimizer, self.schedule, max_grad_norm=1.0, **mode)
        self.folder = folder

    def step(self, batch):
        return self.made(batch).loss

    def save(self):
        self.accelerator.save_state(self.folder)

    def load(self):
        self.accelerator.load_state(self.folder)


def play(run, seed, device):
    draw, rows, seen = random.Random(seed), 6, []
    model, group = run.model, lambda: run.optimizer.param_groups[0]
    run.save()
    by_hand = copy.deepcopy((model.state_dict(), run.optimizer.state_dict()))
    for index in range(90):
        torch.manual_seed(index)
        action, batch = draw.choice(ACTIONS), regression_batches(1, rows, device, seed=index)[0]
        if action in ("step", "overflow"):
            seen.append(run.step(batch if action == "step" else poisoned(batch)))
        elif action == "shape":
            rows = draw.choice([4, 6])
        elif action == "rate":
            group()["lr"] = draw.choice([0.0, 0.01, 0.03])
        elif action == "momentum":
            value = draw.choice([0.0, 0.5, 0.8])
            group().update({"momentum": value} if "nesterov" in group() else {"betas": (value, 0.99)})
        elif action == "evaluate":
            was_training = model.training
            with torch.no_grad():
                seen.append(mse(model.eval(), batch))
            model.train(was_training)
        elif action == "eval mode":
            model.train(not model.training)
        elif action in ("save", "load"):
            getattr(run, action)()
        elif action == "load by hand":
            now = copy.deepcopy((model.state_dict(), run.optimizer.state_dict()))
            model.load_state_dict(by_hand[0])
            run.optimizer.load_state_dict(by_hand[1])
            by_hand = now
        elif action == "zero":
            model.zero_grad()
        elif action == "freeze":
            model[0].requires_grad_(not model[0].weight.requires_grad)
        elif action == "move":
            model[4].weight.data = model[4].weight.data * 1.01
        elif action == "reset state":
            run.optimizer.state.pop(model[4].bias, None)
        elif action == "dropout":
            model[3].p = draw.choice([0.1, 0.4])
    return [*seen, *(value.clone() for value in model.state_dict().values())]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("seed", range(12))
def test_random_actions(seed, device, tmp_path):
    optimizers = [
        lambda ps: torch.optim.SGD(ps, 0.03, momentum=0.9, dampening=0.1, weight_decay=0.01),
        # A large eps keeps Adam from magnifying the rounding of gradients that BatchNorm makes zero.
        lambda ps: torch.optim.AdamW(ps, 0.01, eps=1e-2),
        lambda ps: torch.optim.RMSprop(ps, 0.003, eps=1e-2),
    ]
    setting = optimizers[seed % 3], 1 + seed % 2, device
    precision = "fp16" if seed % 4 == 3 else "no"
    eager = play(Ours(*setting, EAGER, tmp_path / "eager", precision), seed, device)
    captured = Ours(*setting, CAPTURE, tmp_path / "captured", precision)
    assert_same(play(captured, seed, device), eager, 0 if device == "cpu" else 1e-4)
    assert captured.made.stats.replays > 5
    if precision == "no":
        assert_same(eager, play(Plain(*setting), seed, device), 1e-4)
