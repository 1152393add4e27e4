"""transformers' `Trainer` and TRL's trainers, on accel_ext's precision policy and step."""

import importlib
from typing import TYPE_CHECKING

import transformers

from .mixin import StepMixin

if TYPE_CHECKING:
    from .dpo import DPOTrainer
    from .grpo import GRPOTrainer
    from .sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer", "StepMixin", "Trainer"]
_OF_TRL = {"DPOTrainer": ".dpo", "GRPOTrainer": ".grpo", "SFTTrainer": ".sft"}


class Trainer(StepMixin, transformers.Trainer):
    """`transformers.Trainer`, with fp32 master weights and a step that can be compiled and captured.

    ```python
    from accel_ext.trainers import Trainer

    Trainer(model, args, train_dataset=data).train()
    ```

    It takes every stock argument, and the keywords of `StepMixin`.
    """


def __getattr__(name: str) -> object:
    """Import TRL's trainers on first use. TRL is optional, and takes seconds to import."""
    if name not in _OF_TRL:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        import trl  # noqa: F401
    except ModuleNotFoundError as error:
        raise ImportError(f"accel_ext.trainers.{name} needs TRL: pip install trl") from error
    return getattr(importlib.import_module(_OF_TRL[name], __name__), name)
