"""Choosing how a trainer's run goes through a step, and taking each window through it."""

import warnings
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from accel_ext.errors import CaptureError
from accel_ext.optim.store import why_not_fused
from accel_ext.step.summed import SummedStep

from . import dtypes, fallback_reasons, overrides
from .as_loaded import AsLoaded
from .compute_loss import ComputeLoss, Count
from .next_token import NextTokenLoss, is_causal_lm, why_not_next_token

_requires_grad = attrgetter("requires_grad")


class Driver:
    """It takes the first of three ways that gives the trainer's own run: a step with `NextTokenLoss`, a step with
    `ComputeLoss`, or no step. What it meets later can move it down that list."""

    def __init__(
        self, trainer: Trainer, compile: bool | None, capture: bool | None, check: bool, loaded: AsLoaded
    ) -> None:
        for name, value in (("compile", compile), ("capture", capture)):
            if value is not None and not isinstance(value, bool):
                raise TypeError(f"{name} must be True, False or None, not {value!r}.")
        self._trainer, self._compile, self.capture = trainer, compile, capture
        self._check, self._loaded = check, loaded
        self._weights: list[Tensor] = []
        self._trainable: list[bool] = []
        self.step: SummedStep | None = None

    def start(self) -> None:
        """Make the step, once the trainer has prepared its model and optimizer."""
        trainer, self.step = self._trainer, None
        self._optimizer, self._weights = trainer.optimizer, list(trainer.model.parameters())
        self._trainable = list(map(_requires_grad, self._weights))
        own = getattr(trainer, "_accel_ext_loss", None)  # The class of a loss that is written for this trainer.
        if reason := fallback_reasons.why_no_step(trainer) or (own and own.obstacle(trainer)):
            return self.fall_back(reason)
        if own:
            self._use(own(trainer))
        elif reason := why_not_next_token(trainer):
            self._use_compute_loss(reason)
        else:
            self._use(NextTokenLoss(trainer))
        if reason := why_not_fused(trainer.optimizer.optimizer):
            self.tell(f"The optimizer runs its own update, which is not compiled or captured, because {reason}.")

    def finish(self) -> None:
        """Let go of the step, however the run ended. Another run may follow, even if this one stopped in mid-window."""
        if self.step is not None:
            self.step.let_go()
            self._optimizer.instead_of_next_step = None

    def tell(self, line: str) -> None:
        """Warn once, and not on every process."""
        if self._trainer.accelerator.is_main_process:
            warnings.warn(f"accel_ext: {line}", stacklevel=2)

    def fall_back(self, reason: str) -> None:
        """Leave the rest of the run to the trainer's own loop."""
        if asked := "compile" if self._compile else "capture" if self.capture else None:
            raise CaptureError(f"{asked}=True needs a step, and there can be none, because {reason}. Leave it out.")
        if self.step is not None:
            self.step.let_go()
        self.step = None
        self.tell(f"Training runs in transformers' own loop, with no step, because {reason}.")

    def _use_compute_loss(self, reason: str) -> None:
        self._use(ComputeLoss(self._trainer))
        unpads = getattr(self._trainer, "_accel_ext_unpads", False)
        if is_causal_lm(self._trainer.model) and not unpads:  # any other model loses nothing by it
            self.tell(f"The step runs compute_loss as it is, and does not unpad the batches, because {reason}.")

    def _use(self, loss: NextTokenLoss | ComputeLoss) -> None:
        trainer, capture = self._trainer, self.capture
        if capture is None and (overrides.wraps_training_step(trainer) or not loss.is_the_librarys):
            capture = False  # whatever the profile says: a replay would skip what that code logs and counts
        state = None if self.step is None else self.step.let_go()
        self._loss, self._max_grad_norm, optimizer = loss, self._wanted_norm(), trainer.optimizer
        self.step = SummedStep(
            trainer.accelerator,
            optimizer.loop,
            loss.function,
            trainer.model_wrapped,
            optimizer,
            None,  # the trainer steps its scheduler itself
            self._max_grad_norm,
            self._compile,
            capture,
            check=self._check,
        )
        if state is not None:
            self.step.load_state_dict(state)

    def _wanted_norm(self) -> float | None:
        return limit if (limit := self._trainer.args.max_grad_norm or 0) > 0 else None

    @property
    def moves_batches(self) -> bool:
        """Whether a batch is best left on the host."""
        return self.step is not None and self._loss.moves_batches

    def follow_the_weights(self) -> None:
        """Follow a callback that has unfrozen weights or replaced the optimizer. This comes before each micro-batch."""
        trainer = self._trainer
        if self.step is not None and trainer.optimizer is not self._optimizer:
            self.fall_back("the optimizer was replaced during the run")
        if (trainable := list(map(_requires_grad, self._weights))) == self._trainable:
            return
        self._trainable = trainable
        dtypes.give_masters(trainer, self._loaded)
        if self.step is not None and (reason := fallback_reasons.in_the_optimizer(trainer)):
            self.fall_back(reason)

    def follow_the_loss(self, inputs: Any, count: Count) -> None:
        """Before each micro-batch: take another way if this batch, or something that a callback did, calls for it."""
        if reason := self._loss.why_not_for(inputs, count):
            self._loss.report()
            if isinstance(self._loss, NextTokenLoss):
                self._use_compute_loss(reason)
            else:
                self._use(type(self._loss)(self._trainer))

    def accumulate(self, inputs: Any, count: Count) -> Tensor:
        """Add a micro-batch's gradients, and return the loss as `Trainer.training_step` does."""
        assert self.step is not None
        trainer, factor = self._trainer, self._loss.factor(count)
        self.step.set_weighting(factor, trainer.args.gradient_accumulation_steps)
        output = self.step.accumulate(self._loss.batch(inputs, count), last=trainer.accelerator.sync_gradients)
        return self._loss.note(inputs, output) * factor

    def owns_the_gradients(self) -> bool:
        """Whether the step holds the gradients of the window that is closing."""
        if self.step is None or self.step.in_window:
            return self.step is not None
        if any(p.grad is not None for p in self._weights):  # or it has only passed over this window's batches
            self.fall_back("training_step is overridden, and does not call the one that it overrides")
        return False

    def clip(self) -> Tensor:
        """Return the gradients' norm, and have the trainer's next `optimizer.step()` make the update.

        The update clips as it goes, so the norm has its value only after that, unless a callback needs it sooner.
        """
        assert self.step is not None
        step, limit = self.step, self._wanted_norm()
        settles = limit != self._max_grad_norm or overrides.may_read_gradients(self._trainer)
        norm = step.settle(limit) if settles else torch.empty((), device=self._trainer.args.device)

        def update() -> None:
            found, _ = step.update()
            if not settles:
                norm.copy_(found)
            self._loss.report()

        self._trainer.optimizer.instead_of_next_step = update
        return norm
