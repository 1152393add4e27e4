"""Stochastic gradient descent."""

from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from accel_ext.optim.buffers.kernels import unscaled
from accel_ext.optim.buffers.moments import Moments

from .base import Buffers, Group, Rule


class _Coefficients(NamedTuple):
    unscale: Tensor
    l2: Tensor
    momentum: Tensor
    undamped: Tensor
    from_gradient: Tensor
    from_velocity: Tensor
    rate: Tensor


class SGD(Rule):
    """The update of `torch.optim.SGD`. A velocity starts as its first gradient, with no dampening."""

    settings_of = itemgetter("momentum", "dampening", "weight_decay", "nesterov", "maximize")

    def keeps_state(self, group: Group) -> bool:
        return bool(group["momentum"])

    def numbers(self, group: Group) -> list[float]:
        return [float(group[key]) for key in ("weight_decay", "momentum", "dampening", "nesterov")]

    def table(self, rate: Tensor, numbers: Tensor, steps: Tensor, live: Tensor, unscale: Tensor) -> Tensor:
        l2, momentum, dampening, nesterov = numbers.unbind(1)
        moving, started = live & (momentum != 0), steps > 0
        steps.add_(moving)
        columns = _Coefficients(
            unscale=torch.where(live, unscale, 0.0),
            l2=torch.where(live, l2, 0.0),
            momentum=torch.where(moving, momentum * started, 1.0),
            undamped=torch.where(moving, 1 - dampening * started, 0.0),
            from_gradient=torch.where(moving, nesterov, 1.0),
            from_velocity=torch.where(moving, torch.where(nesterov != 0, momentum, 1.0), 0.0),
            rate=torch.where(live, rate, 0.0),
        )
        return torch.stack(columns, dim=1)

    def kernel(self, buffers: Buffers, table: Tensor, moments: Moments, clear: bool) -> None:
        c = _Coefficients(*table[buffers.owner].unsqueeze(2).unbind(1))
        g = unscaled(buffers.gradient, c.unscale, clear)
        if self.coupled:
            g.addcmul_(buffers.weight, c.l2)
        if isinstance(velocity := buffers.first_moment, Tensor):
            velocity.mul_(c.momentum).addcmul_(g, c.undamped)
            g.mul_(c.from_gradient).addcmul_(velocity, c.from_velocity)
        buffers.weight.sub_(g.mul_(c.rate))
