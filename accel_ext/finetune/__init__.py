"""What a recipe is made of: `Options`, a `Job` and its `Training`."""

from .config.launch import make_accelerator
from .config.options import Options
from .config.parsing import parse_as, parse_options
from .errors import RecipeError
from .failures import exit_status
from .job import Job
from .merge_only import export_adapter
from .training import Training

__all__ = [
    "Job",
    "Options",
    "RecipeError",
    "Training",
    "exit_status",
    "export_adapter",
    "make_accelerator",
    "parse_as",
    "parse_options",
]
