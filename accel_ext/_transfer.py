"""Copying from the host to a device without waiting for it, where that is safe."""

import torch
from torch import Tensor


def _may_skip_waiting(source: Tensor, device: torch.device) -> bool:
    """Whether a copy can be non-blocking.

    CUDA has read pageable memory by the time the call returns, and keeps pinned memory until it has been read.

    Apple's MPS does neither, and would read a temporary after it is freed.
    """
    return source.is_cpu and device.type == "cuda"


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=_may_skip_waiting(tensor, device))


def upload(target: Tensor, source: Tensor) -> None:
    target.copy_(source, non_blocking=_may_skip_waiting(source, target.device))
