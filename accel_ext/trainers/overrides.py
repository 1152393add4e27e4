"""Finding out which methods of a trainer and its model are still those of the library."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import transformers
from transformers import Trainer

from accel_ext._private import torch_nn
from accel_ext.capture.watch.user_code import home_of as _home

TRANSFORMERS, TRL_SFT, TRL_GRPO = "transformers.trainer", "trl.trainer.sft_trainer", "trl.trainer.grpo_trainer"
_OURS = "accel_ext.trainers.mixin"
# All that the `training_step` of most TRL trainers mentions.
_PASSES_THROUGH = {"maybe_activation_offload_context", "super", "training_step"}


def _versions(trainer: Trainer, name: str) -> list[Callable[..., Any]]:
    """Every definition of a method, from the one that is called first to the library's."""
    return [vars(owner)[name] for owner in (trainer, *type(trainer).__mro__) if name in vars(owner)]


def home_of(trainer: Trainer, name: str) -> str:
    """The module that defines a method, not counting `StepMixin`."""
    return next((home for home in map(_home, _versions(trainer, name)) if home != _OURS), TRANSFORMERS)


def first_overridden(trainer: Trainer, names: Iterable[str]) -> str | None:
    return next((name for name in names if home_of(trainer, name) != TRANSFORMERS), None)


def wraps_training_step(trainer: Trainer) -> bool:
    """Whether something calls `StepMixin.training_step` from its own, or replaces it."""
    return _home(_versions(trainer, "training_step")[0]) != _OURS


def would_lose_training_step(trainer: Trainer) -> bool:
    """Whether a base class has a `training_step` that does more than transformers' own."""
    versions = _versions(trainer, "training_step")
    if hasattr(trainer, "_accel_ext_loss"):  # Our GRPOTrainer does the same as TRL's.
        versions = [version for version in versions if _home(inspect.unwrap(version)) != TRL_GRPO]
    below = versions[list(map(_home, versions)).index(_OURS) + 1 :]
    return not all(
        _home(version) == TRANSFORMERS
        or (_home(version).startswith("trl.") and _PASSES_THROUGH.issuperset(version.__code__.co_names))
        for version in below
    )


def base_model(model: Any) -> Any:
    """The model inside the wrappers of `torch.compile` and peft."""
    model = torch_nn.without_compile_wrapper(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_the_librarys_forward(model: Any) -> bool:
    """Whether the model's `forward` is a library's own.

    Any other `forward` may add terms that a probe would miss, such as ones that apply only in training.
    """
    inner = base_model(model)
    owner = next(owner for owner in type(inner).__mro__ if "forward" in vars(owner))
    # Liger, for one, sets a function of its own on the instance or on the library's class.
    return all(name.startswith("transformers.") for name in (owner.__module__, _home(inspect.unwrap(inner.forward))))


def may_read_gradients(trainer: Trainer) -> bool:
    """Whether code runs just before or after the update that could see the gradients, as Adafactor's schedule does."""
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    return not type(scheduler).__module__.startswith("torch.") or any(
        getattr(getattr(callback, event, None), "__func__", None) is not getattr(transformers.TrainerCallback, event)
        for callback in trainer.callback_handler.callbacks
        for event in ("on_pre_optimizer_step", "on_optimizer_step")
    )
