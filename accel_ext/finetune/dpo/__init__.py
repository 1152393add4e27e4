"""What the recipe for direct preference optimisation (DPO) adds to the parts of `accel_ext.finetune`."""

from .job import DPOJob
from .loss import dpo_loss
from .options import DPOOptions
from .training import DPOTraining

__all__ = ["DPOJob", "DPOOptions", "DPOTraining", "dpo_loss"]
