"""The parts that `recipes/clm.py` is made of."""

from .adapting import adapt
from .cautions import cautions
from .defaults import step_modes
from .errors import RecipeError
from .evaluation import Evaluator
from .export import export
from .failures import exit_status, memory_advice
from .hardware import flops_per_token
from .inputs import count_updates, keep_examples_apart, load_data, make_loaders, open_sources
from .launch import SWITCH, make_accelerator, tracking
from .models import build_model, choose_block_size, load_config, load_model, load_tokenizer
from .optimizing import make_optimizer, make_scheduler, refresh_rates
from .options import Options
from .output import choose_output
from .parsing import parse_options
from .progress import Progress
from .results import check_converged, write_results
from .signals import StopRequest
from .state import RunState, settings_of
from .stopping import trained_stops
from .summary import (
    describe_data,
    describe_end,
    describe_evaluation,
    describe_example,
    describe_model,
    describe_start,
    labelled,
    memory_plan,
)

__all__ = [
    "SWITCH",
    "Evaluator",
    "Options",
    "Progress",
    "RecipeError",
    "RunState",
    "StopRequest",
    "adapt",
    "build_model",
    "cautions",
    "check_converged",
    "choose_block_size",
    "choose_output",
    "count_updates",
    "describe_data",
    "describe_end",
    "describe_evaluation",
    "describe_example",
    "describe_model",
    "describe_start",
    "exit_status",
    "export",
    "flops_per_token",
    "keep_examples_apart",
    "labelled",
    "load_config",
    "load_data",
    "load_model",
    "load_tokenizer",
    "make_accelerator",
    "make_loaders",
    "make_optimizer",
    "make_scheduler",
    "memory_advice",
    "memory_plan",
    "open_sources",
    "parse_options",
    "refresh_rates",
    "settings_of",
    "step_modes",
    "tracking",
    "trained_stops",
    "write_results",
]
