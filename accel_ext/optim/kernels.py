"""The arithmetic of an update on one bucket. Compiled, each function is a single pass over memory.

Buffers are `[rows, width]`. `table[owner]` holds each row's coefficients; for a parameter with no gradient, and for a
skipped update, they make every line the identity.
"""

import torch
from torch import Tensor

from ..precision import compact
from .flat import MIN_WIDTH


def squares(gradient: Tensor) -> Tensor:
    # Row by row: one long fp32 sum loses digits.
    wide = gradient.float() if gradient.element_size() == 2 else gradient
    return torch.linalg.vector_norm(wide, dim=1).square().sum().float()


def _unscaled(gradient: Tensor, unscale: Tensor, clear: bool) -> Tensor:
    """Zero where `unscale` is, even if the gradient is not finite."""
    if not torch.compiler.is_compiling():
        result = (gradient * unscale).nan_to_num_(0.0, 0.0, 0.0)
        if clear:
            gradient.zero_()
        return result
    result = torch.where(unscale != 0, gradient * unscale, 0.0)  # Inductor does not vectorise a test for NaN
    if clear:
        gradient.copy_(result - result)  # a constant zero would get a pass of its own
    return result


def _round_stochastically(value: Tensor, dither: Tensor) -> Tensor:
    """The bits of a bf16, rounded up or down so that the mean over steps is exact.

    Rounded to nearest, `0.999 * v` would stay `v`. The noise is a function of the step count and the column, so every
    rank and every resumed run draws the same.
    """
    columns = torch.arange(value.shape[1], dtype=torch.int32, device=value.device) % MIN_WIDTH
    noise = (dither.to(torch.int32) + columns * (0x10000 // MIN_WIDTH)) & 0xFFFF
    return ((value.view(torch.int32) + noise) >> 16).to(torch.int16)


def _widened(moment: Tensor) -> Tensor:
    """bf16 moments come as their int16 bits, because Inductor compiles nothing that has bf16 in it before Ampere."""
    return moment if moment.dtype == torch.float32 else (moment.to(torch.int32) << 16).view(torch.float32)


def adam(
    weight: Tensor,
    gradient: Tensor,
    owner: Tensor,
    remainder: Tensor | None,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    table: Tensor,
    coupled: bool,
    clear: bool,
) -> None:
    unscale, l2, shrink, take1, take2, step_size, correction2, eps, dither = table[owner].unsqueeze(2).unbind(1)
    master = weight if remainder is None else compact.join(weight, remainder)
    first, second = _widened(exp_avg), _widened(exp_avg_sq)
    g = _unscaled(gradient, unscale, clear)
    if coupled:
        g.addcmul_(master, l2)
    first.lerp_(g, take1)
    second.lerp_(g.square_(), take2)
    master.mul_(shrink).sub_((first * step_size).div_(second.sqrt().mul_(correction2).add_(eps)))
    if remainder is not None:
        high, low = compact.split(master, weight.dtype)
        weight.copy_(high)
        remainder.copy_(low)
        exp_avg.copy_(_round_stochastically(first, dither))
        exp_avg_sq.copy_(_round_stochastically(second, dither))


def sgd(
    weight: Tensor, gradient: Tensor, owner: Tensor, velocity: Tensor | None, table: Tensor, coupled: bool, clear: bool
) -> None:
    unscale, l2, keep, take, from_gradient, from_velocity, rate = table[owner].unsqueeze(2).unbind(1)
    g = _unscaled(gradient, unscale, clear)
    if coupled:
        g.addcmul_(weight, l2)
    if velocity is not None:
        velocity.mul_(keep).addcmul_(g, take)
        g.mul_(from_gradient).addcmul_(velocity, from_velocity)
    weight.sub_(g.mul_(rate))
