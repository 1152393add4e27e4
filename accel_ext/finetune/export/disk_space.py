"""Find out before training whether the disk has room for the export."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError, on_main
from accel_ext.precision.layout import GIB

from .exporter import Exporter


def _checkpoints_kept(options: Options, updates: int) -> int:
    """How many new ones are on disk when the run ends, at the least."""
    every = options.checkpointing_steps
    if every == "off" or not updates or options.resume_from_checkpoint or options.overwrite_output_dir:
        return 0  # The room that they need may be taken by earlier ones already.
    if every == "auto" or options.early_stopping_patience:
        return 1
    saved = (
        -(-updates // every)
        if isinstance(every, int)
        else 1
        if options.max_train_steps
        else int(options.num_train_epochs)
    )
    return min(saved, options.save_total_limit or saved)


def shortages(options: Options, exporter: Exporter, folder: Path, updates: int) -> Iterator[str]:
    """The disk that the run needs at the least, if this machine has less."""
    weights = list(exporter.model.adapted.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    frozen = 0 if options.uses_lora else sum(weight.numel() for weight in weights) - trained
    # A checkpoint has fp32 masters, two moments, and unless it is an adapter, the frozen weights.
    checkpoints, moments = _checkpoints_kept(options, updates), 2 if options.moments == "int8" else 8
    needed = exporter.size() + checkpoints * ((4 + moments) * trained + 2 * frozen)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    fixes = ["another --output_dir"] + ["a lower --save_total_limit"] * (checkpoints > 1)
    fixes += ["--checkpointing_steps off"] * (checkpoints == 1)
    if needed > (free := shutil.disk_usage(existing).free):
        yield (
            f"the export{f', after {checkpoints} checkpoint(s),' * bool(checkpoints)} needs {needed / GIB:.3g} GiB of "
            f"disk, and {existing} has {free / GIB:.3g} GiB free; make room, or pass {' or '.join(fixes)}"
        )


def refuse(found: Iterator[str]) -> None:
    """Raise the first of `shortages`. Every process calls this, but only the machine of the one that exports counts."""

    def check() -> None:
        if shortage := next(found, None):
            raise RecipeError(shortage)

    on_main(check, (RecipeError,), RecipeError)
