"""Write the base's weight files again, under the same names and keys, with the trained tensors in their places."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from accel_ext import DivergenceError
from accel_ext.finetune.files import tensor_files
from accel_ext.finetune.files.tensor_files import Stored, spec_of
from accel_ext.finetune.files.weight_names import WeightNames, usual_keys
from accel_ext.finetune.model.vocabulary import token_layers

from .base_files import INDEX
from .merging import TrainedModel

_PIECE = 1 << 20


class TooLarge(Exception):
    """A finite weight would be infinite in the dtype that it is to be saved in."""


def rounded(name: str, tensor: Tensor, dtype: torch.dtype, is_trained: bool = True) -> Tensor:
    def is_finite(values: Tensor) -> bool:
        return not values.numel() or all(end.isfinite() for end in values.aminmax())  # which needs no copy

    result = tensor.to(dtype)
    if (is_trained or dtype != tensor.dtype) and not is_finite(result):
        if is_finite(tensor):
            raise TooLarge(name)
        if is_trained:
            raise DivergenceError(f"the run diverged: {name} is not finite; lower --learning_rate")
    return result


def dithered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Round each value up or down by chance, so that changes too small for `dtype` survive on average."""
    values, result = tensor.reshape(-1), tensor.to(dtype, copy=True).contiguous()
    chance = torch.Generator().manual_seed(zlib.crc32(values[:64].float().numpy().tobytes()))  # alike for tied copies
    for exact, near in zip(values.split(_PIECE), result.view(-1).split(_PIECE), strict=True):
        error = exact.float() - near.float()
        far = near.nextafter(torch.full_like(near, torch.inf).copysign(error.to(dtype)))
        goes_far = torch.rand(error.shape, generator=chance) < error / (far.float() - near.float())
        near.copy_(far.where(goes_far, near))
    return result


def _with_own_head(model: TrainedModel, changed: set[str]) -> WeightNames | None:
    """An adapter on the head or on the embeddings changes only that one, so the two can no longer share a weight."""
    base = model.base
    embeddings, head = (f"{layer}.weight" for layer in token_layers(base.model))
    if head not in base.aliases.get(embeddings, ()) or changed.isdisjoint((embeddings, head)):
        return None
    if torch.equal(model.tensor(embeddings), model.tensor(head)):
        return None
    stored, like = dict(base.stored), base.stored[base.keys_of(embeddings)[0]]
    # Files such as GPT-2's leave out the prefix, which older readers then put before every key, even the head's.
    if (prefix := base.model.base_model_prefix) and f"{prefix}.{base.keys_of(embeddings)[0]}" == embeddings:
        stored = {f"{prefix}.{key}": place for key, place in stored.items()}
    for name in {embeddings, head} - base.group_of.keys():
        stored |= dict.fromkeys(usual_keys(base.model, {name: like.spec}), like)
    return WeightNames(base.model, stored)


def places_of(
    model: TrainedModel, names: WeightNames, groups: list[str], dtype: torch.dtype | None
) -> dict[str, Stored]:
    """The export's tensors, if these groups have changed. With no `dtype`, each keeps the one that it has."""
    shapes = {key: spec.shape for group in groups for key, spec in names.to_stored(group, model.spec)}
    buffers = {key for name, _ in names.model.named_buffers() if name in names.group_of for key in names.keys_of(name)}

    def place(key: str, stored: Stored) -> Stored:
        is_cast = dtype and stored.spec.is_floating_point() and stored.spec.itemsize > 1 and key not in buffers
        spec = spec_of(shapes.get(key, stored.spec.shape), dtype if dtype and is_cast else stored.spec.dtype)
        file = stored.file.replace("pytorch_model", "model").removesuffix(".bin").removesuffix(".safetensors")
        return Stored(f"{file}.safetensors", spec)

    return {key: place(key, stored) for key, stored in names.stored.items()}


def write_weights(
    model: TrainedModel, folder: Path, dtype: torch.dtype | None, index: Path | None, by_chance: bool
) -> bool:
    """Write the weight files.

    Returns whether the head has stopped being tied to the embeddings.

    `index` is the base's, if it has shards. `by_chance` has the trained tensors `dithered`.
    """
    changed = model.changed()
    names = _with_own_head(model, set(changed)) or model.base
    groups = list(dict.fromkeys(names.group_of[name] for name in changed if name in names.group_of))
    places = places_of(model, names, groups, dtype)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        untouched = dict(names.stored)
        for group in groups:
            for key, tensor in names.to_stored(group, model.tensor):
                del untouched[key]
                kind = places[key].spec.dtype
                yield key, rounded(key, dithered(tensor, kind) if by_chance and tensor.dtype != kind else tensor, kind)
        for key, stored in untouched.items():
            yield key, rounded(key, stored.read(), places[key].spec.dtype, is_trained=False)

    tensor_files.write(folder, places, tensors())
    if index:
        content = json.loads(index.read_bytes())
        size = {"total_size": sum(place.spec.nbytes for place in places.values())}
        content["metadata"] = content.get("metadata", {}) | size
        content["weight_map"] = {key: places[key].file for key in sorted(places)}
        (folder / (INDEX if ".bin." in index.name else index.name)).write_text(json.dumps(content, indent=2) + "\n")
    return names is not model.base
