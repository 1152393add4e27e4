"""What the GRPO recipe is made of, beside the parts of `accel_ext.finetune`."""

from accel_ext.causal_lm.rewards.loss import grpo_loss

from .job import GRPOJob
from .options import GRPOOptions
from .training import GRPOTraining

__all__ = ["GRPOJob", "GRPOOptions", "GRPOTraining", "grpo_loss"]
