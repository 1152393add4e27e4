"""Keeping the input of each checkpointed block in main memory, where it waits for backward."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import hf_transformers, torch_ops
from accel_ext._swap import Swap


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _parked(tensor: Tensor) -> Callable[[], Tensor]:
    """Start copying a tensor to the host, and return what brings it back."""
    device = tensor.device
    if not torch_ops.has_values(tensor):  # a memory plan
        return functools.partial(torch.empty, tensor.shape, dtype=tensor.dtype, device=device)
    if device.type != "cuda":
        return functools.partial(tensor.to("cpu", copy=True).to, device)
    host, side = torch.empty_like(tensor, device="cpu", pin_memory=True), _side_stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        host.copy_(tensor, non_blocking=True)
    tensor.record_stream(side)  # Its memory is not reused until the copy has ended.
    copied = side.record_event()

    def back() -> Tensor:
        torch.cuda.current_stream(device).wait_event(copied)
        return host.to(device, non_blocking=True)

    return back


def _offloading(checkpoint: Callable[..., Any], forward: Any, *args: Any, **kwargs: Any) -> Any:
    """These hooks see only the block's arguments, since checkpointing has its own for what is inside."""
    shape = getattr(args[0], "shape", None) if args else None  # The hooks outlive the call, and must not hold it.

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        return _parked(tensor.detach()) if tensor.shape == shape else tensor.detach().detach

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda back: back()):
        return checkpoint(forward, *args, **kwargs)


def swaps(checkpoints: Mapping[nn.Module, Any]) -> list[Swap]:
    """`checkpoints` has the function through which each block is checkpointed."""
    name = hf_transformers.CHECKPOINT_FUNCTION
    return [(block, name, functools.partial(_offloading, function)) for block, function in checkpoints.items()]
