"""The Accelerator that the options ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from accelerate.tracking import get_available_trackers
from accelerate.utils import DistributedType

from accel_ext import Accelerator, PrecisionPolicy
from accel_ext.finetune.errors import RecipeError

from .defaults import choose_precision
from .options import Options

_NAME_KEYS = {"wandb": "name", "trackio": "name", "mlflow": "run_name", "swanlab": "experiment_name"}


def make_accelerator(options: Options) -> Accelerator:
    """The accelerator for these options, with the best precision for the device if none was chosen."""
    installed = [str(tracker) for tracker in get_available_trackers()]
    for name in options.report_to:
        if name not in (*installed, "all"):  # Accelerate would leave it out without a word.
            raise RecipeError(
                f"--report_to {name}: no such tracker is installed; install it, or choose from {installed}"
            )
    # No bars for loading and writing weights. `disable_progress_bar` would hide those of long downloads too.
    transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    accelerator = Accelerator(
        mixed_precision=choose_precision(options).name,
        gradient_accumulation_steps=options.gradient_accumulation_steps,
        precision_policy=PrecisionPolicy(master_weights=options.master_weights, moments=options.moments),  # type: ignore[arg-type]
        log_with=list(options.report_to) or None,
        project_dir=options.output_dir or ".",
    )
    if accelerator.gradient_accumulation_steps != options.gradient_accumulation_steps:
        raise RecipeError(
            f"the launcher sets gradient_accumulation_steps to {accelerator.gradient_accumulation_steps}; "
            "remove that, and pass --gradient_accumulation_steps after the script's name"
        )
    if accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        raise RecipeError(f"the recipe does not run on {accelerator.distributed_type.value}; use the fsdp2 profile")
    return accelerator


@contextmanager
def tracking(accelerator: Accelerator, options: Options, folder: Path, step: int) -> Iterator[None]:
    """Keep the trackers open. `Accelerator.end_training` would close them, but end the process group too."""
    accelerator.project_configuration.logging_dir = str(folder / "logs")
    plain = (bool, int, float, str)
    settings = {name: value if isinstance(value, plain) else str(value) for name, value in vars(options).items()}
    # TensorBoard then hides what a killed run logged after its last checkpoint.
    own: dict[str, dict[str, object]] = {"tensorboard": {"purge_step": step + 1 if step else 0}}
    own |= {tracker: {key: options.run_name} for tracker, key in _NAME_KEYS.items() if options.run_name}
    accelerator.init_trackers(options.recipe, settings, own)
    try:
        yield
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
