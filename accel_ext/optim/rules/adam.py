"""Adam and AdamW."""

from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from accel_ext.optim.buffers.kernels import unscaled
from accel_ext.optim.buffers.moments import Moments
from accel_ext.precision import compact

from .base import Buffers, Group, Rule

_GOLDEN = 40503  # 2**16 / golden ratio: its multiples spread most evenly over 16 bits


class _Coefficients(NamedTuple):
    unscale: Tensor
    l2: Tensor
    shrink: Tensor
    one_minus_beta1: Tensor
    one_minus_beta2: Tensor
    step_size: Tensor
    correction2: Tensor
    eps: Tensor
    dither: Tensor
    least_ratio: Tensor
    live: Tensor


def _least_ratio(beta1: float, beta2: float) -> float:
    """The least that `exp_avg_sq / exp_avg**2` can be, whatever the gradients, by the Cauchy-Schwarz inequality."""
    return (1 - beta2) * (1 - beta1**2 / beta2) / (1 - beta1) ** 2 if beta1**2 < beta2 < 1 else 0.0


class Adam(Rule):
    """The update of `torch.optim.AdamW` and `Adam`, on fp32 or compact masters."""

    settings_of = itemgetter("betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize", "amsgrad")

    def counter_state(self, steps: Tensor) -> dict[str, Tensor]:
        return {"step": steps}

    def numbers(self, group: Group) -> list[float]:
        decay = float(group["weight_decay"])
        decays = [0.0, decay] if group["decoupled_weight_decay"] else [decay, 0.0]
        beta1, beta2 = map(float, group["betas"])
        # 1 - beta is taken in double precision: in fp32, 1 - 0.999 is off by 1e-5 of itself.
        return [*decays, 1 - beta1, 1 - beta2, float(group["eps"]), _least_ratio(beta1, beta2)]

    def table(self, rate: Tensor, numbers: Tensor, steps: Tensor, live: Tensor, unscale: Tensor) -> Tensor:
        l2, decay, one_minus_beta1, one_minus_beta2, eps, least_ratio = numbers.unbind(1)
        steps.add_(live)
        count = steps.double() if torch.compiler.is_compiling() else steps  # on CPU, Inductor's expm1 is exp - 1
        correction1 = -torch.expm1(count * torch.log1p(-one_minus_beta1)).float()
        correction2 = -torch.expm1(count * torch.log1p(-one_minus_beta2)).float()
        columns = _Coefficients(
            unscale=torch.where(live, unscale, 0.0),
            l2=torch.where(live, l2, 0.0),
            shrink=torch.where(live, 1 - rate * decay, 1.0),
            one_minus_beta1=torch.where(live, one_minus_beta1, 0.0),
            one_minus_beta2=torch.where(live, one_minus_beta2, 0.0),
            step_size=torch.where(live, rate / correction1, 0.0),
            correction2=torch.where(live, correction2.rsqrt(), 1.0),
            eps=torch.where(live, eps, 1.0),
            dither=torch.where(live, (steps.to(torch.int64) * _GOLDEN & 0xFFFF).float(), 0.0),
            least_ratio=least_ratio,
            live=live.float(),
        )
        return torch.stack(columns, dim=1)

    def kernel(self, buffers: Buffers, table: Tensor, moments: Moments, clear: bool) -> None:
        weight, gradient, owner, remainder, exp_avg, exp_avg_sq = buffers
        assert exp_avg is not None and exp_avg_sq is not None
        c = _Coefficients(*table[owner].unsqueeze(2).unbind(1))
        master = weight if remainder is None else compact.join(weight, remainder)
        first, second = moments.load(exp_avg), moments.load(exp_avg_sq)
        g = unscaled(gradient, c.unscale, clear)
        if self.coupled:
            g.addcmul_(master, c.l2)
        first.lerp_(g, c.one_minus_beta1)
        second.lerp_(g.square_(), c.one_minus_beta2)
        divisor = moments.at_least(second, first, c.least_ratio).sqrt().mul_(c.correction2).add_(c.eps)
        master.mul_(c.shrink).sub_((first * c.step_size).div_(divisor))
        if remainder is not None:
            high, low = compact.split(master, weight.dtype)
            weight.copy_(high)
            remainder.copy_(low)
        moments.store(exp_avg, first, c.dither, c.live)
        moments.store(exp_avg_sq, second, c.dither, c.live)
