"""Safe mixed precision and a compiled, graph-captured training step for Hugging Face Accelerate."""

from .accelerator import Accelerator
from .check.result import CheckResult
from .errors import CaptureError, CheckpointError, DivergenceError, PrecisionError
from .precision.policy import PrecisionPolicy
from .step.context import Promises, promising
from .step.step import Step
from .types import StepOutput, StepStats, WeightedLoss

__version__ = "0.2.0"

__all__ = [
    "Accelerator",
    "CaptureError",
    "CheckResult",
    "CheckpointError",
    "DivergenceError",
    "PrecisionError",
    "PrecisionPolicy",
    "Promises",
    "Step",
    "StepOutput",
    "StepStats",
    "WeightedLoss",
    "promising",
]
