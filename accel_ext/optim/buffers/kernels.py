"""Arithmetic on a bucket of gradients, `[rows, width]`, that every update rule needs."""

import torch
from torch import Tensor


def squares(gradient: Tensor) -> Tensor:
    # Row by row: one long fp32 sum loses digits.
    wide = gradient.float() if gradient.element_size() == 2 else gradient
    return torch.linalg.vector_norm(wide, dim=1).square().sum().float()


def unscaled(gradient: Tensor, unscale: Tensor, clear: bool) -> Tensor:
    """Zero where `unscale` is, even if the gradient is not finite. With `clear`, the buffer is zeroed in this pass."""
    if not torch.compiler.is_compiling():
        result = (gradient * unscale).nan_to_num_(0.0, 0.0, 0.0)
        if clear:
            gradient.zero_()
        return result
    result = torch.where(unscale != 0, gradient * unscale, 0.0)  # Inductor does not vectorise a test for NaN
    if clear:
        gradient.copy_(result - result)  # a constant zero would get a pass of its own
    return result
