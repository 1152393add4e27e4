"""CUDA graphs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from .backend import Backend, Function, RecordingFailed


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One per device: autograd nodes and cuBLAS workspaces stay tied to the stream that first used them."""
    return torch.cuda.Stream(device)


class CudaGraphs(Backend):
    description = "CUDA graphs"

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._stream = _side_stream(self._device)
        # Graphs may share a pool and replay in any order, because each result is copied out before the next replay.
        self._pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def run(self, function: Function) -> Any:
        with self._on_side_stream():
            return function()

    def _capture(self, function: Function, pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the stream even if ending the capture raises. thread_local lets a data loader's
        # pinning thread and NCCL's watchdog go on calling CUDA.
        with self._on_side_stream(), torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            result = function()
        return graph, result

    def record(self, function: Function) -> tuple[Function, Any]:
        try:
            graph, result = self._capture(function, self._pool)
        except Exception as error:
            # A capture that ends badly leaves the random generator in capture mode until one ends well.
            with contextlib.suppress(RuntimeError):
                self._capture(lambda: torch.zeros(1, device=self._device), None)
            raise RecordingFailed(f"{type(error).__name__}: {error}") from error

        def replay() -> Any:
            graph.replay()
            return result

        return replay, replay()  # capturing executed nothing
