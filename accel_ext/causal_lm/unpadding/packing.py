"""Packing a batch's real tokens into one row, whose entries tell attention and the head where the examples are."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from accel_ext import fast_paths
from accel_ext._transfer import moved
from accel_ext.capture.inputs import Ragged, bucket_size, row_size
from accel_ext.causal_lm.attention import varlen
from accel_ext.causal_lm.model.calling import Model
from accel_ext.check.sample import IGNORED, OFFSETS
from accel_ext.fast_paths import FastPath

from . import prefixes
from .rows import Indices, Rows, head_rows, label_places, power_of_two

STALE = ("attention_mask", *OFFSETS)  # in a padding-free row
_FEWEST_OFFSETS = 32  # surplus ones cost next to nothing, and each count is another shape
Entries = dict[str, NDArray[Any]]


def is_per_token(value: object, ids: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == ids.shape


def on_device_of(like: Tensor, values: NDArray[Any]) -> Tensor:
    return moved(torch.from_numpy(values), like.device)


def _filled(values: NDArray[Any], size: int, filler: int = 0) -> NDArray[Any]:
    return np.pad(values, (0, size - len(values)), constant_values=filler)


def _in_one_row(rows: Rows, size: int, values: NDArray[Any]) -> NDArray[Any]:
    return _filled(values[rows.kept], size)[None]


def _origins(rows: Rows, size: int) -> Entries:
    """Say where each token and each example came from."""
    places = [_in_one_row(rows, size, index) for index in np.indices(rows.kept.shape)]
    return {"origins": np.concatenate(places), "example_ends": rows.example_ends()}


def _segments(model: Model, ends: Indices, size: int, longest: int) -> Entries:
    """Describe the segments of a row of `size` for attention. None is over `longest`, and the filler makes more."""
    piece = power_of_two(int(np.diff(ends, prepend=0).max()))
    if pays := varlen.pays_for_the_longest(model.device, model.in_half):
        longest = min(longest, piece)  # backward refuses more
    piece = min(piece, longest)
    offsets = np.concatenate([[0], ends, np.arange(ends[-1] + piece, size, piece), [size]])
    # The memory-efficient kernel takes room for each empty segment too.
    count = bucket_size(len(offsets)) if pays else max(_FEWEST_OFFSETS, power_of_two(len(offsets)))
    return {
        "segment_offsets": _filled(offsets, count, size).astype(np.int32),
        "longest_segment": np.zeros(longest, dtype=np.bool_),  # only its size is used
    }


def _for_mixers(model: Model, rows: Rows, size: int, tree: prefixes.Tree | None = None) -> Entries:
    """Describe the rows that a hybrid's mixers run on. Their padding repeats other tokens, and has no effect."""
    if not model.capabilities.mixers:
        return {}
    row, column = np.nonzero(rows.kept)
    width = bucket_size(int(column.max(initial=0)) + 1)
    places, to_rows = row * width + column, np.arange(len(rows.kept) * width) % size
    to_rows[places] = np.arange(len(places)) if tree is None else tree.to_all
    from_rows = places if tree is None else places[tree.to_distinct]
    return {"to_rows": to_rows.reshape(-1, width), "from_rows": _filled(from_rows, size)}


def packed(model: Model, batch: dict[str, Any], rows: Rows, keeps_places: bool) -> Ragged:
    """Return the batch as one row of its kept tokens, and filler."""
    ids, kept = batch["input_ids"], np.flatnonzero(rows.kept)
    size = row_size(len(kept))

    in_the_row = functools.partial(_in_one_row, rows, size)
    index, is_filler = (
        on_device_of(ids, np.pad(kept, (0, size - len(kept)))),
        on_device_of(ids, np.arange(size) >= len(kept)),
    )
    result = Ragged(size, {name: value for name, value in batch.items() if name not in STALE})
    for name, value in result.items():
        if is_per_token(value, ids):
            taken = value.flatten(0, 1)[index.to(value.device)]
            result[name] = taken.masked_fill(is_filler.to(value.device).view(-1, *[1] * (taken.ndim - 1)), 0)[None]
    # Token 0 may be padding with an embedding of zeros. A run of those alone gives Gemma 3n NaN gradients.
    result["input_ids"] = torch.where(is_filler, ids.flatten()[int(rows.real.argmax())], result["input_ids"])
    labelled = in_the_row(rows.labelled)
    result["labels"] = result["labels"].masked_fill(on_device_of(ids, ~labelled), IGNORED)

    layout = {
        "position_ids": in_the_row(rows.position_ids(model.capabilities.counts_positions)),
        "label_places": label_places(labelled),
        **_segments(model, rows.segment_ends(), size, size),
        **_for_mixers(model, rows, size),
    }
    if rows.fully_masked.any():
        layout["fully_masked_tokens"] = in_the_row(rows.fully_masked)
    if model.counts_tokens:
        layout["counted_tokens"] = in_the_row(rows.real)
    if keeps_places:
        layout |= _origins(rows, size)
    result.update({name: on_device_of(ids, values) for name, values in layout.items()})
    return result


def packed_with_shared_prefixes(model: Model, batch: dict[str, Any], rows: Rows, keeps_places: bool) -> Ragged | None:
    """Return the batch as one row of its distinct tokens, or `None` if that would be inexact or save little.

    Attention gathers them back to whole examples. The head runs once for each distinct position and label.
    """
    ids, laid_out = batch["input_ids"], ("input_ids", "labels", "position_ids", *STALE)
    has_more = any(is_per_token(value, ids) for name, value in batch.items() if name not in laid_out)
    if has_more or rows.fully_masked.any() or not model.can_share_prefixes():
        return None
    positions, ends = rows.position_ids(model.capabilities.counts_positions)[rows.kept], rows.segment_ends()
    if (tree := prefixes.find(rows.ids[rows.kept], positions, ends)) is None:
        return None
    size = row_size(len(tree.to_distinct))
    labelled = np.flatnonzero(rows.labelled[rows.kept])
    predictions = np.stack([tree.to_all[labelled - 1], rows.labels[rows.kept][labelled]])
    (places, targets), slots = np.unique(predictions, axis=1, return_inverse=True)
    if len(places) > size:  # Equal tokens have different labels.
        return None
    fast_paths.use(FastPath.SHARED_PREFIXES)
    whole, head = prefixes.whole_size(ends[-1], size), head_rows(len(places), size)
    slot_of = np.full(whole, head)  # That slot is past the head's rows, and stands for no label.
    slot_of[labelled] = slots.ravel()
    layout = {
        "input_ids": _filled(rows.ids[rows.kept][tree.to_distinct], size, int(rows.ids[rows.real][0]))[None],
        "position_ids": _filled(positions[tree.to_distinct], size)[None],
        "labels": np.full((1, size), IGNORED),  # The model passes them to a loss that never looks.
        "to_all": _filled(tree.to_all, whole),
        "to_distinct": _filled(tree.to_distinct, size),
        "label_places": _filled(places, head),
        "label_targets": _filled(targets, head, IGNORED),
        **_segments(model, ends, whole, size),
        **_for_mixers(model, rows, size, tree),
        **(_origins(rows, whole) if keeps_places else {}),
    }
    result = Ragged(size, {name: value for name, value in batch.items() if name not in STALE})
    result.update({name: on_device_of(ids, values) for name, values in layout.items()})
    # A check hides labels that `rows` has, so the batch's own decide what counts.
    own = batch["labels"].to(ids.device).flatten()[on_device_of(ids, _filled(np.flatnonzero(rows.kept), whole))]
    own_slots = on_device_of(ids, slot_of).masked_fill(own == IGNORED, head)
    counts = own_slots.new_zeros(head + 1).index_add_(0, own_slots, torch.ones_like(own_slots))[:head]
    result |= {"label_counts": counts, "label_targets": result["label_targets"].masked_fill(counts == 0, IGNORED)}
    result |= {"label_slots": own_slots} if keeps_places else {}
    return result
