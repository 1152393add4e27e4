"""Models and optimizers under FSDP2, in files that any number of processes can load.

The sharded tensors go through `torch.distributed.checkpoint`. It would pickle everything else, so the rest is kept in
an outline: the state dicts, with an empty tensor on the meta device in place of each sharded one.
"""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from accel_ext._private import torch_fsdp
from accel_ext.errors import CheckpointError, brief
from accel_ext.optim.buffers.flat import standalone
from accel_ext.precision.manager import parameters_of

from . import preflight

FOLDER = "shards"
State = dict[str, list[Any]]  # the state dicts of the "models" and of the "optimizers". A model's may be `None`.
Change = Callable[[str, Tensor, Tensor | None], Tensor]


def _changed(state: State, models: Sequence[nn.Module], optimizers: Sequence[Any], change: Change) -> State:
    """Replace each tensor by `change(key, tensor, the weight that it belongs to)`."""

    def entries(prefix: str, values: dict[str, Any], weight_of: Callable[[str], Tensor | None]) -> dict[str, Any]:
        return {
            name: change(f"{prefix}.{name}", value, weight_of(name)) if isinstance(value, Tensor) else value
            for name, value in values.items()
        }

    result: State = {"models": [], "optimizers": []}
    for number, (model, saved) in enumerate(zip(models, state["models"], strict=True)):
        own = saved and model.state_dict(keep_vars=True)
        result["models"].append(saved and entries(f"model_{number}", saved, own.get))
    for number, (optimizer, saved) in enumerate(zip(optimizers, state["optimizers"], strict=True)):
        weights = parameters_of([optimizer])
        by_index = {
            index: entries(f"optimizer_{number}.{index}", entry, dict.fromkeys(entry, weights[index]).get)
            for index, entry in saved["state"].items()
        }
        result["optimizers"].append(saved | {"state": by_index})
    return result


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except CheckpointException as error:  # It is no `Exception`, and every process has it.
        cause, _ = next(iter(error.failures.values()))
        raise CheckpointError(brief(cause)) from cause


def take_apart(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> tuple[State, dict[str, Tensor]]:
    """Return the outline, and the sharded tensors by key."""
    sharded: dict[str, Tensor] = {}

    def set_aside(key: str, tensor: Tensor, _: Tensor | None) -> Tensor:
        if not torch_fsdp.is_sharded(tensor):
            return standalone(tensor)
        sharded[key] = standalone(tensor)  # The writer would copy a view of a larger buffer.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    state = {"models": [model.state_dict() for model in models], "optimizers": [o.state_dict() for o in optimizers]}
    return _changed(state, models, optimizers, set_aside), sharded


def write(sharded: dict[str, Tensor], folder: Path, is_first_on_its_node: bool) -> None:
    """Every process calls this."""
    import torch.distributed.checkpoint as dcp

    with _plain_errors():
        index = dcp.save(sharded, storage_writer=dcp.FileSystemWriter(folder / FOLDER, sync_files=False))
    if is_first_on_its_node and not (path := folder / FOLDER / ".metadata").exists():  # It has a disk of its own.
        path.write_bytes(pickle.dumps(index))


def _follows(weight: Tensor | None, shape: torch.Size) -> bool:
    return weight is not None and torch_fsdp.is_sharded(weight) and weight.shape == shape


def read(outline: State, folder: Path, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> State:
    """Fill an outline in, on the host. A process reads only its own shards, or all if its model is whole."""
    import torch.distributed.checkpoint as dcp

    wanted: dict[str, Tensor] = {}

    def allocate(key: str, tensor: Tensor, weight: Any) -> Tensor:
        if not tensor.is_meta:
            return tensor.clone()  # off the mapped file
        model = weight if _follows(weight, tensor.shape) else tensor
        wanted[key] = torch_fsdp.like(model, torch.empty(torch_fsdp.local(model).shape, dtype=tensor.dtype))
        return wanted[key]

    state = _changed(outline, models, optimizers, allocate)
    with _plain_errors():
        dcp.load(wanted, checkpoint_id=folder / FOLDER, no_dist=True)
    return state


def whole_files(folder: Path, models: int, optimizers: int) -> State:
    """The state in the files of a run that was not sharded. They are mapped, and not read."""

    def weights(index: int) -> Any:
        safe = preflight.numbered(folder, "model", index, ".safetensors")
        plain = preflight.numbered(folder, "pytorch_model", index, ".bin")
        return load_file(safe) if safe.is_file() else preflight.read(plain) if plain.is_file() else None

    saved = [preflight.read(preflight.numbered(folder, "optimizer", index, ".bin")) for index in range(optimizers)]
    return {"models": list(map(weights, range(models))), "optimizers": saved}


def own_part(state: State, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> State:
    """This process's shards of `whole_files`."""

    def cut(_: str, tensor: Tensor, weight: Any) -> Tensor:
        if not _follows(weight, tensor.shape):
            return tensor.clone()
        return torch_fsdp.like(weight, torch_fsdp.local(torch_fsdp.part_of(tensor, weight)).clone())

    return _changed(state, models, optimizers, cut)


def from_format_2(state: State, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> State:
    """Format 2 kept each process's shards as plain tensors in its own file."""

    def wrap(key: str, tensor: Tensor, weight: Any) -> Tensor:
        is_shard = weight is not None and not key.endswith(".step") and tensor.shape == torch_fsdp.local(weight).shape
        return torch_fsdp.like(weight, tensor.clone()) if is_shard else tensor.clone()

    return _changed(state, models, optimizers, wrap)


def load(state: State, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> None:
    for model, weights in zip(models, state["models"], strict=True):
        model.load_state_dict(weights or {}, strict=False)  # The preflight has compared the keys.
    for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
        optimizer.load_state_dict(saved)
