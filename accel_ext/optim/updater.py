"""The one update: reduce, check, unscale and clip, apply. A stock loop may call its stages too."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .buffers.gradients import Compile, compiled
from .reducer import Reducer
from .store import Store


class Verdict(NamedTuple):
    """What is to be done with the gradients. It stays on the device."""

    status: Tensor  # the gradient norm, whether to skip, whether a gradient overflowed, and the loss scale
    factor: Tensor  # unscales, averages and clips
    live: Tensor  # for each parameter, whether to update it

    @property
    def overflowed(self) -> Tensor:
        return self.status[2]


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def _judge(
    squares: Tensor, total: Tensor, scale: Tensor, has_gradient: Tensor, averaged_over: int, max_norm: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    has_weight = total != 0
    factor = averaged_over / (torch.where(has_weight, total, 1.0) * scale)
    norm = squares.sum().sqrt() * factor
    overflowed = ~norm.isfinite()
    applies = has_weight & ~overflowed
    if max_norm is not None:
        factor = factor * clip_factor(norm, max_norm)
    return torch.stack([norm, (~applies).float(), overflowed.float(), scale]), factor, (has_gradient > 0) & applies


class Updater:
    """Updates some stores together. `judge` and `apply` read nothing back, so they can be captured."""

    def __init__(self, stores: Sequence[Store], reducer: Reducer, max_grad_norm: float | None = None) -> None:
        self.stores, self.reducer, self._max_grad_norm = stores, reducer, max_grad_norm

    def reduce(self, total: Tensor, touched: list[int]) -> tuple[Tensor, Tensor]:
        """Sum the gradients over the processes.

        `total` is the weight that the gradients sum over. `touched` is, for each store, who has a gradient.
        """
        for store, mask in zip(self.stores, touched, strict=True):
            store.follow_hyperparameters(mask)
        return self.reducer.reduce(self.stores, total, touched)

    def judge(self, total: Tensor, has_gradient: Tensor, scale: Tensor, compile: Compile) -> Verdict:
        """Compute the gradient norm, whether to skip, and one factor that unscales, averages and clips."""
        terms = [term.to(total.device) for store in self.stores for term in store.gradients.squares(compile)]
        squares = torch.stack(terms or [torch.zeros_like(total)])
        judge = compiled(_judge, compile)
        return Verdict(*judge(squares, total, scale, has_gradient, self.reducer.averaged_over, self._max_grad_norm))

    def apply(self, verdict: Verdict, compile: Compile, clear: bool) -> None:
        """Update the weights.

        For an optimizer that runs its own `step`, this only gets the gradients ready for `finish`.
        """
        counts = [len(store.parameters) for store in self.stores]
        for store, live in zip(self.stores, verdict.live.split(counts), strict=True):
            if store.fused is not None:
                store.fused.apply(live, verdict.factor, compile, clear)
            else:
                store.gradients.multiply(verdict.factor)

    def finish(self, touched: list[int], skipped: bool, clear: bool = True) -> None:
        """Do the part on the host, such as calling the `step` of an optimizer for which we have no rule."""
        for store, mask in zip(self.stores, touched, strict=True):
            store.finish_update(mask, skipped, clear)
