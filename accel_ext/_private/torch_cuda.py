"""torch's private APIs for the CUDA allocator."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


@contextlib.contextmanager
def allocating_in(pool: Any, device: torch.device) -> Iterator[None]:
    """Take new tensors from the pool of a graph that is still alive. Only this thread does."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def release_failed_capture(graph: Any, pool: Any, device: torch.device) -> None:
    """Free the pool of a capture that could not be ended, as torch does from 2.14 on (pytorch/pytorch#190348)."""
    with contextlib.suppress(RuntimeError):
        graph.pool()  # it raises unless the capture was ended
        return
    if torch.__version__ < "2.14":
        with contextlib.suppress(RuntimeError):  # torch 2.13 has done this much itself
            torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def _segments_of(pool: Any) -> list[dict[str, Any]]:
    return [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == pool]


def pool_bytes(pool: Any) -> int:
    return sum(segment["total_size"] for segment in _segments_of(pool))


def live_blocks(pool: Any) -> set[int]:
    """The addresses of the tensors that are alive in a graph's pool."""
    return {
        block["address"] for s in _segments_of(pool) for block in s["blocks"] if block["state"] == "active_allocated"
    }
