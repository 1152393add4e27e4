"""CUDA graphs."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accel_ext._private import torch_cuda
from accel_ext._swap import swapped

from .base import Backend, Function, RecordingFailed

_ERROR_MODE = "thread_local"  # lets a data loader's pinning thread and NCCL's watchdog go on calling CUDA


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One per device: autograd nodes and the allocator's blocks stay tied to the stream that first used them."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def collector_paused(collect_first: bool = True) -> Iterator[None]:
    """A collection that frees a CUDA tensor or an old graph in the middle of a capture invalidates the capture."""
    was_enabled = gc.isenabled()
    if collect_first:
        gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """Clear cuBLAS's cached workspaces before and after the block.

    A graph keeps the address of cuBLAS's workspace, and any other code may free a workspace that is cached.

    With none cached, the workspace is allocated in our pool like any temporary, and it is not cached afterwards.
    """
    torch_cuda.clear_cublas_workspaces()
    try:
        yield
    finally:
        torch_cuda.clear_cublas_workspaces()


class CudaGraphs(Backend):
    """Graphs share a pool and replay in any order, because each result is copied out before the next replay."""

    description = "CUDA graphs"
    runs_while_recording = False

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._stream = _side_stream(self._device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[Function] = []  # a pool cannot be used again once its last graph is gone
        self._recording: tuple[torch.cuda.graph, list[Function]] | None = None
        self._blocks_before_loan: set[int] | None = None

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            # Backward stays on this thread. cuDNN builds its plans once for each thread, which it must not do in a
            # capture, and only this thread allocates in the pool.
            with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            current.wait_stream(self._stream)

    def run(self, function: Function, borrow: bool = False) -> Any:
        with self._on_side_stream():
            if not (borrow and self.holds_memory):
                return function()
            if self._blocks_before_loan is None:
                self._blocks_before_loan = torch_cuda.live_blocks(self._pool)
            with _own_cublas_workspaces(), torch_cuda.allocating_in(self._pool, self._device):
                return function()

    def reserved_bytes(self) -> int:
        return torch_cuda.pool_bytes(self._pool) if self.holds_memory else 0

    def has_room_beside(self) -> bool:
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return torch.cuda.mem_get_info(self._device)[0] + cached >= 2 * self.reserved_bytes()

    def is_safe_to_replay(self) -> bool:
        before, self._blocks_before_loan = self._blocks_before_loan, None
        if before is None or torch_cuda.live_blocks(self._pool) <= before:
            return True
        gc.collect()  # what is left may be held by a dead cycle alone
        return torch_cuda.live_blocks(self._pool) <= before

    def pause(self, callback: Callable[[], None]) -> None:
        """End the graph, and begin another.

        Not if it draws: each has its own offsets, so a recomputation would differ.
        """
        if self._recording is not None and self.draws_nothing:
            capture, pieces = self._recording
            capture.cuda_graph.capture_end()
            capture.cuda_graph = torch.cuda.CUDAGraph()
            capture.cuda_graph.capture_begin(self._pool, capture_error_mode=_ERROR_MODE)
            torch.zeros(1, device=self._device)  # the next pause may come at once, and torch warns of an empty graph
            pieces += [callback, capture.cuda_graph.replay]

    def _capture(self, function: Function, pool: Any) -> tuple[list[Function], Any]:
        """Capture `function`. Returns what a replay calls in turn, and the result."""
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, pool, self._stream, capture_error_mode=_ERROR_MODE)
        pieces: list[Function] = [graph.replay]
        # The stream is restored even if ending the capture raises.
        with (
            # Dead autograd nodes from before the step are tied to another stream. A collection takes 0.2 s or more.
            collector_paused(collect_first=not self._graphs),
            _own_cublas_workspaces(),
            self._on_side_stream(),
            swapped([(self, "_recording", (capture, pieces))]),
            contextlib.ExitStack() as until_ended,
        ):
            capture.__enter__()
            until_ended.push(functools.partial(self._end, capture, pool))
            result = function()
        return pieces, result

    def _end(self, capture: torch.cuda.graph, pool: Any, *error: Any) -> None:
        try:
            capture.__exit__(*error)
        except RuntimeError:
            torch_cuda.release_failed_capture(capture.cuda_graph, pool, self._device)
            raise

    def _recover(self) -> None:
        self._pool, self.holds_memory = torch.cuda.graph_pool_handle(), False
        # A capture that ends badly leaves the random generator in capture mode until one ends well.
        with contextlib.suppress(RuntimeError):
            self._capture(lambda: torch.zeros(1, device=self._device), torch.cuda.graph_pool_handle())

    def record(self, function: Function) -> tuple[Function, Any]:
        try:
            pieces, result = self._capture(function, self._pool)
        except Exception as error:
            self._recover()
            raise RecordingFailed(f"{type(error).__name__}: {error}") from error
        self._graphs += pieces
        self.holds_memory = True

        def replay() -> Any:
            for piece in pieces:
                piece()
            return result

        return replay, replay()  # capturing executed nothing
