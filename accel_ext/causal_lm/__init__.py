"""Causal language models. The only part of accel_ext that imports transformers, datasets or peft."""

from .loss import causal_lm_loss, supports_packing
from .memory import MemoryPlan, enable_activation_checkpointing, plan_memory

__all__ = ["MemoryPlan", "causal_lm_loss", "enable_activation_checkpointing", "plan_memory", "supports_packing"]
