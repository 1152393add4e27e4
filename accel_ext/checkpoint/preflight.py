"""Checking that a checkpoint fits what was prepared, and holds no code, before anything is loaded."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.other import TORCH_SAFE_GLOBALS
from safetensors import safe_open
from torch import Tensor, nn

from accel_ext._private import torch_fsdp
from accel_ext.errors import CheckpointError
from accel_ext.precision.policy import name_some

# What the index of a torch.distributed.checkpoint folder is made of. torch reads it with plain pickle.
_INDEX_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_INDEX_CLASSES = {"Size", "PosixPath", "WindowsPath", "OrderedDict", "_get_layout"}


def read(path: Path) -> Any:
    """Map a `torch.save` file, refusing anything but tensors and plain data."""
    if not path.is_file():
        raise CheckpointError(f"The checkpoint {path.parent} is incomplete: {path.name} is missing.")
    missing = [item for item in TORCH_SAFE_GLOBALS if item not in torch.serialization.get_safe_globals()]
    try:
        with torch.serialization.safe_globals(missing):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} holds pickled Python objects, and loading them could run code. Save tensors and plain data, or, "
            "if you trust the file, allow its classes with torch.serialization.add_safe_globals."
        ) from None
    except (RuntimeError, OSError, EOFError) as error:
        raise CheckpointError(f"The checkpoint {path.parent} is damaged: {path.name} cannot be read.") from error


def numbered(folder: Path, stem: str, index: int, suffix: str) -> Path:
    return folder / (f"{stem}_{index}{suffix}" if index else f"{stem}{suffix}")


def _saved_shapes(folder: Path, index: int) -> dict[str, tuple[int, ...]] | None:
    safe, plain = numbered(folder, "model", index, ".safetensors"), numbered(folder, "pytorch_model", index, ".bin")
    if plain.is_file() and not safe.is_file():
        return {name: tuple(value.shape) for name, value in read(plain).items() if isinstance(value, Tensor)}
    if not safe.is_file():
        return None
    try:
        with safe_open(safe, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except Exception as error:
        raise CheckpointError(f"The checkpoint {folder} is damaged: {safe.name} cannot be read.") from error


def check_shapes(folder: Path, saved: Mapping[str, Any], ours: Mapping[str, Tensor], strict: bool) -> None:
    def identity(tensor: Tensor) -> int:
        return id(tensor) if torch_fsdp.is_sharded(tensor) else tensor.data_ptr()

    stored = {identity(ours[name]) for name in saved if name in ours}  # a tied weight is saved under one name
    problems = {
        "has another shape for": [name for name in saved if name in ours and saved[name] != tuple(ours[name].shape)],
        "lacks": [
            name for name, value in ours.items() if strict and name not in saved and identity(value) not in stored
        ],
        "has the unknown": [name for name in saved if strict and name not in ours],
    }
    for problem, names in problems.items():
        if names:
            raise CheckpointError(f"The checkpoint {folder} is of another model: it {problem} {name_some(names)}.")


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def check_models(folder: Path, models: Sequence[nn.Module], strict: bool, hooks_load_them: bool) -> None:
    for index, model in enumerate(models):
        saved = _saved_shapes(folder, index)
        if saved is not None:
            check_shapes(folder, saved, tensors_of(model), strict)
        elif not hooks_load_them:
            name = numbered(folder, "model", index, ".safetensors").name
            raise CheckpointError(f"The checkpoint {folder} is incomplete: {name} is missing.")


def check_optimizer(folder: Path, saved: dict[str, Any], optimizer: Any) -> None:
    sizes = [[len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"The checkpoint {folder} is of another optimizer: its groups hold {sizes[0]} parameters, not {sizes[1]}."
        )


class _IndexOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_data = name in _INDEX_CLASSES and module.partition(".")[0] in ("torch", "pathlib", "collections")
        is_dtype = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
        is_index = (
            module in _INDEX_MODULES
            and name.isidentifier()
            and name.endswith(("Metadata", "Index", "Info", "Meta", "Properties", "ENCODING"))
        )
        if not (is_data or is_dtype or is_index):
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


def check_sharded_indexes(folder: Path) -> None:
    for path in folder.glob("*/.metadata"):
        try:
            with path.open("rb") as file:
                _IndexOnly(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise CheckpointError(
                f"{path} is damaged, or holds pickled objects that could run code ({error})."
            ) from None
