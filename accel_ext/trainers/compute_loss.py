"""A trainer's own `compute_loss` as the loss of a step. It serves any model and any subclass."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from accel_ext._private import hf_trl
from accel_ext._swap import swapped
from accel_ext.compile.regions import has_repeated_blocks
from accel_ext.step.context import Promises, promising
from accel_ext.types import StepOutput

from . import overrides

Count = Tensor | int | None  # the trainer's `num_items_in_batch`


class _InPlaceOfDDP(DistributedDataParallel):
    """On several processes a `compute_loss` expects `model.module`. This has it, and leaves reducing to the step."""

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        yield


def _run(compute_loss: Any, context: Any, wrapper: nn.Module | None, model: nn.Module, batch: dict[str, Any]) -> Tensor:
    # A trainer has only the model's forward pass under autocast, and not the rest of the loss.
    with torch.autocast(batch["device"], enabled=False), context():
        return compute_loss(wrapper or model, batch["inputs"], num_items_in_batch=batch["count"])


def _silenced(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    return swapped([(trainer, "log", lambda *_, **__: None), *hf_trl.trl_metrics_set_aside(trainer)])


def accumulation_factor(trainer: Trainer, count: Count) -> float:
    """What `Trainer.training_step` multiplies a loss by: a mean over one micro-batch is shared out over the window."""
    is_share = getattr(trainer, "loss_is_scaled_for_ga", None)
    if is_share is None:
        is_share = (trainer.model_accepts_loss_kwargs and count is not None) or trainer.compute_loss_func is not None
    return 1.0 if is_share else 1 / trainer.current_gradient_accumulation_steps


class ComputeLoss:
    """Runs `trainer.compute_loss` as it is written, on the batch as it comes."""

    moves_batches = False

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._parts = self._current_parts()
        has_ddp = any(isinstance(module, DistributedDataParallel) for module in trainer.model_wrapped.modules())
        self.is_the_librarys = (
            not overrides.first_overridden(trainer, ("compute_loss", "compute_loss_context_manager"))
            and trainer.compute_loss_func is None
        )
        wrapper = _InPlaceOfDDP(trainer.model) if has_ddp and not self.is_the_librarys else None
        promises = Promises(
            reads_no_python_state=self.is_the_librarys and overrides.has_the_librarys_forward(trainer.model),
            compiles_itself=has_repeated_blocks(trainer.model),  # its blocks are compiled, and `compute_loss` is not
            while_checked=functools.partial(_silenced, trainer),
        )
        # A partial, so that the step can find and watch what `compute_loss` reads.
        function = functools.partial(_run, trainer.compute_loss, trainer.compute_loss_context_manager, wrapper)
        self.function = promising(promises)(function)

    def _current_parts(self) -> tuple[object, ...]:
        return self._trainer.compute_loss, self._trainer.compute_loss_context_manager, self._trainer.compute_loss_func

    def why_not_for(self, inputs: Any, count: Count) -> str | None:
        return None if self._current_parts() == self._parts else "the loss was replaced"

    def batch(self, inputs: Any, count: Count) -> dict[str, Any]:
        return {"inputs": inputs, "count": count, "device": self._trainer.args.device.type}

    def factor(self, count: Count) -> float:
        return accumulation_factor(self._trainer, count)

    def note(self, inputs: Any, output: StepOutput) -> Tensor:
        """Take note of a micro-batch, and return the loss that `compute_loss` gave."""
        return output.loss

    def report(self) -> None:
        """Log an update's metrics."""
