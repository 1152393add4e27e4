"""Mirroring `param_groups` into device tensors. The groups keep their floats, for schedulers and logs."""

from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

_rate_of = itemgetter("lr")
_ADAM_SETTINGS: Any = itemgetter("betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize", "amsgrad")
_SGD_SETTINGS: Any = itemgetter("momentum", "dampening", "weight_decay", "nesterov", "maximize")
_GOLDEN = 40503  # 2**16 / golden ratio: its multiples spread most evenly over 16 bits


class Rule(NamedTuple):
    """The part of an optimizer that decides which kernel and buffers it needs."""

    name: str
    moments: tuple[str, ...]
    coupled: bool  # weight decay goes through the gradient


def rule_of(optimizer: Optimizer) -> Rule | None:
    groups = optimizer.param_groups
    if any(group.get("maximize") or group.get("amsgrad") or group.get("differentiable") for group in groups):
        return None
    coupled = any(group["weight_decay"] and not group.get("decoupled_weight_decay") for group in groups)
    if isinstance(optimizer, SGD):
        return Rule("sgd", ("momentum_buffer",) if any(group["momentum"] for group in groups) else (), coupled)
    return Rule("adam", ("exp_avg", "exp_avg_sq"), coupled)


def _adam_row(group: dict[str, Any]) -> list[float]:
    decay = float(group["weight_decay"])
    decays = [0.0, decay] if group["decoupled_weight_decay"] else [decay, 0.0]
    # 1 - beta is taken in double precision: in fp32, 1 - 0.999 is off by 1e-5 of itself.
    return [*decays, 1 - float(group["betas"][0]), 1 - float(group["betas"][1]), float(group["eps"])]


def _sgd_row(group: dict[str, Any]) -> list[float]:
    return [float(group[key]) for key in ("weight_decay", "momentum", "dampening", "nesterov")]


class Hyperparameters:
    def __init__(self, optimizer: Optimizer, rule: Rule, group_of: list[int], device: torch.device) -> None:
        self._optimizer = optimizer
        self._rule = rule
        self._settings_of, self._row = (_SGD_SETTINGS, _sgd_row) if rule.name == "sgd" else (_ADAM_SETTINGS, _adam_row)
        count = len(optimizer.param_groups)
        self._group_of = torch.tensor(group_of, device=device)
        self._rates = torch.zeros(count, dtype=torch.float32, device=device)
        self._settings = torch.zeros(
            count, len(self._row(optimizer.param_groups[0])), dtype=torch.float32, device=device
        )
        self._seen_rates: list[float] | None = None
        self._seen_settings: list[Any] | None = None

    def refresh(self) -> bool:
        """Upload what changed, in place, since a graph keeps these addresses. False if the rule itself changed."""
        groups = self._optimizer.param_groups
        settings = list(map(self._settings_of, groups))
        if settings != self._seen_settings:
            if rule_of(self._optimizer) != self._rule:
                return False
            _upload(self._settings, list(map(self._row, groups)))
            # A tensor or a list can change in place, unseen, so it is read every time.
            flat = [x for row in settings for value in row for x in (value if type(value) is tuple else (value,))]
            self._seen_settings = None if any(isinstance(x, Tensor | list) for x in flat) else settings
        rates = list(map(float, map(_rate_of, groups)))
        if rates != self._seen_rates:
            _upload(self._rates, rates)
            self._seen_rates = rates
        return True

    def arguments(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._rates, self._settings, self._group_of


def _upload(target: Tensor, values: list[Any]) -> None:
    # From pageable memory the driver stages the bytes before it returns, and the stream is not synchronised.
    target.copy_(torch.from_numpy(np.array(values, dtype=np.float32)), non_blocking=True)


def adam_table(
    rates: Tensor, settings: Tensor, group_of: Tensor, steps: Tensor, live: Tensor, unscale: Tensor
) -> Tensor:
    """Count the step, and return the coefficients of `kernels.adam`, a row per parameter."""
    rate = rates[group_of]
    l2, decay, take1, take2, eps = settings[group_of].unbind(1)
    steps.add_(live)
    count = steps.double() if torch.compiler.is_compiling() else steps  # on CPU, Inductor's expm1 is exp - 1
    correction1 = -torch.expm1(count * torch.log1p(-take1)).float()
    correction2 = -torch.expm1(count * torch.log1p(-take2)).float()
    dither = (steps.to(torch.int64) * _GOLDEN & 0xFFFF).float()
    columns = [
        (unscale, 0.0),
        (l2, 0.0),
        (1 - rate * decay, 1.0),
        (take1, 0.0),
        (take2, 0.0),
        (rate / correction1, 0.0),
        (correction2.rsqrt(), 1.0),
        (eps, 1.0),
        (dither, 0.0),
    ]
    return torch.stack([torch.where(live, value, idle) for value, idle in columns], dim=1)


def sgd_table(
    rates: Tensor, settings: Tensor, group_of: Tensor, steps: Tensor, live: Tensor, unscale: Tensor
) -> Tensor:
    """The same for `kernels.sgd`. A velocity starts as its first gradient, with no dampening."""
    l2, momentum, dampening, nesterov = settings[group_of].unbind(1)
    moving = live & (momentum != 0)
    started = steps > 0
    steps.add_(moving)
    columns = [
        torch.where(live, unscale, 0.0),
        torch.where(live, l2, 0.0),
        torch.where(moving, momentum * started, 1.0),
        torch.where(moving, 1 - dampening * started, 0.0),
        torch.where(moving, nesterov, 1.0),
        torch.where(moving, torch.where(nesterov != 0, momentum, 1.0), 0.0),
        torch.where(live, rates[group_of], 0.0),
    ]
    return torch.stack(columns, dim=1)
