"""The folder that a run is written to, and its checkpoints."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout

from accel_ext import Accelerator
from accel_ext.checkpoint import latest_checkpoint
from accel_ext.errors import brief
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError, on_main
from accel_ext.finetune.files.file_names import MODEL_FILES, RESULTS

_LOCK = ".run.lock"
held_folders = contextlib.ExitStack()  # The locks of this process's runs. `exit_status` releases them.


@dataclass
class Output:
    """A run's folder, and the checkpoint that the run starts from, if any."""

    accelerator: Accelerator
    options: Options
    folder: Path
    resume_from: Path | None

    def begin(self, step: int = 0) -> None:
        """Make the folder ready for a run that goes on from `step`.

        Call it only when everything has loaded, so that a mistake costs no earlier run.
        """
        on_main(lambda: self._take_folder(step), (RecipeError, OSError), RecipeError)

    def _take_folder(self, step: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        held_folders.enter_context(_locked(self.folder))
        _refuse_earlier_run(self.options, self.folder, self.resume_from)  # one may have ended while this one loaded
        (self.folder / RESULTS).unlink(missing_ok=True)
        if not _is_in(self.resume_from, self.folder):
            for earlier in (*_checkpoints(self.folder), self.folder / "logs" / self.options.recipe):
                shutil.rmtree(earlier, ignore_errors=True)
        elif later := [path for path, number in _checkpoints(self.folder).items() if number > step]:
            # They belong to another future than this run's, and `latest` would return to them.
            aside = Path(tempfile.mkdtemp(prefix=f"abandoned-after-{step}-", dir=self.folder))
            for path in later:
                path.rename(aside / path.name)
            print(f"{'note':<10} {len(later)} later checkpoint(s) were moved to {aside}")


def choose_output(options: Options, accelerator: Accelerator) -> Output:
    """Settle where the run goes and where it starts. This writes nothing."""
    choice: list[tuple[Path, Path | None] | RecipeError | None] = [None]
    if accelerator.is_main_process:
        try:
            choice = [_choose(options)]
        except RecipeError as error:
            choice = [error]
        except (OSError, ValueError) as error:
            choice = [
                RecipeError(f"cannot use the run's folder ({brief(error)}); check --output_dir and its checkpoints")
            ]
    chosen = broadcast_object_list(choice)[0]
    if isinstance(chosen, RecipeError):
        raise chosen
    return Output(accelerator, options, *chosen)


def _choose(options: Options) -> tuple[Path, Path | None]:
    wish = options.resume_from_checkpoint
    folder = Path(options.output_dir).expanduser() if options.output_dir else None
    checkpoint = _find_checkpoint(wish, folder) if wish else None
    dated = Path("runs") / time.strftime(f"{options.recipe}-%Y%m%d-%H%M%S")
    folder = folder or (checkpoint.parent if checkpoint else dated)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise RecipeError(f"{existing}: is not a folder that can be written to; pass another --output_dir")
    if str(folder.resolve()) == options.model_name_or_path:
        raise RecipeError(f"{folder}: holds the model to be trained; pass another --output_dir")
    if options.adapter in [str(path.resolve()) for path in (folder, *_checkpoints(folder))]:  # which may be pruned
        raise RecipeError(f"{folder}: holds the adapter to be trained; pass another --output_dir")
    if (folder / _LOCK).exists() and not options.dry_run:
        with _locked(folder):  # to be refused now, and not only after the model has loaded
            pass
    _refuse_earlier_run(options, folder, checkpoint)
    return folder, checkpoint


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder. The system drops the lock when its process ends, however that happens."""
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise RecipeError(f"{folder}: another run is writing here; wait for it, or pass another --output_dir") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a file that is open
            (folder / _LOCK).unlink()
        lock.release()


def _refuse_earlier_run(options: Options, folder: Path, checkpoint: Path | None) -> None:
    if not (_is_in(checkpoint, folder) or options.overwrite_output_dir or options.dry_run):
        if (folder / RESULTS).exists() or any(any(folder.glob(name)) for name in MODEL_FILES):
            raise RecipeError(f"{folder}: holds a finished run; pass another --output_dir, or --overwrite_output_dir")
        if _checkpoints(folder):
            raise RecipeError(
                f"{folder}: holds checkpoints; pass --resume_from_checkpoint latest, or --overwrite_output_dir"
            )


def _is_in(checkpoint: Path | None, folder: Path) -> bool:
    return checkpoint is not None and checkpoint.absolute().parent.resolve() == folder.resolve()


def _find_checkpoint(wish: str, folder: Path | None) -> Path | None:
    """Find the checkpoint to resume from.

    With `latest` and no checkpoint yet, the run starts afresh: a requeued job can always use the same command.
    """
    if wish == "latest" and folder is not None:
        if not _checkpoints(folder):
            return None
        if (checkpoint := latest_checkpoint(folder)) is None:
            raise RecipeError(f"{folder}: none of its checkpoints is whole; start again with --overwrite_output_dir")
        return checkpoint
    for path in (Path(wish).expanduser(), *([folder / wish] if folder else [])):
        if path.is_dir():
            return _find_checkpoint("latest", path) or path
    raise RecipeError(f"{wish}: no such checkpoint; pass a step_N folder, or latest")


def _checkpoints(folder: Path) -> dict[Path, int]:
    matches = ((path, re.fullmatch(r"step_(\d+)", path.name)) for path in folder.glob("step_*"))
    return {path: int(match[1]) for path, match in matches if match and path.is_dir()}
