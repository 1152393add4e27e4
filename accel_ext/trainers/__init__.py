"""transformers' `Trainer` and TRL's `SFTTrainer`, on accel_ext's precision policy and step."""

from typing import TYPE_CHECKING

import transformers

from .mixin import StepMixin

if TYPE_CHECKING:
    from .sft import SFTTrainer

__all__ = ["SFTTrainer", "StepMixin", "Trainer"]


class Trainer(StepMixin, transformers.Trainer):
    """`transformers.Trainer`, with fp32 master weights and a step that can be compiled and captured.

    ```python
    from accel_ext.trainers import Trainer

    Trainer(model, args, train_dataset=data).train()
    ```

    It takes every stock argument, and the keywords of `StepMixin`.
    """


def __getattr__(name: str) -> object:
    """Import `SFTTrainer` on first use. TRL is optional, and takes seconds to import."""
    if name != "SFTTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .sft import SFTTrainer

    return SFTTrainer
