"""What the host does about an update: telling the optimizers, stepping the schedulers, and counting skips.

All of it depends on whether the update was skipped, and a GPU would stand idle from the moment that the host has read
that until the next step is launched. So the host goes on as if it was not skipped, reads the answer once the next
micro-batch is running, and takes the schedulers' step back if it was wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from .. import _compat
from ..optim.divergence import SkipCounter
from ..optim.prepared import PreparedOptimizer
from .window import Outcome, Result


def runs_ahead(device: torch.device) -> bool:
    """Whether the host gets ahead of this device. If not, there is nothing to wait for."""
    return device.type == "cuda"


def _can_be_taken_back(scheduler: Any) -> bool:
    """Torch's own classes can. A subclass may keep state that its state dict leaves out, or shares with it."""
    return all(type(part).__module__ == LRScheduler.__module__ for part in _compat.schedulers_in(scheduler))


def _epochs_of(scheduler: LRScheduler) -> list[int | None]:
    # A ChainedScheduler keeps no count of its own.
    return [getattr(part, "last_epoch", None) for part in _compat.schedulers_in(scheduler)]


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

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _plain_schedulers(self) -> list[Any]:
        return [getattr(scheduler, "scheduler", scheduler) for scheduler in self._schedulers]

    def may_wait(self, device: torch.device) -> bool:
        """Only if the next skip could not be an error, and a scheduler's step can be taken back."""
        return (
            runs_ahead(device)
            and not (self._skips.in_a_row or self._skips.is_hopeless(self._scale, more_skips=1))
            and all(map(_can_be_taken_back, self._plain_schedulers()))
            and not (self._schedulers and any(isinstance(group["lr"], Tensor) for group in self._groups()))
        )

    def settle(self) -> None:
        """Read the last update's result, if it is still unread."""
        for optimizer in self._optimizers:
            optimizer.settle()

    def follow(self, outcome: Outcome) -> None:
        if not outcome.is_unread:
            self._go_on((result := outcome.read()).applied)
            return self._conclude(result)
        take_back = self._go_on_for_now()

        def settle() -> None:
            for optimizer in self._optimizers:
                optimizer.unread_update = None
            if not (result := outcome.read()).applied:
                take_back()
            self._conclude(result)

        for optimizer in self._optimizers:
            optimizer.unread_update = settle

    def _conclude(self, result: Result) -> None:
        self._scale = result.scale
        self._judge(result)

    def _go_on(self, applied: bool) -> None:
        for optimizer in self._optimizers:
            optimizer.set_skipped(not applied)
            _compat.mark_optimizer_stepped(optimizer)
        for scheduler in self._schedulers if applied else ():
            scheduler.step()

    def _go_on_for_now(self) -> Callable[[], None]:
        schedulers, groups = self._plain_schedulers(), self._groups() if self._schedulers else []
        states, before = [scheduler.state_dict() for scheduler in schedulers], list(map(dict, groups))
        self._go_on(applied=True)
        after, epochs = list(map(dict, groups)), list(map(_epochs_of, schedulers))

        def take_back() -> None:
            edited = list(map(dict, groups))
            for scheduler, state, epoch in zip(schedulers, states, epochs, strict=True):
                if _epochs_of(scheduler) == epoch:  # or the user has loaded another state
                    scheduler.load_state_dict(state)
            for group, old, new, now in zip(groups, before, after, edited, strict=True):
                # A setting that the user has changed since stays as they set it.
                group.update({key: value if now[key] is new[key] else now[key] for key, value in old.items()})
            for optimizer in self._optimizers:
                optimizer.set_skipped(True)

        return take_back
