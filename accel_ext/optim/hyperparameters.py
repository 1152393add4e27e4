"""Mirroring `param_groups` into device tensors. The groups keep their floats, for schedulers and logs."""

from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from accel_ext import _transfer

from .rules import Rule, rule_of

_rate_of = itemgetter("lr")


class Hyperparameters:
    """`rates` and `numbers` have a row for each group. `group_of` gives each parameter's group."""

    def __init__(self, optimizer: Optimizer, rule: Rule, group_of: list[int], device: torch.device) -> None:
        self._optimizer, self._rule = optimizer, rule
        groups = optimizer.param_groups
        self.group_of = torch.tensor(group_of, device=device)
        self.rates = torch.zeros(len(groups), dtype=torch.float32, device=device)
        self.numbers = self.rates.new_zeros(len(groups), len(rule.numbers(groups[0])))
        self._seen_rates: list[float] | None = None
        self._seen_settings: list[tuple[object, ...]] | None = None

    def refresh(self) -> bool:
        """Upload what changed, in place, since a graph keeps these addresses. False if the rule itself changed."""
        groups = self._optimizer.param_groups
        settings = list(map(self._rule.settings_of, groups))
        if settings != self._seen_settings:
            if rule_of(self._optimizer) != self._rule:
                return False
            _upload(self.numbers, list(map(self._rule.numbers, groups)))
            # A tensor or a list can change in place, unseen, so it is read every time.
            flat = [x for row in settings for value in row for x in (value if type(value) is tuple else (value,))]
            self._seen_settings = None if any(isinstance(x, Tensor | list) for x in flat) else settings
        rates = list(map(float, map(_rate_of, groups)))
        if rates != self._seen_rates:
            _upload(self.rates, rates)
            self._seen_rates = rates
        return True


def _upload(target: Tensor, values: list[float] | list[list[float]]) -> None:
    # From pageable memory the driver stages the bytes before it returns, and the stream is not synchronised.
    _transfer.upload(target, torch.from_numpy(np.array(values, dtype=np.float32)))
