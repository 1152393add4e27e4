"""The loss scale. Without fp16 it is an object that does nothing, so no other code has a branch for precision."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel_ext._private import torch_optim
from accel_ext.precision.manager import parameters_of


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [p.grad for p in parameters_of([optimizer]) if p.grad is not None]


class LossScale:
    """A scale that is always 1."""

    is_dynamic = False

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def value(self) -> Tensor:
        return torch.ones((), device=self._device)

    def settings(self) -> Hashable:
        """What a graph that moves the scale bakes in."""
        return None

    def reset(self) -> None:
        pass

    # In a step

    def latch(self, latched: Tensor, window_total: Tensor) -> None:
        """Copy the scale if the window is empty. Another step may move it before the window closes."""

    def scaled(self, seed: Tensor, latched: Tensor) -> Tensor:
        return seed

    def move(self, overflowed: Callable[[], Tensor], report: Tensor) -> None:
        """Grow or shrink the scale, on the device, and write the new one to `report`."""

    # In a stock loop, where each optimizer goes through the stages at its own pace

    def unscale(self, optimizer: Optimizer) -> None:
        """Unscale the optimizer's gradients, at most once in an iteration."""

    def after_unscaling(self, optimizer: Optimizer) -> Tensor:
        """What is left to divide its gradients by: 1, or NaN if they overflowed, which clipping may have hidden."""
        return self.value

    def spread_overflow(self, optimizers: Sequence[Optimizer], norm: Tensor) -> None:
        """One non-finite norm spoils every gradient that was clipped by it, so all their optimizers must skip."""

    def mark_stepped(self, optimizer: Optimizer, overflow: Tensor) -> None:
        pass

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return False

    def finish_iteration(self, optimizers: Sequence[Optimizer]) -> Tensor | None:
        """Move the scale once for all optimizers. If any of them has stepped, returns whether one overflowed."""
        return None


class FixedScale(LossScale):
    """Whatever scale the window holds."""

    def scaled(self, seed: Tensor, latched: Tensor) -> Tensor:
        return seed * latched


class DynamicScale(LossScale):
    """The scale of a `GradScaler`, which keeps its state and is saved as usual."""

    is_dynamic = True

    def __init__(self, device: torch.device, scaler: torch.amp.GradScaler) -> None:
        super().__init__(device)
        self._scaler = scaler
        torch_optim.scaler_tensors(scaler, device)

    @property
    def value(self) -> Tensor:
        return torch_optim.scaler_tensors(self._scaler, self._device)[0]

    def settings(self) -> Hashable:
        return torch_optim.scaler_rule(self._scaler)

    def reset(self) -> None:
        self._scaler.update(new_scale=1.0)

    def latch(self, latched: Tensor, window_total: Tensor) -> None:
        latched.copy_(torch.where(window_total == 0, self.value, latched))

    def scaled(self, seed: Tensor, latched: Tensor) -> Tensor:
        return seed * latched

    def move(self, overflowed: Callable[[], Tensor], report: Tensor) -> None:
        torch_optim.update_scale(self._scaler, overflowed())
        report.copy_(self.value)

    def unscale(self, optimizer: Optimizer) -> None:
        if torch_optim.scaler_stage(self._scaler, optimizer) == "READY":
            self._scaler.unscale_(optimizer)

    def _flags(self, optimizers: Sequence[Optimizer]) -> list[Tensor]:
        return [flag for optimizer in optimizers for flag in torch_optim.scaler_found_inf(self._scaler, optimizer)]

    def _overflow(self, optimizers: Sequence[Optimizer]) -> Tensor:
        return sum((flag.to(self._device) for flag in self._flags(optimizers)), torch.zeros_like(self.value))

    def after_unscaling(self, optimizer: Optimizer) -> Tensor:
        self.unscale(optimizer)
        return torch.ones_like(self.value).masked_fill_(self._overflow([optimizer]) != 0, torch.nan)

    def spread_overflow(self, optimizers: Sequence[Optimizer], norm: Tensor) -> None:
        for flag in self._flags(optimizers):
            flag.masked_fill_(~norm.isfinite().to(flag.device), 1.0)

    def step(self, optimizer: Optimizer, closure: Callable[[], float] | None) -> Tensor:
        """Run the optimizer's own `step` unless a gradient has overflowed, and return whether one has."""
        if gradients_of(optimizer):  # with none it does nothing, as in fp32, where the scaler would raise
            self._scaler.step(optimizer, *([] if closure is None else [closure]))
            return self._overflow([optimizer])
        return torch.zeros_like(self.value)

    def mark_stepped(self, optimizer: Optimizer, overflow: Tensor) -> None:
        torch_optim.scaler_record(self._scaler, optimizer, "STEPPED", overflow)

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return torch_optim.scaler_stage(self._scaler, optimizer) == "STEPPED"

    @torch.no_grad()
    def finish_iteration(self, optimizers: Sequence[Optimizer]) -> Tensor | None:
        stages = {optimizer: torch_optim.scaler_stage(self._scaler, optimizer) for optimizer in optimizers}
        if all(stage == "READY" for stage in stages.values()):
            return None
        old_scale, overflow = self.value.clone(), None
        if "STEPPED" in stages.values():
            overflow = self._overflow(optimizers)
            self._scaler.update(None if self._flags(optimizers) else old_scale)
        # Gradients that no step has used yet will have more added to them, at the new scale.
        for optimizer, stage in stages.items():
            if stage != "STEPPED":
                factor = self.value / old_scale if stage == "READY" else self.value
                for gradient in gradients_of(optimizer):
                    gradient.mul_(factor)
                torch_optim.scaler_record(self._scaler, optimizer, "READY")
        return overflow


def loss_scale(scaler: torch.amp.GradScaler | None, device: torch.device) -> LossScale:
    return DynamicScale(device, scaler) if scaler is not None and scaler.is_enabled() else LossScale(device)
