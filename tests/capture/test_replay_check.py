"""A graph's first replay is compared with an uncaptured run, and graphs make room for other work."""

import copy
import gc
import warnings

import pytest
import torch
from accelerate.utils import GradScalerKwargs, TorchDynamoPlugin
from torch import nn

from accel_ext import CaptureError
from accel_ext.capture import graphs
from accel_ext.capture.audit.snapshot import Snapshot, Writes
from accel_ext.capture.backends import cuda
from accel_ext.capture.backends.tape import Tape
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.causal_lm.plan.memory import LiveBytes
from accel_ext.step.microbatch import MicroBatch
from tests.support import (
    CAPTURE,
    EAGER,
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    regression_batches,
    tiny_lm,
    token_batches,
)


class Network(nn.Sequential):
    """It has each kind of state that a second run of a batch would disturb."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 4))
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("gradient_sum", torch.zeros(4))

    def forward(self, x):
        self.seen += 1
        x = nn.functional.batch_norm(x, self.mean, self.variance, training=True)
        return super().forward(x) / self.seen.sqrt()


def train(mode, batches, accumulation=1, device="cpu", loss_fn=mse, **options):
    accelerator = accelerator_on(device, gradient_accumulation_steps=accumulation, **options)
    model = Network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))

    def add_up(gradient):
        model.gradient_sum.add_(gradient)

    model[3].bias.register_hook(add_up)
    step = accelerator.make_step(loss_fn, model, optimizer, **mode)
    torch.manual_seed(1)
    losses = [step(batch).loss for batch in batches]
    return step, {**model.state_dict(), "losses": torch.stack(losses), "draw": torch.rand(3, device=device)}


def two_shapes(count, device="cpu"):
    pairs = zip(*(regression_batches(count // 2, rows, device) for rows in (6, 4)), strict=True)
    return [batch for pair in pairs for batch in pair]


def wrong_loss(replay):
    loss, *rest = replay()
    return loss * 1.02, *rest


def other_dropout(replay):
    torch.rand(1)
    return replay()


def twice(replay):
    replay()
    return replay()


def break_backend(monkeypatch, fault, device="cpu"):
    kind = Tape if device == "cpu" else cuda.CudaGraphs
    record = kind.record

    def broken(self, function):
        replay, result = record(self, function)
        return (lambda: fault(replay)), result if kind is Tape else fault(lambda: result)

    monkeypatch.setattr(kind, "record", broken)


class InCudasOrder(Tape):
    """Like a CUDA graph, it executes nothing while it records, and keeps its memory."""

    runs_while_recording = False

    def record(self, function):
        with Snapshot(self.state(), torch.device("cpu")) as before:
            replay, result = super().record(function)
            if isinstance(result, torch.Tensor):  # the update, whose state the snapshot does not hold
                return replay, result
            before.restore()
        self.holds_memory = True
        return replay, replay()


@pytest.fixture
def cudas_order(monkeypatch):
    def new_backend(self):
        backend = InCudasOrder()
        backend.state = lambda: [*self._writes.storages.values(), *(x.untyped_storage() for x in self._state()[1])]
        return backend

    monkeypatch.setattr(graphs.Graphs, "_new_backend", new_backend)


@pytest.mark.parametrize("accumulation", [1, 3, 4])
@pytest.mark.parametrize("order", ["tape", "cuda"])
def test_the_check_does_not_change_the_run(order, accumulation, request):
    if order == "cuda":
        request.getfixturevalue("cudas_order")
    step, captured = train(CAPTURE, two_shapes(12), accumulation)
    assert_same(captured, train(EAGER, two_shapes(12), accumulation)[1])
    assert (step.stats.replays, step.stats.uncaptured) == (8, 4)


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("fault", [wrong_loss, other_dropout, twice])
def test_a_broken_backend_costs_one_warning_and_nothing_else(fault, accumulation, monkeypatch):
    batches = regression_batches(8)
    _, eager = train(EAGER, batches, accumulation)
    break_backend(monkeypatch, fault)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        profile = TorchDynamoPlugin(backend="cudagraphs", use_regional_compilation=True, disable=True)
        step, ours = train({"compile": False}, batches, accumulation, dynamo_plugin=profile)
    assert sum("replay gave loss" in str(warning.message) for warning in told) == 1
    assert (step.stats.captures, step.stats.replays, step.stats.uncaptured) == (0, 0, 8)
    assert_same(ours, eager)


def test_a_broken_backend_is_an_error_when_capture_was_asked_for(monkeypatch, device):
    break_backend(monkeypatch, wrong_loss, device)
    with pytest.raises(CaptureError, match=r"replay gave loss .* without capture gave loss"):
        train(CAPTURE, regression_batches(4, device=device), device=device)


def test_a_wrong_gradient_is_found_under_a_far_larger_one_that_has_accumulated(monkeypatch):
    batches = regression_batches(4)
    batches[0]["y"] *= 100
    steps = []

    def grows_one_gradient(replay):
        result = replay()
        steps[0]._micro_batch.model[3].bias.grad.add_(0.05)
        return result

    break_backend(monkeypatch, grows_one_gradient)
    accelerator = accelerator_on(gradient_accumulation_steps=4)
    model = Network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    steps.append(accelerator.make_step(mse, model, optimizer, **CAPTURE))
    with pytest.raises(CaptureError, match="gradient norm"):
        [steps[0](batch) for batch in batches]


def test_a_check_whose_gradient_overflowed_is_made_again(monkeypatch):
    replays = []
    break_backend(monkeypatch, lambda replay: replays.append(0) or (replay() if len(replays) == 1 else twice(replay)))
    with pytest.raises(CaptureError, match="replay gave"):
        scaling = [GradScalerKwargs(init_scale=2.0**24)]
        train(CAPTURE, regression_batches(12), mixed_precision="fp16", kwargs_handlers=scaling)
    assert len(replays) > 1


def test_the_state_that_a_compiled_step_writes_to_is_found():
    step, _ = train(MODES["both"] | {"check": False}, regression_batches(3))
    written = {storage.data_ptr() for storage in step._graphs._writes.storages.values()}
    assert {step._micro_batch.model.seen.data_ptr(), step._micro_batch.model.gradient_sum.data_ptr()} <= written
    assert step.stats.compiles == train(MODES["compile"] | {"check": False}, regression_batches(3))[0].stats.compiles


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_check_does_not_raise_peak_memory(accumulation):
    def peak(mode):
        accelerator = accelerator_on(gradient_accumulation_steps=accumulation)
        model = tiny_lm(hidden_size=256, intermediate_size=1024)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        step = accelerator.make_step(causal_lm_loss, model, optimizer, **mode)
        *first, third = token_batches(3)
        [step(batch) for batch in first]
        with LiveBytes() as live:
            step(third)
        return live.peak, step.stats.replays

    (captured, replays), (eager, _) = peak(CAPTURE), peak(EAGER)
    assert replays == 1 and captured <= 1.01 * eager


@pytest.mark.parametrize("seed", range(5))
def test_a_snapshot_restores_every_bit(seed, device):
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(1, 200_000, (3,), generator=generator).tolist()
    kinds = zip(sizes, (torch.float32, torch.bfloat16, torch.float64), (1, 1, 0), strict=True)
    tensors = [(torch.randn(n, generator=generator) * scale).abs().to(device, dtype) for n, dtype, scale in kinds]
    originals = copy.deepcopy(tensors)
    with Writes() as writes:
        [(tensor.mul_(1), tensor.clone().mul_(2)) for tensor in tensors]
    assert len(writes.storages) == 3
    with Snapshot(writes.storages.values(), torch.device(device)) as before:
        draw = torch.rand(2, device=device)
        [tensor.add_(1) for tensor in tensors]
        assert before.norm_of_change(tensors) == pytest.approx(sum(sizes) ** 0.5, rel=1e-3)
        before.restore()
    assert_same([*tensors, torch.rand(2, device=device)], [*originals, draw])


@pytest.mark.usefixtures("cudas_order")
@pytest.mark.parametrize("accumulation", [1, 3])
def test_running_out_of_memory_beside_a_graph_frees_it_and_tries_again(accumulation, monkeypatch):
    batches = [*regression_batches(4), *two_shapes(10)]
    _, eager = train(EAGER, batches, accumulation)
    micro_batch, calls = MicroBatch.__call__, []

    def short_once(self, batch):
        result = micro_batch(self, batch)
        calls.append(len(batch["x"]))
        if calls.count(4) == 1 == calls[-1:].count(4):  # as the second shape first warms up
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(MicroBatch, "__call__", short_once)
    step, captured = train(CAPTURE, batches, accumulation)
    assert_same(captured, eager)
    assert "had run out" in step.explain() and "signatures captured: 2" in step.explain()


@pytest.mark.usefixtures("cudas_order")
def test_work_beside_the_step_is_tried_again_without_the_graphs():
    step, _ = train(CAPTURE, regression_batches(4))

    def evaluation():
        if step._graphs.captured_signatures:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 7

    def too_large():
        raise torch.OutOfMemoryError("CUDA out of memory")

    assert step.run_aside(evaluation) == 7
    with pytest.raises(torch.OutOfMemoryError):
        step.run_aside(too_large)
    step(regression_batches(1)[0])
    assert step._graphs.captured_signatures == 1


def test_the_collector_is_paused_and_put_back_as_it_was():
    with pytest.raises(KeyError), cuda.collector_paused():
        assert not gc.isenabled()
        with cuda.collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


@pytest.mark.parametrize("order", ["tape", "cuda"])
def test_large_gradients_are_never_copied_to_check_a_graph(order, request, monkeypatch):
    """The second shape only ever comes in the middle of a window."""
    _, eager = train(EAGER, two_shapes(20), 2)
    if order == "cuda":
        request.getfixturevalue("cudas_order")
    monkeypatch.setattr(graphs, "_SMALL_GRADIENTS", 0)
    snapshot, held = graphs.Graphs._snapshot, []
    monkeypatch.setattr(
        graphs.Graphs, "_snapshot", lambda self, state: held.append(state.gradients[0].any()) or snapshot(self, state)
    )
    step, captured = train(CAPTURE, two_shapes(20), 2)
    assert_same(captured, eager)
    assert held and not any(held) and (step.stats.replays, step.stats.uncaptured) == (14, 6)


@pytest.mark.usefixtures("cudas_order")
def test_running_out_of_memory_in_mid_window_with_no_snapshot_does_the_window_again(monkeypatch):
    def weights(mode):
        accelerator, model = accelerator_on(gradient_accumulation_steps=3), mlp(dropout=0.2)
        step = accelerator.make_step(mse, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1)), **mode)
        [step(batch) for batch in (*regression_batches(7), *regression_batches(2, rows=4))]
        return model, step.explain()

    def short_once(self, batch):
        result = micro_batch(self, batch)
        if len(batch["x"]) == 4 and not calls:
            calls.append(None)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    (eager, _), micro_batch, calls = weights(EAGER), MicroBatch.__call__, []
    monkeypatch.setattr(graphs, "_SMALL_GRADIENTS", 0)
    monkeypatch.setattr(MicroBatch, "__call__", short_once)
    captured, explained = weights(CAPTURE)
    assert_same(captured, eager)
    assert "had run out" in explained
