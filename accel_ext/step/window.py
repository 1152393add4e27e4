"""One accumulation window: how much each micro-batch counts, and which parameters have a gradient so far."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat
from ..optim.engine import Engine

_REFERENCE_SLACK = 4


class Window:
    """The window's total weight is unknown until it closes. So each backward starts from `weight / reference`,
    which is near 1 and safe in fp16, and the update divides by the sum of those shares."""

    def __init__(self, engines: Sequence[Engine], device: torch.device, processes: int, scaler: Any) -> None:
        self.engines = engines
        self.processes = processes
        self.scaler = scaler
        self.calls = 0
        self.size = 1  # micro-batches on all processes in a full window
        self.touched = [0] * len(engines)
        self.total = torch.zeros((), dtype=torch.float32, device=device)
        self.reference = torch.ones_like(self.total)
        self.scale = torch.ones_like(self.total)  # the loss scale at the first micro-batch; another step may move it
        self._has_reference = False
        if scaler is not None:
            _compat.scaler_tensors(scaler, device)

    def _shares_weights_with(self, other: Engine) -> bool:
        return not set(other.parameters).isdisjoint(p for engine in self.engines for p in engine.parameters)

    def open(self, accumulation: int, all_engines: Iterable[Engine]) -> None:
        """Before each micro-batch."""
        for engine in all_engines:
            if engine.window_owner not in (None, self) and self._shares_weights_with(engine):
                raise RuntimeError(
                    "Another step is in the middle of an accumulation window on the same weights, so gradients "
                    "would mix. Finish its window first, or use one step whose loss function tells the batches apart."
                )
        if self.calls == 0:
            self.size = accumulation * self.processes
            for engine in self.engines:
                if engine.holds_old_gradients:
                    engine.gradients.zero()
                    engine.holds_old_gradients = False
        else:
            self.touched = [engine.gradients.adopt() for engine in self.engines]

    @property
    def accumulates(self) -> bool:
        return self.size > self.processes

    def buffer_of(self, parameter: Tensor) -> Tensor | None:
        """Where this parameter's gradient accumulates, if that is a fixed place."""
        buffers = (engine.gradients.buffer_of(parameter) for engine in self.engines)
        return next((buffer for buffer in buffers if buffer is not None), None)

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
        return share * self.scale if self.scaler is not None else share

    def latch_scale(self) -> None:
        if self.scaler is not None:
            scale, _ = _compat.scaler_tensors(self.scaler, self.total.device)
            self.scale.copy_(torch.where(self.total == 0, scale, self.scale))

    def _agree_on_reference(self, weight: Tensor) -> None:
        with _compat.unobserved():
            first = weight.clone()
            if self.processes > 1:
                dist.all_reduce(first, dist.ReduceOp.MAX)
            if not self.total:  # unweighted micro-batches may already have been counted against 1
                self.reference.copy_(torch.where((first > 0) & first.isfinite(), first, 1.0))
        self._has_reference = True

    def recalibrate(self, total: Tensor) -> Tensor:
        """Raise a reference that an unusually light first batch set too low. Returns whether it was."""
        too_low = (total > _REFERENCE_SLACK) & total.isfinite()
        self.reference.mul_(torch.where(too_low, total, 1.0))
        return too_low

    def add(self, touched: Sequence[int]) -> None:
        """After each micro-batch."""
        self.calls += 1
        self.touched = [old | new for old, new in zip(self.touched, touched, strict=True)]

    def keep_open(self) -> None:
        for engine, touched in zip(self.engines, self.touched, strict=True):
            engine.window_owner = self if self.calls else None
            if engine.gradients.shown != touched:
                engine.gradients.show(touched)

    def close(self) -> None:
        self.calls = 0
        self.touched = [0] * len(self.engines)
        self.keep_open()

    def discard(self) -> None:
        self.total.zero_()
        for engine in self.engines:
            engine.gradients.zero()
        self.close()

    def state_dict(self) -> dict[str, Any]:
        numbers = {name: getattr(self, name).item() for name in ("total", "reference", "scale")}
        return {**numbers, "calls": self.calls, "size": self.size, "has_reference": self._has_reference}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The gradients of an open window come back through `p.grad`."""
        for name in ("total", "reference", "scale"):
            getattr(self, name).fill_(state[name])
        self.calls, self.size, self._has_reference = state["calls"], state["size"], state["has_reference"]
