"""The hooks through which a `transformers.Trainer` uses accel_ext. The loop itself stays the trainer's."""

import functools
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate.data_loader import DataLoaderShard
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Trainer

from accel_ext._swap import swapped
from accel_ext.accelerator import Accelerator
from accel_ext.distributed import allow_fsdp_on_cpu
from accel_ext.precision.policy import AUTOCAST_DTYPES, PrecisionPolicy
from accel_ext.step.arguments import foreign_engine
from accel_ext.step.step import Step

from . import dtypes, overrides, saving
from .as_loaded import AsLoaded
from .compute_loss import Count
from .driver import Driver

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_SEE_THE_BATCHES = ("_prepare_inputs", "_prepare_input", "get_batch_samples", "_get_num_items_in_batch")


class _CurrentStep:
    """Unlike a property, this gives way to a subclass that keeps a `self.step` of its own."""

    def __get__(self, trainer: Trainer, owner: type) -> Step | None:
        return None if trainer is None else trainer._accel_ext_driver.step


class StepMixin(_Base):
    """Gives any subclass of `transformers.Trainer` fp32 master weights, and a step that can be compiled and captured.

    ```python
    class FastDPOTrainer(StepMixin, trl.DPOTrainer):  # the mixin comes first
        pass
    ```

    Once training has begun, `trainer.step` is the `Step`. It is `None` if the run needs the trainer's own loop, and a
    warning then says why.

    Args:
        compile: `True` compiles or raises, `False` does not, and `None` is as for `Accelerator.make_step`.
        capture: The same, for replaying the step as a graph. Code of your own is captured only with `True`.
        precision_policy: As for `Accelerator`.
        check: As for `Accelerator.make_step`.
    """

    step = _CurrentStep()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(StepMixin)]:
            raise TypeError(f"StepMixin would do nothing in {cls.__name__}. Put it before the trainer in the bases.")

    def __init__(
        self,
        *args: Any,
        compile: bool | None = None,
        capture: bool | None = None,
        precision_policy: PrecisionPolicy | None = None,
        check: bool = True,
        **kwargs: Any,
    ) -> None:
        self._accel_ext_policy = precision_policy
        self._accel_ext_loaded = AsLoaded(restores_frozen=getattr(precision_policy, "frozen_dtype", "auto") == "auto")
        self._accel_ext_driver = Driver(self, compile, capture, check, self._accel_ext_loaded)
        self._accel_ext_filters_losses = False
        super().__init__(*args, **kwargs)

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        """As stock, and the accelerator is then accel_ext's."""
        allow_fsdp_on_cpu(bool(self.args.fsdp))
        super().create_accelerator_and_postprocess()
        Accelerator.adopt(self.accelerator, self._accel_ext_policy)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """As stock. `resume_from_checkpoint=True` passes over a checkpoint that was never finished."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = saving.newest_complete_checkpoint(self.args.output_dir)
        loaded, on_train_end = self._accel_ext_loaded, self.callback_handler.on_train_end

        def restore_first(*args: Any, **kwargs: Any) -> Any:
            self._accel_ext_driver.finish()
            loaded.restore()
            return on_train_end(*args, **kwargs)

        self._note_dtypes(self.model)
        try:
            with swapped([(self.callback_handler, "on_train_end", restore_first)]):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            loaded.restore()

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """As stock."""
        model = super().call_model_init(*args, **kwargs)
        if getattr(self, "is_in_train", False):
            self._note_dtypes(model)
        return model

    def _note_dtypes(self, model: nn.Module) -> None:
        if not (foreign_engine(self.accelerator) or self.is_fsdp_enabled):  # they replace the weights
            self._accel_ext_loaded.note(model)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if line := dtypes.caution(self):
            self._accel_ext_driver.tell(line)
        loaded = self._accel_ext_loaded
        loaded.keep_frozen_weights(self.model, AUTOCAST_DTYPES.get(self.accelerator.mixed_precision))
        if self.model_wrapped is not self.model:  # the trainer takes it for prepared
            dtypes.give_masters(self, loaded)
        with swapped(dtypes.without_masters(self)):
            model, loader = super()._prepare_for_training(*args, **kwargs)
        loaded.resume_masters(self.model)
        self._accel_ext_driver.start()
        if self._leaves_batches_on_the_host() and isinstance(loader, DataLoaderShard):
            loader.device = None
        return model, loader

    def _leaves_batches_on_the_host(self) -> bool:
        return (
            self._accel_ext_driver.moves_batches
            and not overrides.first_overridden(self, _SEE_THE_BATCHES)
            and not overrides.wraps_training_step(self)
        )

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        driver = self._accel_ext_driver
        driver.step = None  # an earlier run's, whose buffers would take room
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            driver.finish()

    # Training

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        """The trainer's filter of non-finite losses waits for the device twice in each micro-batch. Ours does not."""
        ours = self._accel_ext_driver.step is not None and not overrides.wraps_training_step(self)
        swaps = [(self.args, "logging_nan_inf_filter", False), (self, "_accel_ext_filters_losses", True)]
        with swapped(swaps if ours and self.args.logging_nan_inf_filter else []):
            return super()._run_epoch(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Count = None) -> Tensor:
        """Add one micro-batch's gradients to the window, and return its share of the loss."""
        loss = self._accumulate(model, inputs, num_items_in_batch)
        if not self._accel_ext_filters_losses:
            return loss
        so_far = self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
        return torch.where(loss.isfinite(), loss, so_far)

    def _accumulate(self, model: nn.Module, inputs: Any, count: Count) -> Tensor:
        driver = self._accel_ext_driver
        driver.follow_the_weights()
        if driver.step is None:
            return super().training_step(model, inputs, count)
        model.train()
        self.optimizer.train()
        prepared = inputs if self._leaves_batches_on_the_host() else self._prepare_inputs(inputs)
        driver.follow_the_loss(prepared, count)
        if prepared is inputs and not driver.moves_batches:
            prepared = self._prepare_inputs(inputs)
        loss = driver.accumulate(prepared, count)
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()
        return loss

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        driver = self._accel_ext_driver
        return driver.clip() if driver.owns_the_gradients() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        driver = self._accel_ext_driver
        if grad_norm is None and driver.owns_the_gradients():
            return driver.clip()
        return super()._get_grad_norm(model, grad_norm=grad_norm)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """As stock. On a GPU it runs in the memory that the step's graphs keep."""
        evaluate, step = functools.partial(super().evaluation_loop, *args, **kwargs), self._accel_ext_driver.step
        if self.is_in_train:
            return evaluate() if step is None else step.run_aside(evaluate, may_repeat=False)
        with swapped(dtypes.for_evaluation(self.accelerator) if self._accel_ext_policy is None else []):
            return evaluate()

    # Files

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        is_ours = self.args.should_save and not (foreign_engine(self.accelerator) or self.is_fsdp_enabled)
        if is_ours and state_dict is None:  # safetensors refuses weights that are slices of one buffer
            state_dict = self.accelerator.get_state_dict(self.model)
        with swapped([(self.args, "logging_nan_inf_filter", True)] if self._accel_ext_filters_losses else []):
            super()._save(output_dir, state_dict=state_dict)

    def _save_checkpoint(self, model: nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save:  # an earlier run's folder of this name is about to be half overwritten
            saving.mark_incomplete(self._get_output_dir(trial=trial), self.state.global_step)
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        with saving.without_remainders(self.optimizer):
            super()._save_optimizer_and_scheduler(*args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        saving.widen_adapters(self.model)
        self._accel_ext_loaded.forget_masters()
        super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        saving.widen_adapters(self.model)
        super()._load_best_model()
