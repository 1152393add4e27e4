"""`save_state` and `load_state`: stock's files, written atomically, and one more file per process."""

import contextlib
import copy
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from safetensors import SafetensorError

from accel_ext._private import hf_accelerate, torch_fsdp
from accel_ext._swap import swapped
from accel_ext.distributed import all_or_none
from accel_ext.errors import CheckpointError
from accel_ext.optim.loop import StockLoop
from accel_ext.precision.manager import parameters_of
from accel_ext.step.arguments import foreign_engine

from . import bases, folders, loaders, preflight, shards
from .steps import StepRegistry
from .weights import unshare_storage

_AUTOMATIC_PREFIX = "checkpoint_"
_WRITE_ERRORS = (
    OSError,
    RuntimeError,
    SafetensorError,
    CheckpointError,
)  # torch.save reports a full disk as RuntimeError


class Checkpointer:
    """Saves and loads the state of one `Accelerator`, around stock's own methods."""

    def __init__(self, accelerator: Accelerator, loop: StockLoop) -> None:
        self._accelerator = accelerator
        self._loop = loop
        self.registry = StepRegistry()

    def _prepared(self, kind: str) -> list[Any]:
        return hf_accelerate.prepared(self._accelerator, kind)

    def _rank_file(self, folder: Path) -> Path:
        return folder / f"accel_ext_rank_{self._accelerator.process_index}.pt"

    def _without_shards(self, hide: bool) -> Any:
        """Keep stock from saving or loading the models and optimizers."""
        return swapped([(self._accelerator, f"_{kind}", []) for kind in ("models", "optimizers") if hide])

    # Saving

    def save(self, output_dir: str | None, stock_save: Callable[[str], Any]) -> Path:
        accelerator, project = self._accelerator, self._accelerator.project_configuration
        automatic = project.automatic_checkpoint_naming
        if automatic:
            target = Path(accelerator.project_dir, "checkpoints", f"{_AUTOMATIC_PREFIX}{project.iteration}")
        elif output_dir is None:
            raise ValueError(
                "save_state needs an output_dir, or ProjectConfiguration(automatic_checkpoint_naming=True)."
            )
        else:
            target = Path(output_dir)
        self._loop.settle()
        staging = self._stage(target, automatic)
        iteration = project.iteration
        sharded: dict[str, torch.Tensor] = {}

        def write() -> None:
            models = [] if foreign_engine(accelerator) else self._prepared("models")
            samples = [bases.sample_of(model, self._loop.optimizers) for model in models]
            staging.mkdir(parents=True, exist_ok=True)
            state = self._rank_state()
            if accelerator.is_fsdp2:
                with bases.left_out(models, samples):
                    state["outline"], tensors = shards.take_apart(models, self._prepared("optimizers"))
                sharded.update(tensors)
            with (
                swapped([(project, "automatic_checkpoint_naming", False)]),
                self._without_shards(accelerator.is_fsdp2),
                bases.left_out(models, samples),
            ):
                stock_save(str(staging))
            if accelerator.is_main_process or (project.save_on_each_node and accelerator.is_local_main_process):
                bases.write(staging, samples)
            torch.save(state, self._rank_file(staging))

        def commit(is_writer: bool) -> None:
            if is_writer and staging.is_dir():
                folders.commit(staging, target, {"num_processes": accelerator.num_processes})
                if automatic and project.total_limit is not None:
                    folders.prune_checkpoints(target.parent, project.total_limit, _AUTOMATIC_PREFIX, newest=target)

        try:
            self._together(write, target)
            if accelerator.is_fsdp2:
                self._together(lambda: shards.write(sharded, staging, accelerator.is_local_main_process), target)
            self._together(lambda: commit(accelerator.is_main_process), target)
            # A node that does not share the main process's disk still has its own files to commit.
            self._together(lambda: commit(accelerator.is_local_main_process), target)
        except BaseException:
            project.iteration = iteration
            shutil.rmtree(staging, ignore_errors=True)
            raise
        return target

    def _together(self, action: Callable[[], Any], target: Path) -> Any:
        def wrap(cause: str) -> Exception:
            return CheckpointError(
                f"Could not write {target} (is the disk full?): {cause}. Earlier checkpoints are intact."
            )

        return all_or_none(action, _WRITE_ERRORS, wrap)

    def _stage(self, target: Path, automatic: bool) -> Path:
        def clear() -> None:
            if self._accelerator.is_local_main_process:
                folders.finish_commit(target)
                shutil.rmtree(folders.staging_folder(target), ignore_errors=True)

        exists, staging = broadcast_object_list([target.exists(), folders.staging_folder(target)])
        if automatic and exists:
            raise CheckpointError(
                f"Checkpoint directory {target} already exists. Set accelerator.project_configuration.iteration to the "
                "number to continue from."
            )
        if any(step.in_window for step in self.registry.steps) and self._accelerator.is_fsdp2:
            raise CheckpointError("Under FSDP2, save between updates: a half-accumulated gradient cannot be saved.")
        self._together(clear, target)
        return staging

    def _rank_state(self) -> dict[str, Any]:
        accelerator, steps = self._accelerator, self.registry.steps
        state = {
            **self.registry.state_dict(),
            "loaders": [loaders.loader_state(loader) for loader in self._prepared("dataloaders")],
            "skips": self._loop.skips.in_a_row,
            "gradients": [],
        }
        if not accelerator.is_fsdp2 and (not accelerator.sync_gradients or any(step.in_window for step in steps)):
            state["gradients"] = [p.grad for p in parameters_of(self._loop.optimizers)]
        return state

    # Loading

    def load(self, input_dir: str | None, stock_load: Callable[[str], Any], strict: bool, any_processes: bool) -> None:
        accelerator = self._accelerator
        folder = self._find(input_dir)
        # One process per node finishes a commit that a kill interrupted and reads the checksums; then all may read.
        all_or_none(
            lambda: accelerator.is_local_main_process and folders.verify(folder), (CheckpointError,), CheckpointError
        )
        state = all_or_none(lambda: self._preflight(folder, strict, any_processes), (CheckpointError,), CheckpointError)

        for step in self.registry.steps:
            step.discard_window()
        with contextlib.ExitStack() as stack:
            stack.enter_context(bases.left_out(self._prepared("models"), bases.read(folder, self._prepared("models"))))
            for model in self._prepared("models") if not foreign_engine(accelerator) else ():
                stack.enter_context(model.register_state_dict_post_hook(unshare_storage))
            models, optimizers = self._prepared("models"), self._prepared("optimizers")
            tensors = all_or_none(lambda: self._read_tensors(folder, state), (CheckpointError,), CheckpointError)
            with self._without_shards(tensors is not None):
                stock_load(str(folder))
            if tensors is not None:
                shards.load(tensors, models, optimizers)
        self._loop.precision.accept_writes()
        for optimizer in self._loop.optimizers:
            optimizer.store.forget_restored()
        if state:
            self._restore(state)
        project = accelerator.project_configuration
        number = folder.name.removeprefix(_AUTOMATIC_PREFIX)
        if input_dir is None and number.isdigit():  # stock would stop at the next save, on a name that exists
            project.iteration = max(project.iteration, int(number) + 1)

    def _read_tensors(self, folder: Path, state: dict[str, Any]) -> shards.State | None:
        """The state of the models and optimizers, unless stock can load it: neither side is sharded, or it wrote it."""
        owners = self._prepared("models"), self._prepared("optimizers")
        if "outline" in state:
            return shards.read(state["outline"], folder, *owners)
        if "shards" in state:
            return shards.from_format_2(state["shards"], *owners)
        if state and self._accelerator.is_fsdp2:
            return shards.own_part(shards.whole_files(folder, *map(len, owners)), *owners)
        return None

    def _find(self, input_dir: str | None) -> Path:
        if input_dir is not None:
            folder = Path(os.path.expanduser(input_dir))
            if not folder.is_dir():
                raise CheckpointError(f"Tried to find {folder} but folder does not exist")
            return folder
        if not self._accelerator.project_configuration.automatic_checkpoint_naming:
            raise CheckpointError("No input_dir provided and automatic checkpoint naming is disabled.")
        parent = Path(self._accelerator.project_dir, "checkpoints")
        found = folders.latest_checkpoint(parent, _AUTOMATIC_PREFIX) if self._accelerator.is_main_process else None
        if (latest := broadcast_object_list([found])[0]) is None:
            raise CheckpointError(f"There is no whole checkpoint in {parent}.")
        return latest

    def _preflight(self, folder: Path, strict: bool, any_processes: bool) -> dict[str, Any]:
        """Check a checkpoint, and return this process's own state. That is empty for one of stock Accelerate."""
        accelerator = self._accelerator
        saved_processes = folders.process_count(folder)
        changed = saved_processes not in (None, accelerator.num_processes)
        if changed and foreign_engine(accelerator) is None and not any_processes:
            raise CheckpointError(
                f"The checkpoint {folder} was written by {saved_processes} process(es) and there are now "
                f"{accelerator.num_processes}. Each has its own random state and share of the data, so the run could "
                f"not continue as it was. Launch {saved_processes}, or pass allow_process_change=True."
            )
        is_ours = (folder / folders.MANIFEST).is_file()
        own_file = min(folder.glob("accel_ext_rank_*.pt"), default=folder) if changed else self._rank_file(folder)
        state = preflight.read(own_file) if is_ours else {}
        if "shards" in state and (changed or not accelerator.is_fsdp2):
            raise CheckpointError(
                f"The checkpoint {folder} is in format 2, whose shards load only under FSDP2 on {saved_processes} "
                "processes. Load it there and save it again, and it will load anywhere."
            )
        if accelerator.is_fsdp2 and any(gradient is not None for gradient in state.get("gradients", ())):
            raise CheckpointError(f"The checkpoint {folder} was saved in mid-window, which FSDP2 cannot take up.")
        if changed and state:  # Only what all processes have in common is kept.
            state |= {"steps": [], "loaders": [], "gradients": []}
        if not changed:
            preflight.read(folder / f"random_states_{accelerator.process_index}.pkl")
        names = [
            preflight.numbered(folder, "scheduler", i, ".bin").name for i in range(len(self._prepared("schedulers")))
        ]
        names += ["scaler.pt"] if accelerator.scaler is not None else []
        custom = sorted(path.name for path in folder.glob("custom_checkpoint_*.pkl"))
        if len(custom) != (registered := len(self._prepared("custom_objects"))):
            raise CheckpointError(
                f"The checkpoint {folder} holds {len(custom)} custom states, but {registered} "
                "objects are registered for checkpointing."
            )
        for name in custom if foreign_engine(accelerator) else (*custom, *names):
            preflight.read(folder / name)
        preflight.check_sharded_indexes(folder)
        self._check_models_and_optimizers(folder, state, strict, is_ours)
        return state

    def _check_models_and_optimizers(self, folder: Path, state: dict[str, Any], strict: bool, is_ours: bool) -> None:
        accelerator, models, optimizers = self._accelerator, self._prepared("models"), self._prepared("optimizers")
        if foreign_engine(accelerator) or (accelerator.is_fsdp2 and not is_ours):
            return
        samples, sharded = bases.read(folder, models), state.get("outline") or state.get("shards")
        if strict:
            bases.check(folder, models, samples)
        with bases.left_out(models, samples):
            if not sharded:
                preflight.check_models(folder, models, strict, hf_accelerate.has_load_hooks(accelerator))
            for model, saved in zip(models, sharded["models"], strict=True) if sharded else ():
                ours = preflight.tensors_of(model)
                ours = {name: torch_fsdp.local(x) for name, x in ours.items()} if "shards" in state else ours
                shapes = {name: tuple(x.shape) for name, x in saved.items() if isinstance(x, torch.Tensor)}
                preflight.check_shapes(folder, shapes, ours, strict)
        for saved, optimizer in zip(
            (sharded or shards.whole_files(folder, 0, len(optimizers)))["optimizers"], optimizers, strict=True
        ):
            preflight.check_optimizer(folder, saved, optimizer)

    def _restore(self, state: dict[str, Any]) -> None:
        for parameter, gradient in zip(parameters_of(self._loop.optimizers), state["gradients"], strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)
        # Copied, so that nothing keeps the file mapped.
        state = copy.deepcopy({name: state[name] for name in ("steps", "schedulers", "loaders", "skips")})
        self.registry.load_state_dict(state)
        for loader, saved in zip(self._prepared("dataloaders"), state["loaders"], strict=False):
            loaders.load_loader_state(loader, saved)
        self._loop.restart(state["skips"])
