"""Each optimizer through the step, against its own `step()` in a plain loop."""

import functools

import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from tests.support import CAPTURE, MODES, accelerator_on, assert_same, mlp, mse, plain_loop, regression_batches


class Doubled(optim.AdamW):
    def step(self, closure=None):
        super().step()
        super().step()


FUSED = {
    "adamw": functools.partial(optim.AdamW, lr=1e-2, weight_decay=0.1),
    "adam": functools.partial(optim.Adam, lr=1e-2, weight_decay=0.1, betas=(0.0, 0.9)),
    "fused adamw": functools.partial(optim.AdamW, lr=1e-2, fused=True),
    "sgd": functools.partial(optim.SGD, lr=0.1),
    "momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
}
OTHERS = {
    "amsgrad": functools.partial(optim.AdamW, amsgrad=True),
    "rmsprop": optim.RMSprop,
    "adafactor": optim.Adafactor,
    "subclass": Doubled,
}


def compare(device, make_optimizer, make_schedule=None, mode=CAPTURE, build=mlp, loss_fn=mse):
    batches, reference, model = regression_batches(8, device=device), build().to(device), build().to(device)
    optimizer = make_optimizer(reference.parameters())
    plain_loop(loss_fn, reference, optimizer, batches, make_schedule and make_schedule(optimizer), clip=0.7)
    accelerator = accelerator_on(device)
    model, ours = accelerator.prepare(model, make_optimizer(model.parameters()))
    schedule = make_schedule and make_schedule(ours.optimizer)
    step = accelerator.make_step(loss_fn, model, ours, schedule, max_grad_norm=0.7, **mode)
    built = [(step(batch), step.stats.compiles, step.stats.captures)[1:] for batch in batches]
    assert built[-1] == built[2]
    assert_same(model, reference, 1e-5)
    assert_same(ours.state_dict()["state"], optimizer.state_dict()["state"], 1e-5)
    assert ours.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    return step


@pytest.mark.parametrize("name", [*FUSED, *OTHERS])
def test_optimizer(name, device):
    text = compare(device, {**FUSED, **OTHERS}[name]).explain()
    assert ("fused over" if name in FUSED else "own step(), uncaptured") in text


SCHEDULES = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.02, total_steps=9),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 8),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda n: n / 8),
    "sequential": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [4]),
}


@pytest.mark.traces_updates
@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("optimizer", ["adamw", "momentum"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name, optimizer, device):
    compare(device, FUSED[optimizer], SCHEDULES[name], MODES["both" if name == "one cycle" else "capture"])


def test_tensor_learning_rate():
    compare("cpu", lambda ps: optim.AdamW(ps, torch.tensor(1e-2)), SCHEDULES["cosine"])


@pytest.mark.parametrize("name", ["adamw", "momentum", "rmsprop"])
def test_parameter_without_a_gradient_is_untouched(name, device):
    def build():
        model = mlp()
        model.unused = nn.Parameter(torch.ones(3))
        return model

    compare(device, {**FUSED, **OTHERS}[name], build=build)


def test_sparse_embedding():
    def build():
        torch.manual_seed(0)
        return nn.Embedding(40, 4, sparse=True)

    def loss_fn(model, batch):
        return (model((batch["x"][:, 0].abs() * 10).long()) - batch["y"]).square().mean()

    reference, model, accelerator = build(), build(), accelerator_on()
    plain = optim.SparseAdam(list(reference.parameters()))
    step = accelerator.make_step(loss_fn, *accelerator.prepare(model, optim.SparseAdam(list(model.parameters()))))
    for batch in regression_batches(4):
        step(batch)
        loss_fn(reference, batch).backward()
        plain.step()
        plain.zero_grad()
    assert_same(model, reference, 1e-6)


def test_operator_count_does_not_follow_the_group_count():
    def operators(groups):
        accelerator = accelerator_on()
        model = nn.ParameterList([torch.ones(16) for _ in range(400)])
        optimizer = optim.AdamW([{"params": list(model)[i::groups], "lr": 1 / (i + 1)} for i in range(groups)])
        step = accelerator.make_step(lambda m, x: (m[0] * x).sum(), *accelerator.prepare(model, optimizer), **CAPTURE)
        for _ in range(4):
            step(torch.ones(()))
        with torch.profiler.profile() as profile:
            step(torch.ones(()))
        return sum(event.cpu_parent is None for event in profile.events())

    assert operators(400) == operators(4) < 200


def test_weights_in_flat_buffers_save_like_any_others(tmp_path):
    accelerator, model = accelerator_on(), mlp()
    accelerator.make_step(mse, *accelerator.prepare(model, optim.AdamW(model.parameters())))(regression_batches(1)[0])
    accelerator.save(model.state_dict(), tmp_path / "a", safe_serialization=True)
    safetensors.torch.save_model(model[4], tmp_path / "b")
    assert_same(safetensors.torch.load_file(tmp_path / "a"), model)
    assert_same(safetensors.torch.load_file(tmp_path / "b"), model[4])
