"""What only a GPU can show: streams, workspaces and the graphs' memory pool."""

import gc

import pytest
import torch

from accel_ext.capture.backends.base import RecordingFailed
from accel_ext.capture.backends.cuda import CudaGraphs
from accel_ext.causal_lm import causal_lm_loss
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

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def make_step(mode, model=None, loss_fn=causal_lm_loss):
    accelerator = accelerator_on("cuda", "fp16")
    model = model or tiny_lm(hidden_size=256, intermediate_size=2048, max_position_embeddings=512)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    return model, accelerator.make_step(loss_fn, model, optimizer, **mode)


def losses(step, batches):
    return [step(batch).loss.item() for batch in batches]


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


def test_a_graph_outlives_the_freeing_of_cublas_workspaces():
    left, right = torch.randn(64, 1 << 16, device="cuda"), torch.randn(1 << 16, 64, device="cuda")  # a split product
    backend = CudaGraphs(left.device)
    expected = backend.run(lambda: left @ right)
    replay, _ = backend.record(lambda: left @ right)
    torch._C._cuda_clearCublasWorkspaces()
    reserved()
    neighbours = backend.run(lambda: [torch.ones(1 << 21, device="cuda") for _ in range(16)])
    assert_same(replay(), expected, 1e-3)
    assert all(bool((tensor == 1).all()) for tensor in neighbours)


def test_a_second_shape_and_an_evaluation_work_in_the_first_graphs_memory():
    model, step = make_step(CAPTURE)
    large, smaller = (token_batches(4, 32, tokens, "cuda") for tokens in (512, 448))
    step(large[0])
    empty = reserved()
    losses(step, large)
    with_graph = reserved()
    losses(step, smaller)
    step.run_aside(torch.no_grad()(lambda: causal_lm_loss(model, large[0]).loss.item()))
    losses(step, large)
    assert torch.cuda.max_memory_reserved() - with_graph < 0.5 * (with_graph - empty)
    assert "signatures captured: 2" in step.explain() and "Warmed up again" not in step.explain()


def test_a_tensor_that_is_left_in_the_graphs_memory_is_not_overwritten():
    batches = token_batches(8, 8, 128, "cuda")
    _, step = make_step(CAPTURE)
    ours = losses(step, batches[:4])
    kept = step.run_aside(lambda: [torch.ones(1 << 18, device="cuda") for _ in range(8)])
    ours += losses(step, batches[4:])
    assert all(bool((tensor == 1).all()) for tensor in kept) and step.stats.replays == 6
    assert ours == pytest.approx(losses(make_step(EAGER)[1], batches), rel=1e-3)


def test_a_rehearsal_that_keeps_autograd_nodes_does_not_break_the_capture():
    kept = []

    def keeps_its_graph(model, batch):
        kept[:] = [(model[0].weight * 2).grad_fn]
        return mse(model, batch)

    _, step = make_step(MODES["both"], mlp(), keeps_its_graph)
    for batch in regression_batches(5, device="cuda"):
        step(batch)
        step.explain()
    assert step.stats.replays == 3


def test_a_failed_capture_leaves_the_device_usable():
    backend, x = CudaGraphs(torch.device("cuda")), torch.ones(4, device="cuda")
    with pytest.raises(RecordingFailed):
        backend.record(lambda: (x * 2).sum().item())
    torch.cuda.empty_cache()
    replay, _ = backend.record(lambda: torch.rand_like(x))
    assert not torch.equal(replay().clone(), replay())


def test_garbage_that_holds_a_graph_is_not_collected_during_a_capture():
    x = torch.ones(4, device="cuda")
    cycle = [CudaGraphs(x.device).record(lambda: x * 2)]
    cycle.append(cycle)
    del cycle

    def allocates_objects():
        return len([[] for _ in range(200_000)]) * x

    assert CudaGraphs(x.device).record(allocates_objects)[1].tolist() == [200_000] * 4


def test_a_failed_capture_gives_back_its_memory():
    before = reserved()
    for _ in range(3):
        with pytest.raises(RecordingFailed):
            CudaGraphs(torch.device("cuda")).record(lambda: torch.ones(1 << 26, device="cuda").sum().item())
    assert reserved() - before < 1 << 27


def test_an_evaluation_of_many_shapes_does_not_stay_in_the_graphs_memory():
    model, step = make_step(CAPTURE)
    losses(step, token_batches(4, 4, 64, "cuda"))
    before = reserved()

    @torch.no_grad()
    def evaluation():
        for tokens in range(128, 512, 16):
            model(**token_batches(1, 32, tokens, "cuda")[0])

    step.run_aside(evaluation, may_repeat=False)
    assert reserved() - before < 1 << 27 and "Warmed up again" not in step.explain()
