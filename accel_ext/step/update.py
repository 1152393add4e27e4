"""Closing a window: reduce, unscale, check, clip, update, and move the loss scale."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat
from ..optim.gradients import Compile, flags_of, mask_of
from .window import Window


class Outcome(NamedTuple):
    grad_norm: Tensor
    skipped: Tensor
    applied: bool
    overflowed: bool
    scale: float
    alarmed: bool


def _judge(
    squares: Tensor, total: Tensor, scale: Tensor, has_gradient: Tensor, summands: int, max_norm: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The status (norm, skipped, overflowed, scale), the factor that unscales and clips, and whom to update."""
    has_weight = total != 0
    unscale = summands / (torch.where(has_weight, total, 1.0) * scale)
    norm = squares.sum().sqrt() * unscale
    overflowed = ~norm.isfinite()
    applies = has_weight & ~overflowed
    if max_norm is not None:
        unscale = unscale * (max_norm / (norm + 1e-6)).clamp(max=1.0)
    return torch.stack([norm, (~applies).float(), overflowed.float(), scale]), unscale, (has_gradient > 0) & applies


class Update:
    def __init__(self, window: Window, max_grad_norm: float | None, sharded: bool) -> None:
        self._window = window
        self._max_grad_norm = max_grad_norm
        self._sharded = sharded
        self._builds: list[int] = []
        self._uploaded: list[int] | None = None

    def _refresh(self) -> None:
        window = self._window
        for engine in window.engines:
            if engine.fused is not None and not engine.fused.refresh():
                window.keep_open()  # through `p.grad`, the gradients outlive their buffers
                engine.rebuild()
                engine.gradients.adopt()
                assert engine.fused is None or engine.fused.refresh()
        builds = [engine.builds for engine in window.engines]
        if builds != self._builds:
            self._builds, self._uploaded = builds, None
            self._counts = [len(engine.parameters) for engine in window.engines]
            # The window's weight, then whether each parameter has a gradient. One all-reduce serves both.
            self._tally = torch.zeros(1 + sum(self._counts), dtype=torch.float32, device=window.total.device)
        if window.touched != self._uploaded or window.processes > 1:
            flags = [flag for mask, n in zip(window.touched, self._counts, strict=True) for flag in flags_of(mask, n)]
            self._tally[1:].copy_(torch.tensor(flags, dtype=torch.float32, device="cpu"), non_blocking=True)
            self._uploaded = window.touched

    def __call__(
        self, compile: Compile, run: Callable[[Callable[[], Any], Hashable], Any], alarm: Tensor | None
    ) -> Outcome:
        """`run` executes the part that stays on the device, replaying it if it can. `alarm` is a flag to read too."""
        window = self._window
        self._refresh()
        if window.processes > 1:
            self._tally[0] = window.total
            dist.all_reduce(self._tally)
            for engine in window.engines:
                engine.gradients.all_reduce()
        settings = tuple(self._builds), window.scaler and _compat.scaler_rule(window.scaler)
        status = run(lambda: self._on_device(compile), settings)
        status = status.clone() if alarm is None else torch.cat([status, alarm.to(status).reshape(1)])
        _, skipped, overflowed, scale, *flags = status.tolist()  # the step's one read from the device
        alarmed = alarm is not None and bool(flags.pop())

        touched = window.touched
        if window.processes > 1:
            starts = [sum(self._counts[:i]) for i in range(len(self._counts))]
            touched = [mask_of(flags[start : start + n]) for start, n in zip(starts, self._counts, strict=True)]
        for engine, mask in zip(window.engines, touched, strict=True):
            if engine.fused is None:
                if not skipped:
                    engine.step_unfused(mask)
                engine.gradients.zero()
            elif not skipped:
                engine.fused.publish(mask)
        return Outcome(status[0], status[1].bool(), not skipped, bool(overflowed), scale, alarmed)

    @torch.no_grad()
    def _on_device(self, compile: Compile) -> Tensor:
        window = self._window
        total = self._tally[0] if window.processes > 1 else window.total
        terms = [term.to(total.device) for engine in window.engines for term in engine.gradients.squares(compile)]
        squares = torch.stack(terms or [torch.zeros_like(total)])
        # FSDP2 averages gradients over the processes, where we would sum them.
        summands = window.processes if self._sharded else 1
        judge: Any = _judge if compile is None else compile(_judge)
        status, unscale, live = judge(squares, total, window.scale, self._tally[1:], summands, self._max_grad_norm)
        for engine, engine_live in zip(window.engines, live.split(self._counts), strict=True):
            if engine.fused is not None:
                engine.fused.apply(engine_live, unscale, compile, clear=True)
            else:
                engine.gradients.multiply(unscale)

        if window.scaler is not None:
            # An overflow that the reference caused is no reason to lower the scale.
            _compat.update_scale(window.scaler, status[2] * ~window.recalibrate(total))
            status[3] = _compat.scaler_tensors(window.scaler, total.device)[0]
        window.total.zero_()
        return torch.cat([status, self._tally[1:]]) if window.processes > 1 else status
