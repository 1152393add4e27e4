"""A step for a loop that weights its own micro-batches and ends its own windows, as transformers' `Trainer` does."""

from collections.abc import Iterable

import torch
from torch import Tensor

from accel_ext._swap import swapped
from accel_ext.capture.runner import Runner
from accel_ext.compile.compiler import Compiler
from accel_ext.errors import CaptureError
from accel_ext.optim.reducer import Reducer
from accel_ext.optim.scale import LossScale
from accel_ext.optim.store import Store
from accel_ext.optim.updater import Updater
from accel_ext.types import Batch, StepOutput, StepStats

from .step import Step
from .window import Outcome, Window


class SummedWindow(Window):
    """Gradients add up as `backward` would add them, and are averaged over the processes as DDP would average them.

    So `p.grad` is what a plain loop would hold, and the window has no state that a checkpoint would need.
    """

    def __init__(self, updater: Updater, loss_scale: LossScale, device: torch.device, is_captured: bool) -> None:
        super().__init__(updater, loss_scale, device, is_captured)
        self.accumulation = 1
        self.factor = torch.ones_like(self.total)
        self.is_settled = False

    def open(self, accumulation: int, all_stores: Iterable[Store], is_direct: bool) -> None:
        super().open(self.accumulation, all_stores, is_direct)
        self.adopt_gradients()  # the loop may have run a backward pass of its own
        if not self.calls:
            self.began_with_gradients = any(self.touched)
            self.clears_gradients |= self.began_with_gradients

    @property
    def is_full(self) -> bool:
        return False

    def share(self, weight: Tensor | None) -> Tensor:
        return self.factor.clone()

    def seed(self, weight: Tensor | None) -> Tensor:
        self.total.fill_(1)
        return self.loss_scale.scaled(self.share(weight), self.scale)

    def _recalibrate(self, total: Tensor) -> Tensor:
        return torch.zeros_like(total, dtype=torch.bool)

    @torch.no_grad()
    def settle(self, max_grad_norm: float | None) -> Tensor:
        """Reduce, unscale and clip the gradients where they are. Returns their norm."""
        self.adopt_gradients()
        updater = Updater(self.stores, self.reducer, max_grad_norm)
        verdict = updater.judge(*updater.reduce(self.total, self.touched), self.scale, None)
        flags = self.reducer.with_flags(verdict.status)[len(verdict.status) :].tolist()
        self.touched = self.reducer.touched_anywhere(self.stores, self.touched, flags)
        self.reducer.count_votes(flags)
        if not any(buffer.dtype == torch.float16 for store in self.stores for buffer in store.gradients.buffers):
            self.scale.fill_(1)  # fp16 gradients stay scaled, or they would underflow
        for store in self.stores:
            store.gradients.multiply(verdict.factor * self.scale)
        self.is_settled = True
        self.keep_open()
        return verdict.status[0]

    def update(self, runner: Runner, compiler: Compiler | None) -> Outcome:
        if not self.is_settled:
            return super().update(runner, compiler)
        self.is_settled, touched, alone = False, self.touched, Reducer(self.device)
        swaps = {"_updater": Updater(self.stores, alone), "reducer": alone, "keeps_gradients": True}
        with swapped((self, name, value) for name, value in swaps.items()):
            outcome = super().update(Runner(StepStats()), compiler)
        for store, mask in zip(self.stores, touched, strict=True):
            store.gradients.show(mask)
        return outcome


class SummedStep(Step):
    """Its loss function returns a plain loss, already divided by whatever the loop divides by."""

    _window: SummedWindow
    _window_class = SummedWindow
    _updates_after_the_last = True
    _factor = 1.0

    def _shielded_weights(self) -> list[Tensor]:
        """As in a plain loop, weights that something else updates get their gradients. Only a graph cannot do that."""
        return super()._shielded_weights() if self._window.is_captured else []

    def accumulate(self, batch: Batch, *, last: bool = False) -> StepOutput:
        """As for `Step`, and the loop decides how many micro-batches a window has."""
        output = super().accumulate(batch, last=last)
        if self._modes[1].required and self._loop.dropped:
            raise CaptureError(
                "The loss gives gradients to weights that the optimizer does not hold, and a captured step would lose "
                "them. Freeze those weights, or leave out capture=True."
            )
        return output

    def set_weighting(self, factor: float, accumulation: int) -> None:
        """Multiply the next gradients by `factor`. `accumulation` is the usual number of micro-batches in a window."""
        if factor != self._factor:
            self._factor = factor
            self._window.factor.fill_(factor)
        self._window.accumulation = accumulation

    def settle(self, max_grad_norm: float | None) -> Tensor:
        """Put the window's final gradients in `p.grad`, and return their norm before clipping.

        `update` then uses `p.grad` as it finds it, and leaves it there. That update is not captured.
        """
        return self._window.settle(max_grad_norm)

    def free_graphs(self) -> None:
        """Give back the memory that the graphs hold. They are recorded again if they are needed."""
        self._graphs.free_graphs()

    def let_go(self) -> dict[str, object]:
        """Free the graphs. Another step can go on from the state that this returns, and from `p.grad`."""
        self.free_graphs()
        for store in self._window.stores:
            store.window_owner = None
        return self.state_dict()
