"""A run's checkpoints: when one is due, what a LoRA run puts in it, and where it goes if the disk is full."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from accelerate.utils import broadcast_object_list
from safetensors.torch import load_file
from torch import nn

from accel_ext import CheckpointError
from accel_ext.checkpoint import bases, prune_checkpoints
from accel_ext.data import Update
from accel_ext.errors import brief

from .errors import RecipeError
from .export.exporter import ADAPTER_WEIGHTS
from .job import Job
from .model.trained_weights import live_weights, put_back, trained_weights

_LEAST_SECONDS = 60
_SHARE_OF_TIME = 0.02
_KEPT = 2


class Checkpoints:
    """Saves and loads `step_N`. `newest` is the last whole one, at `step`. Every process calls each method."""

    def __init__(self, job: Job, model: nn.Module) -> None:
        self._job, self._model = job, model
        self.newest: Path | None = None
        self.step = 0
        self._next = time.monotonic() + _LEAST_SECONDS

    @property
    def _is_at_home(self) -> bool:
        return self.newest is not None and self.newest.absolute().parent.resolve() == self._job.output.folder.resolve()

    def is_due(self, update: Update, step: int) -> bool:
        """Whether to save now.

        By default, as often as takes a small share of the time. The clocks of processes may disagree.
        """
        every = self._job.options.checkpointing_steps
        return time.monotonic() >= self._next if every == "auto" else update.is_due(step, every)

    @contextlib.contextmanager
    def _without_the_base(self) -> Iterator[None]:
        accelerator = self._job.accelerator
        kept = {id(weight) for weight in live_weights(accelerator, self._model).values()}
        plain = accelerator.unwrap_model(self._model, keep_torch_compile=False)
        frozen = {name: x for name, x in plain.named_parameters(remove_duplicate=False) if id(x) not in kept}
        with bases.left_out([plain], [frozen]):
            yield

    def _write(self, path: Path) -> None:
        """Write a checkpoint. A LoRA run's weights are saved as an adapter, in place of the model's file."""
        job, accelerator = self._job, self._job.accelerator
        if not job.options.uses_lora:
            accelerator.save_state(str(path))
            return
        trained = trained_weights(accelerator, self._model)

        def as_adapter(_: list[nn.Module], weights: list[object], folder: str) -> None:
            del weights[:1]
            if accelerator.is_main_process:
                job.exporter.write_adapter(trained, Path(folder))
                job.exporter.write_changed_settings(Path(folder))

        with accelerator.register_save_state_pre_hook(as_adapter), self._without_the_base():
            accelerator.save_state(str(path))

    def save(self, step: int) -> None:
        """Save `step_N`, and prune the older ones.

        If the run's folder takes no checkpoint, the temporary folder is tried, and the error says what is where.
        """
        job, started = self._job, time.monotonic()
        options, folder, is_main = job.options, job.output.folder, job.accelerator.is_main_process
        if step == self.step and (self.newest is None or self._is_at_home):
            return
        try:
            self._write(path := folder / f"step_{step}")
        except CheckpointError as error:
            name = f"{options.recipe}-{time.time_ns():x}"
            (spare,) = broadcast_object_list([Path(tempfile.gettempdir(), name, path.name)])
            try:
                self._write(spare)
                self.newest, self.step = spare, step
            except CheckpointError:
                shutil.rmtree(spare.parent, ignore_errors=True)
            raise RecipeError(f"cannot write {path} ({_cause(error, folder)}); {self.whereabouts(step)}") from error
        self.newest, self.step = path, step
        limit = options.save_total_limit or (_KEPT if options.checkpointing_steps in ("auto", "off") else None)
        if limit and is_main:
            prune_checkpoints(folder, limit, newest=path)
        self._next = (now := time.monotonic()) + max(_LEAST_SECONDS, (now - started) / _SHARE_OF_TIME)

    def whereabouts(self, step: int) -> str:
        """Where the work up to `step` is, and how to go on from it."""
        if self.newest is None:
            return "there is no checkpoint, so the trained weights are lost" if step else "nothing has been trained"
        kept = "the trained weights are" if step == self.step else f"only the first {self.step} of {step} updates are"
        if self._is_at_home:
            return f"{kept} in {self.newest}; to go on, add --resume_from_checkpoint {self.newest}"
        folder = self._job.output.folder
        return f"{kept} in {self.newest}; to go on, copy that into {folder} and add --resume_from_checkpoint latest"

    def load(self, path: Path) -> None:
        """Load a checkpoint. A LoRA run's is an adapter, except in format 1, where it holds the whole model."""
        accelerator = self._job.accelerator

        def from_adapter(models: list[nn.Module], _: str) -> None:
            del models[:1]
            put_back(accelerator, self._model, self._job.exporter.model.as_trained(load_file(path / ADAPTER_WEIGHTS)))

        with contextlib.ExitStack() as stack:
            if (path / ADAPTER_WEIGHTS).exists():
                stack.enter_context(accelerator.register_load_state_pre_hook(from_adapter))
                stack.enter_context(self._without_the_base())
            accelerator.load_state(str(path), allow_process_change=True)


def _cause(error: CheckpointError, folder: Path) -> str:
    """Say why a checkpoint could not be written. `torch.save` reports a full disk as a failed assertion."""
    if isinstance(cause := error.__cause__ or error, OSError):
        return cause.strerror or brief(cause)
    return f"{folder} has {shutil.disk_usage(folder).free / 2**20:,.0f} MiB free: {brief(cause):.120}"
