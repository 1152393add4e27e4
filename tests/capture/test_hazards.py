"""What a graph would refuse or silently bake in."""

import gc
import inspect
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch

from accel_ext import CaptureError
from accel_ext.capture.backends.tape import Tape
from accel_ext.capture.graphs import MAX_SIGNATURES
from tests.support import CAPTURE, EAGER, MODES, accelerator_on, assert_same, mlp, mse, plain_loop, regression_batches

OBSTACLES = {
    "item": lambda loss, b: loss * (1 + loss.item()),
    "branch": lambda loss, b: loss if loss > 1 else 2 * loss,
    "tolist": lambda loss, b: loss * b["y"].tolist()[0][0],
    "print": lambda loss, b: print(loss) or loss,
    "format": lambda loss, b: loss * len(f"{loss:.3f}"),
    "numpy": lambda loss, b: loss * float(b["y"].cpu().numpy().sum()),
    "boolean index": lambda loss, b: loss * b["y"][b["y"] > 0].mean(),
    "nonzero": lambda loss, b: loss * len((b["y"] > 0).nonzero()),
    "host copy": lambda loss, b: loss * torch.tensor([2.0], device=loss.device),
    "python random": lambda loss, b: loss * random.random(),
    "numpy random": lambda loss, b: loss * np.random.rand(),
}


def start(loss_fn, device="cpu", mode=CAPTURE, **options):
    random.seed(0)
    np.random.seed(0)
    accelerator, model = accelerator_on(device, **options), mlp(dropout=0.2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    return accelerator.make_step(loss_fn, model, optimizer, **mode), accelerator.unwrap_model(model, True, False)


def trained(loss_fn, batches, *args, **options):
    step, model = start(loss_fn, *args, **options)
    for batch in batches:
        step(batch)
    return step, model


def same(model, reference, device):
    assert_same(model, reference, 0 if device == "cpu" else 1e-6)


@pytest.mark.parametrize("name", OBSTACLES)
def test_obstacle_is_refused_by_line_or_run_uncaptured(name, device):
    def loss_fn(model, batch):
        return OBSTACLES[name](mse(model, batch), batch)

    culprit = loss_fn if "random" in name else OBSTACLES[name]
    place = f"{__file__}:{inspect.getsourcelines(culprit)[1]}"
    batches = regression_batches(5, device=device)
    step, model = start(loss_fn, device)
    with pytest.raises(CaptureError, match=place):
        step(batches[0])
    assert_same(model, mlp())

    with pytest.warns(UserWarning, match=place) as caught:
        step, model = trained(loss_fn, batches, device, {}, dynamo_backend="cudagraphs")
    assert len(caught) == 1 and step.stats.uncaptured == 5 and place in step.explain()
    same(model, trained(loss_fn, batches, device, EAGER)[1], device)


def annealed(kind):
    calls, state = [], types.SimpleNamespace(count=0, average=0.0)

    def loss_fn(model, batch):
        loss = mse(model, batch)
        calls.append(None)
        state.count += 1
        if kind == "rebound tensor":
            state.average = 0.5 * state.average + loss.detach()
            return loss * state.average
        return loss * {"number": state.count, "length": len(calls), "literal": torch.tensor(float(state.count))}[kind]

    return loss_fn


@pytest.mark.parametrize(  # a compiled step audits an uncompiled pass, which sees each kind in the same way
    ("kind", "compile"),
    [*((kind, False) for kind in ("number", "length", "literal", "rebound tensor")), ("length", True)],
)
def test_python_state_that_the_loss_changes_is_caught_in_warm_up(kind, compile):
    batches = regression_batches(6)
    with pytest.raises(CaptureError, match=r"test_hazards\.py:\d+.*Python state.*in the batch"):
        trained(annealed(kind), batches, mode={"compile": compile, "capture": True})
    with pytest.warns(UserWarning, match="Python state"):
        _, model = trained(annealed(kind), batches, mode={"compile": compile}, dynamo_backend="cudagraphs")
    assert_same(model, trained(annealed(kind), batches, mode=EAGER)[1], 1e-6)


def test_python_state_that_the_loop_changes_is_followed(device):
    def train(mode, changes_at):
        settings = {"weight": 1.0}
        step, model = start(lambda m, b: settings["weight"] * mse(m, b), device, mode)
        for index, batch in enumerate(regression_batches(12, device=device)):
            settings["weight"] += index in changes_at
            step(batch)
        return step, model

    step, model = train(CAPTURE, [6])
    same(model, train(EAGER, [6])[1], device)
    assert step.stats.replays == 8 and "settings['weight']" in step.explain()
    with pytest.raises(CaptureError, match="keeps changing"):
        train(CAPTURE, range(12))


@pytest.mark.parametrize("mode", ["capture", "both"])
def test_state_in_a_device_tensor_needs_no_new_graph(mode, device):
    def train(mode):
        count = torch.zeros((), device=device)
        return trained(lambda m, b: mse(m, b) * count.add_(1), regression_batches(6, device=device), device, mode)

    step, model = train(MODES[mode])
    assert step.stats.replays == 4
    assert_same(model, train(EAGER)[1], 1e-6)


def test_other_shapes_dtypes_keys_and_values_equal_eager(device):
    def loss_fn(model, batch):
        batch = {**batch, "x": batch["x"].float()}
        return mse(model, batch) * batch.get("options", {}).get("factor", 1) + batch.pop("extra", 0)

    base = regression_batches(1, device=device)[0]
    kinds = [
        base,
        regression_batches(1, 1, device)[0],
        {**base, "x": base["x"].double()},
        {**base, "x": base["x"].T.contiguous().T},
        {**base, "extra": base["y"].sum()},
        {**base, "options": {"factor": 2}},
        {**base, "options": {"factor": 3}},
    ]
    step, model = trained(loss_fn, kinds * 5, device)
    assert (step.stats.captures, step.stats.replays) == (8, 21)
    same(model, trained(loss_fn, kinds * 5, device, EAGER)[1], device)


def test_mutable_object_in_the_batch_is_refused():
    with pytest.raises(CaptureError, match="ndarray"):
        trained(mse, [{**regression_batches(1)[0], "extra": np.ones(2)}])


def test_outputs_never_change_later(device):
    step, _ = start(mse, device)
    outputs = [(out, out.loss.item(), out.grad_norm.item()) for out in map(step, regression_batches(8, device=device))]
    assert all(out.loss == loss and out.grad_norm == norm and not out.loss.requires_grad for out, loss, norm in outputs)


def live_tensors():
    gc.collect()
    return sum(type(x) is torch.Tensor for x in gc.get_objects())


def test_shapes_past_the_cap_run_uncaptured_and_memory_stays_flat(device):
    step, _ = start(mse, device)
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in range(1, 201):
            for batch in regression_batches(3, rows, device):
                step(batch)
            if rows in (40, 200):
                counts.append(live_tensors())
    for batch in regression_batches(1, 3, device) * 2000:
        step(batch)
    assert len(caught) == 1 and "cap" in str(caught[0].message) and "past the cap" in step.explain()
    assert step.stats.captures == MAX_SIGNATURES + 1 and counts[0] == counts[1] >= live_tensors()


def test_the_tape_gets_wrong_what_a_graph_would():
    weight, settings = torch.ones(2), {"factor": 2.0}
    old_memory = weight.data
    replay, first = Tape().record(lambda: weight * settings["factor"])
    settings["factor"], weight.data = 5.0, torch.zeros(2)
    old_memory += 1
    assert (first.tolist(), replay().tolist()) == ([2, 2], [4, 4])


def test_the_tape_lets_a_compiled_graph_free_its_inputs_as_it_runs():
    weight, was_freed = torch.ones(2), []

    def graph(inputs):
        activation = inputs.pop()
        result, memory = activation + 1, weakref.ref(activation.untyped_storage())
        del activation
        was_freed.append(memory() is None)
        return [result]

    replay, _ = Tape().record(lambda: torch.ops.higher_order.inductor_compiled_code(graph, [weight * 2])[0])
    weight += 1
    assert replay().tolist() == [5, 5] and was_freed[-1]


def test_compiled_code_runs_after_the_audit():
    def loss_fn(model, batch):
        return mse(model, batch) * 0 + torch.compiler.is_compiling()

    step, _ = start(loss_fn, mode=MODES["both"])
    assert [step(batch).loss.item() for batch in regression_batches(5)] == [1] * 5


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_host_tensor_and_failed_capture_on_a_gpu():
    on_host, batches = torch.ones(()), regression_batches(6, device="cuda")
    with pytest.raises(CaptureError, match="on the host"):
        trained(lambda m, b: mse(m, b) * on_host, batches, "cuda")

    def unseen_sync(model, batch):
        loss = mse(model, batch)
        torch.cuda.current_stream().synchronize()
        return loss

    with pytest.warns(UserWarning, match="recording the graph failed"):
        _, model = trained(unseen_sync, batches, "cuda", {}, dynamo_backend="cudagraphs")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    same(model, trained(mse, batches, "cuda", EAGER)[1], "cuda")


class Tuned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0
        self.register_buffer("mask", torch.ones(4))

    def forward(self, x):
        return x * self.mask / self.temperature


def replace_head(model, optimizer):
    model[0][4] = torch.nn.Linear(16, 4)
    optimizer.param_groups[0]["params"] = list(model.parameters())


EDITS = {
    "attribute": lambda model, optimizer: setattr(model[1], "temperature", 3.0),
    "buffer data": lambda model, optimizer: setattr(model[1].mask, "data", torch.arange(4.0)),
    "buffer": lambda model, optimizer: setattr(model[1], "mask", torch.arange(4.0)),
    "gradient hook": lambda model, optimizer: model[0][0].weight.register_hook(lambda gradient: 0 * gradient),
    "forward hook": lambda model, optimizer: model[0].register_forward_hook(lambda _, inputs, output: -output),
    "new head": replace_head,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edit_after_capture_equals_a_plain_loop(edit):
    def train(captured):
        model = torch.nn.Sequential(mlp(), Tuned())
        optimizer, accelerator = torch.optim.SGD(model.parameters(), 0.1), accelerator_on()
        step = captured and accelerator.make_step(mse, *accelerator.prepare(model, optimizer), **CAPTURE)
        for index, batch in enumerate(regression_batches(10)):
            if index == 5:
                EDITS[edit](model, optimizer)
            step(batch) if captured else plain_loop(mse, model, optimizer, [batch])
        assert not captured or step.stats.replays == 6
        return model

    assert_same(train(True), train(False), 1e-6)


def test_graph_keeps_no_gradient_that_it_does_not_own():
    accelerator, model = accelerator_on(), mlp()
    step = accelerator.make_step(
        mse, *accelerator.prepare(model, torch.optim.SGD(model[4].parameters(), 0.1)), **CAPTURE
    )
    model[0].weight.grad = theirs = torch.zeros(16, 8)
    for batch in regression_batches(5):
        step(batch)
    assert model[0].weight.grad is theirs and not theirs.any() and model[0].bias.grad is None


def test_counter_that_does_not_show_in_warm_up_gets_a_warning():
    count = 0

    def loss_fn(model, batch):
        nonlocal count
        count += 1
        return mse(model, batch) * (1 if count < 100 else 2)

    with pytest.warns(UserWarning, match="`count`, which stops"):
        trained(loss_fn, regression_batches(4))
