"""One accumulation window: how much each micro-batch counts, which parameters have a gradient, and its update."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from accelerate.state import GradientState
from torch import Tensor

from accel_ext._private import torch_ops
from accel_ext._swap import swapped
from accel_ext.capture.runner import Runner
from accel_ext.compile.compiler import Compiler
from accel_ext.optim.buffers.products import Place
from accel_ext.optim.scale import FixedScale, LossScale
from accel_ext.optim.store import Store
from accel_ext.optim.updater import Updater

_REFERENCE_SLACK = 4


def active_loader_has_ended(gradient_state: GradientState) -> bool:
    """Whether the loader in use has given its last batch.

    Accelerate takes a loader for active even after a `break` or a peek has abandoned it.
    """
    active = (
        loader
        for loader in reversed(gradient_state.dataloader_references)
        if getattr(loader, "open_iterations", loader is not None)
    )
    return any(loader.end_of_dataloader for loader in islice(active, 1))


class Outcome(NamedTuple):
    """What became of a window. The tensors stay on the device, and the rest has been read from it."""

    grad_norm: Tensor
    skipped: Tensor
    applied: bool
    overflowed: bool
    scale: float


class Window:
    """The micro-batches whose gradients go into one update.

    Their total weight is unknown until the window closes. So each backward starts from `weight / reference`, which is
    near 1 and safe in fp16, and the update divides by the sum of those shares.
    """

    keeps_gradients = False  # after the update, for the user to see
    began_with_gradients = False  # that no micro-batch of the window gave

    def __init__(self, updater: Updater, loss_scale: LossScale, device: torch.device, is_captured: bool) -> None:
        self._updater, self.stores, self.reducer = updater, updater.stores, updater.reducer
        self.loss_scale, self.device, self.is_captured = loss_scale, device, is_captured
        self.calls = 0
        self.clears_gradients = True  # in the update's own pass over them
        self.size = 1  # micro-batches on all processes in a full window
        self.touched = [0] * len(self.stores)
        self.total = torch.zeros((), dtype=torch.float32, device=device)
        self.reference = torch.ones_like(self.total)
        self.scale = torch.ones_like(self.total)  # the loss scale at the first micro-batch
        self._has_reference = False

    def _shares_weights_with(self, other: Store) -> bool:
        return not set(other.parameters).isdisjoint(p for store in self.stores for p in store.parameters)

    def open(self, accumulation: int, all_stores: Iterable[Store], is_direct: bool) -> None:
        """Get ready for a micro-batch. If it `is_direct`, its products can replace the last window's gradients."""
        for store in all_stores:
            if store.window_owner not in (None, self) and self._shares_weights_with(store):
                raise RuntimeError(
                    "Another step is in the middle of an accumulation window on the same weights, so gradients "
                    "would mix. Finish its window first, or use one step whose loss function tells the batches apart."
                )
        if self.calls:
            return self.adopt_gradients()
        self.size = accumulation * self.reducer.processes
        # Under accumulation, a first micro-batch that overwrites would need a second graph for each shape.
        self.clears_gradients = not is_direct or (self.is_captured and self.accumulates)
        for store in self.stores if self.clears_gradients else ():
            if store.holds_old_gradients:
                store.gradients.zero()
                store.holds_old_gradients = False

    @property
    def overwrites(self) -> bool:
        """Whether the coming micro-batch is to take the buffers as holding old gradients."""
        return not (self.calls or self.clears_gradients)

    def follow_hyperparameters(self) -> None:
        for store, touched in zip(self.stores, self.touched, strict=True):
            store.follow_hyperparameters(touched)

    def adopt_gradients(self) -> None:
        """Take over `p.grad`, which the user can see in mid-window and may have changed."""
        self.touched = [store.gradients.adopt() for store in self.stores]

    @property
    def accumulates(self) -> bool:
        return self.size > self.reducer.processes

    @property
    def is_full(self) -> bool:
        return self.calls * self.reducer.processes >= self.size

    def buffer_of(self, parameter: Tensor) -> Tensor | None:
        """Where this parameter's gradient accumulates, if that is a fixed place."""
        return None if (place := self.place_of(parameter)) is None else place[0].ready_buffer(place[1])

    def place_of(self, parameter: Tensor) -> Place | None:
        for store in self.stores:
            if parameter in store.gradients.index_of:
                return store.gradients, store.gradients.index_of[parameter]
        return None

    def share(self, weight: Tensor | None) -> Tensor:
        if self.size == 1:  # the window's whole weight is known
            return torch.ones_like(self.total) if weight is None else weight.sign()
        if weight is None:
            return torch.full_like(self.total, 1 / self.size) / self.reference
        if not self._has_reference:
            self._agree_on_reference(weight)
        return weight / self.reference / self.size

    def seed(self, weight: Tensor | None) -> Tensor:
        """Count a micro-batch in, and return the gradient that its backward starts from."""
        share = self.share(weight)
        self.total.add_(share)
        return self.loss_scale.scaled(share, self.scale)

    def _agree_on_reference(self, weight: Tensor) -> None:
        with torch_ops.unobserved():
            self.reducer.maximum(first := weight.clone())
            if not self.total:  # unweighted micro-batches may already have been counted against 1
                self.reference.copy_(torch.where((first > 0) & first.isfinite(), first, 1.0))
        self._has_reference = True

    def _recalibrate(self, total: Tensor) -> Tensor:
        """Raise a reference that an unusually light first batch set too low. Returns whether it was."""
        too_low = (total > _REFERENCE_SLACK) & total.isfinite()
        self.reference.mul_(torch.where(too_low, total, 1.0))
        return too_low

    def add(self, touched: Sequence[int]) -> None:
        """Count a micro-batch that has run."""
        self.calls += 1
        self.touched = [old | new for old, new in zip(self.touched, touched, strict=True)]

    def keep_open(self) -> None:
        for store, touched in zip(self.stores, self.touched, strict=True):
            store.window_owner = self if self.calls else None
            if store.gradients.shown != touched:
                store.gradients.show(touched)

    def update(self, runner: Runner, compiler: Compiler | None) -> Outcome:
        """Take the gradients through every stage of the updater, and close."""
        updater, clear = self._updater, self.clears_gradients and not self.keeps_gradients
        total, has_gradient = updater.reduce(self.total, self.touched)

        def on_device() -> Tensor:
            with torch.no_grad(), compiler.active() if compiler else contextlib.nullcontext():
                verdict = updater.judge(total, has_gradient, self.scale, compiler)
                updater.apply(verdict, compiler, clear)
                # An overflow that the reference caused is no reason to lower the scale.
                self.loss_scale.move(lambda: verdict.overflowed * ~self._recalibrate(total), verdict.status[3])
                self.total.zero_()
                return self.reducer.with_flags(verdict.status)

        settings = *(store.builds for store in self.stores), self.loss_scale.settings(), clear
        status = runner.run_update(on_device, settings).clone()
        _, skipped, overflowed, scale, *flags = status.tolist()  # the step's one read
        self.reducer.count_votes(flags)
        updater.finish(self.reducer.touched_anywhere(self.stores, self.touched, flags), bool(skipped), clear)
        for store in self.stores:
            store.holds_old_gradients = not clear
        self._close()
        return Outcome(status[0], status[1].bool(), not skipped, bool(overflowed), scale)

    @contextlib.contextmanager
    def showing(self, touched: list[int]) -> Iterator[None]:
        """Show which weights the last update had gradients for. The schedule of an optimizer such as Adafactor asks."""
        shown = [(s.gradients, mask) for s, mask in zip(self.stores, touched, strict=True) if mask and s.fused is None]
        for gradients, mask in shown:
            gradients.show(mask)
        try:
            yield
        finally:
            for gradients, _ in shown:
                gradients.show(0)

    def _close(self) -> None:
        self.calls, self.touched = 0, [0] * len(self.stores)
        self.keep_open()

    def sketch(self) -> Tensor:
        """`FlatGradients.sketch` of all the stores."""
        return self.reducer.measured_together(torch.cat([store.gradients.sketch() for store in self.stores]))

    def gradient_versions(self) -> list[int]:
        """Numbers that change when anything writes to a gradient through `p.grad`, or replaces it."""
        gradients = (p.grad for store in self.stores for p in store.parameters)
        return [0 if gradient is None else id(gradient) + torch_ops.version_of(gradient) for gradient in gradients]

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Inside this, a micro-batch is a window by itself, is scaled by `scale` as it stands, and starts no bucket."""
        own = {"size": 1, "total": torch.zeros_like(self.total), "scale": torch.ones_like(self.scale)}
        own["loss_scale"] = FixedScale(self.device)
        swaps = [*((self, name, value) for name, value in own.items()), (self.reducer, "may_start_early", False)]
        with swapped(swaps), self.reducer.set_aside():
            yield

    def discard(self) -> None:
        self.reducer.abandon()
        self.restart()

    def restart(self) -> None:
        """Empty the window, and leave the all-reduces that have begun as they are."""
        self.total.zero_()
        self.reducer.restart()
        for store in self.stores:
            store.gradients.zero()
        self._close()

    def state_dict(self) -> dict[str, Any]:
        numbers = {name: getattr(self, name).item() for name in ("total", "reference", "scale")}
        return {**numbers, "calls": self.calls, "size": self.size, "has_reference": self._has_reference}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The gradients of an open window come back through `p.grad`."""
        for name in ("total", "reference", "scale"):
            getattr(self, name).fill_(state[name])
        self.calls, self.size, self._has_reference = state["calls"], state["size"], state["has_reference"]
