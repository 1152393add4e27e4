"""What the host does about an update: telling the optimizers, stepping the schedulers, and counting skips.

All of it depends on whether the update was skipped, and a GPU stands idle from the moment that the host has read that
until the next step is launched. So a step that has no scheduler to advance reads it once the next micro-batch runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat
from ..optim.divergence import SkipCounter
from ..optim.prepared import PreparedOptimizer
from .window import Outcome, Result


def runs_ahead(device: torch.device) -> bool:
    """Whether the host gets ahead of this device. If not, there is nothing to wait for."""
    return device.type == "cuda"


class Aftermath:
    """`judge(result)` is called once for each update, as soon as its result has been read."""

    def __init__(
        self,
        optimizers: Sequence[PreparedOptimizer],
        schedulers: Sequence[Any],
        skips: SkipCounter,
        judge: Callable[[Result], None],
    ) -> None:
        self._optimizers, self._schedulers, self._skips, self._judge = optimizers, schedulers, skips, judge
        self._scale = 0.0  # after the last update that was read

    def may_wait(self, device: torch.device) -> bool:
        """Only if the next skip could not be an error, and the loop could not tell the difference."""
        may_be_an_error = self._skips.in_a_row or self._skips.is_hopeless(self._scale, more_skips=1)
        return runs_ahead(device) and not (self._schedulers or may_be_an_error)

    def settle(self) -> None:
        """Read the last update's result, if it is still unread."""
        for optimizer in self._optimizers:
            optimizer.settle()

    def follow(self, outcome: Outcome) -> None:
        def settle() -> None:
            result = outcome.read()
            for optimizer in self._optimizers:
                optimizer.unread_update = None
                optimizer.set_skipped(not result.applied)
            for scheduler in self._schedulers if result.applied else ():
                scheduler.step()
            self._scale = result.scale
            self._judge(result)

        for optimizer in self._optimizers:
            _compat.mark_optimizer_stepped(optimizer)
            optimizer.unread_update = settle
        if not outcome.is_unread:
            settle()
