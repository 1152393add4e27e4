"""Safe mixed precision and a compiled, graph-captured training step for Hugging Face Accelerate."""

from . import _moved  # noqa: F401
from .accelerator import Accelerator
from .causal_lm import families as _families  # noqa: F401  (it tells the step about transformers' models)
from .check.result import CheckResult
from .errors import CaptureError, CheckpointError, DivergenceError, PrecisionError
from .precision.policy import PrecisionPolicy
from .step.step import Step
from .step.types import StepOutput, StepStats, WeightedLoss

__version__ = "0.2.0"

__all__ = [
    "Accelerator",
    "CaptureError",
    "CheckResult",
    "CheckpointError",
    "DivergenceError",
    "PrecisionError",
    "PrecisionPolicy",
    "Step",
    "StepOutput",
    "StepStats",
    "WeightedLoss",
]
