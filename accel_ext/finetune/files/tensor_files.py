"""Read and write a model's weight files one tensor at a time, so that no file has to fit in memory."""

import contextlib
import functools
import json
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


def _absent() -> Tensor:
    raise OSError("only the description of this tensor is at hand")


class Stored(NamedTuple):
    """A tensor in a file. `spec` has its shape and dtype, on the meta device."""

    file: str
    spec: Tensor
    read: Callable[[], Tensor] = _absent


def spec_of(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def stored_in(paths: Iterable[Path]) -> dict[str, Stored]:
    """The tensors of these safetensors or `.bin` files, by key. Only their headers are read now."""
    last_pickle = functools.lru_cache(maxsize=1)(load_state_dict)

    def read(path: Path, key: str) -> Tensor:
        if path.suffix != ".safetensors":
            return last_pickle(str(path))[key]
        with safe_open(path, "pt") as file:  # A file that stayed open would keep all that was read from it in memory.
            return file.get_tensor(key)

    return {
        key: Stored(path.name, spec, functools.partial(read, path, key))
        for path in paths
        for key, spec in load_state_dict(str(path), map_location="meta").items()
    }


def write(folder: Path, places: Mapping[str, Stored], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write safetensors files, given `tensors` in any order. The library's own writer needs all of a file at once."""
    headers: dict[str, dict[str, object]] = {}
    starts, ends = dict[str, int](), dict[str, int]()
    # The widest come first, so that each tensor is aligned.
    for key, (name, spec, _) in sorted(places.items(), key=lambda item: (-item[1].spec.itemsize, item[0])):
        starts[key] = ends.get(name, 0)
        ends[name] = starts[key] + spec.nbytes
        entry = {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": (starts[key], ends[name])}
        headers.setdefault(name, {"__metadata__": {"format": "pt"}})[key] = entry
    with contextlib.ExitStack() as stack:
        files, origins = {name: stack.enter_context((folder / name).open("wb")) for name in headers}, {}
        for name, header in headers.items():
            text = json.dumps(header, separators=(",", ":")).encode()
            text += b" " * (-len(text) % 8)
            origins[name] = files[name].write(struct.pack("<Q", len(text)) + text)
        for key, tensor in tensors:
            name, spec, _ = places[key]
            if (tensor.shape, tensor.dtype) != (spec.shape, spec.dtype):
                raise ValueError(f"{key} is {tensor.dtype} {list(tensor.shape)}, not {spec.dtype} {list(spec.shape)}")
            files[name].seek(origins[name] + starts.pop(key))
            files[name].write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
            del tensor  # before the next one is made
    if starts:
        raise ValueError(f"{next(iter(starts))} was not written")
