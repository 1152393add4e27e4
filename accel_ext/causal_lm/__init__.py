"""Losses for causal language models, and all that accel_ext knows of transformers' model families."""

import importlib
from typing import TYPE_CHECKING

from accel_ext.memory.savers import save_memory

if TYPE_CHECKING:
    from .logprobs import sequence_logprobs, token_logprobs
    from .loss import causal_lm_loss, supports_packing
    from .plan.memory import MemoryPlan, enable_activation_checkpointing, plan_memory
    from .unpadding.batches import unpad

__all__ = [
    "MemoryPlan",
    "causal_lm_loss",
    "enable_activation_checkpointing",
    "plan_memory",
    "save_memory",
    "sequence_logprobs",
    "supports_packing",
    "token_logprobs",
    "unpad",
]


def __getattr__(name: str) -> object:
    """These import transformers, which takes seconds. A script that trains another kind of model does not wait."""
    for module in ("loss", "logprobs", "unpadding.batches", "plan.memory") if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return globals().setdefault(name, found)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
