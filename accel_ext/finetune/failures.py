"""Expected errors end the recipe with one line, not a traceback."""

import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from safetensors import SafetensorError
from transformers import PreTrainedConfig

from accel_ext import Accelerator, CaptureError, CheckpointError, DivergenceError, PrecisionError
from accel_ext.data import DataError
from accel_ext.errors import brief
from accel_ext.precision.layout import is_out_of_memory

from .config.options import Options
from .errors import RecipeError
from .report.memory_advice import Fitting
from .run.output import held_folders

# The last two are a full disk, or a folder that cannot be written to.
_EXPECTED = (
    *(RecipeError, DataError, PrecisionError, CaptureError, DivergenceError, CheckpointError),
    *(OSError, SafetensorError),
)
# Libraries that are written in Rust or C++ report this in an error of any class.
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large")


def exit_status(run: Callable[[], int]) -> int:
    """Call `run` and return its exit status. An expected error prints one line and gives 1, and Ctrl-C gives 130."""
    try:
        with held_folders:
            return run()
    except _EXPECTED as error:
        print(f"error: {brief(error)}", file=sys.stderr, flush=True)
        return 1
    except Exception as error:
        if not _NO_ROOM.search(str(error)):
            raise
        print(f"error: the disk is full ({brief(error):.200})", file=sys.stderr, flush=True)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr, flush=True)
        return 128 + signal.SIGINT


@contextmanager
def memory_advice(accelerator: Accelerator, options: Options, config: PreTrainedConfig) -> Iterator[None]:
    """Follow an out-of-memory error with the options that would fit."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Try --gradient_checkpointing, --lora_rank, or a lower --per_device_train_batch_size."
        with suppress(RecipeError):
            advice = Fitting(options, config, accelerator).verdict(ran_out=True)
        raise RecipeError(f"out of memory on {accelerator.device}. {advice}") from error
