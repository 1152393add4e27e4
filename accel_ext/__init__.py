"""Safe mixed precision and a compiled, graph-captured training step for Hugging Face Accelerate."""

from .accelerator import Accelerator
from .errors import CaptureError, CheckpointError, DivergenceError, PrecisionError
from .precision.policy import PrecisionPolicy
from .step.types import StepOutput, WeightedLoss

__all__ = [
    "Accelerator",
    "CaptureError",
    "CheckpointError",
    "DivergenceError",
    "PrecisionError",
    "PrecisionPolicy",
    "StepOutput",
    "WeightedLoss",
]
