"""What a recipe is made of: `Options`, a `Job` and its `Training`. The smaller parts serve a loop of your own."""

# ruff: noqa: F401  (every name here is exported)

from .adapting import adapt
from .defaults import SWITCH
from .errors import RecipeError
from .evaluation import Evaluator
from .failures import exit_status, memory_advice
from .hardware import flops_per_token
from .inputs import count_updates, keep_examples_apart, load_data, make_loaders, open_sources
from .job import Job
from .launch import make_accelerator, tracking
from .merge_only import export_adapter
from .models import build_model, choose_block_size, load_config, load_model, load_tokenizer
from .optimizing import make_optimizer, make_scheduler, refresh_rates
from .options import Options
from .output import choose_output
from .parsing import parse_as, parse_options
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
from .training import Training
