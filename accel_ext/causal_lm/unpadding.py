"""Taking the padding out of a batch, and giving it one of a few shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import fast_paths
from .._transfer import moved
from ..capture.inputs import Ragged
from ..fast_paths import FastPath
from . import joined_attention, joining
from .calling import Model, inspect_model
from .chunked import IGNORED
from .joining import Rows

# A flattening collator's description of the old row, some of it in integers that would make each batch a new signature.
_STALE = ("attention_mask", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# The other inputs that run along the tokens. An encoder's states may have the same length by chance.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_TINY = 64  # positions, below which a batch of a fixed shape has nothing to gain
_WORTH_IT = 0.75  # a batch of a fixed shape is changed only if that leaves at most this share of the work
_BLOCK = 128
_FEWEST_OFFSETS = 32  # surplus ones cost next to nothing, and each count is another shape


def unpad(model: nn.Module, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a batch with the same loss, without its padding and in one of a few shapes.

    It takes what transformers' collators make: rows padded on either side, or one flattened row. The examples are
    joined in one row, and any other entry with a value per token is joined with them. The result is for
    `causal_lm_loss`, `token_logprobs` and `sequence_logprobs`. A step does this by itself for `causal_lm_loss`; for a
    loss of your own that uses those functions, ask for it:

    ```python
    step = accelerator.make_step(my_loss, model, optimizer, prepare_batch=unpad)
    ```

    Where joining would change the result, as with recurrent layers, the rows are kept and padded to a few lengths.
    """
    return _unpad(model, batch, for_any_loss=True)


def unpad_for_the_loss(model: nn.Module, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same, less what `causal_lm_loss` does not read. The number of examples would multiply the shapes."""
    return _unpad(model, batch, for_any_loss=False)


def _is_plain(batch: Mapping[str, Any]) -> bool:
    """Anything else is left as it is, for the loss to take or refuse."""
    if not isinstance(batch, Mapping) or "label_places" in batch:
        return False
    ids, labels, mask, positions = map(batch.get, ("input_ids", "labels", "attention_mask", "position_ids"))
    return (
        isinstance(ids, Tensor)
        and ids.ndim == 2
        and ids.numel() > 0
        and getattr(labels, "shape", None) == ids.shape
        and (mask is None or getattr(mask, "shape", None) == ids.shape)
        and (positions is None or positions.shape in (ids.shape, (1, ids.shape[1])))
    )


def _per_token(value: object, ids: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == ids.shape


def _labels_for_the_layout(labels: Tensor) -> Tensor:
    """A check hides most labels. The batch must keep its layout, so that the kernels of training are what runs."""
    hidden = fast_paths.current().all_labels
    if hidden is None or hidden.shape != labels.shape:
        return labels
    return torch.where(labels == IGNORED, hidden.to(labels), labels)


def _read(batch: Mapping[str, Any], keeps_tails: bool) -> Rows:
    """One read, if the batch is on a GPU."""
    names = [name for name in ("labels", "attention_mask", "position_ids") if batch.get(name) is not None]
    given = {**batch, "labels": _labels_for_the_layout(batch["labels"])}
    stacked = torch.stack([given[name].long().expand_as(batch["labels"]) for name in names])
    values = dict(zip(names, stacked.numpy(force=True), strict=True))
    mask = values["attention_mask"] != 0 if "attention_mask" in values else None
    return Rows(values["labels"] != IGNORED, mask, values.get("position_ids"), keeps_tails)


def _has_little_to_gain(labels: Tensor) -> bool:
    """For a batch with no mask. On a GPU it most likely has full rows, which are not worth waiting for the device."""
    if labels.numel() <= _TINY or not labels.is_cpu:
        return True
    return int(np.count_nonzero(labels.numpy()[:, 1:] != IGNORED)) > _WORTH_IT * labels.numel()


def _unpad(module: nn.Module, batch: Mapping[str, Any], for_any_loss: bool) -> Mapping[str, Any]:
    if not (fast_paths.allows(FastPath.UNPAD) and _is_plain(batch)):
        return batch
    result = None
    try:
        return (result := _without_padding(module, batch, for_any_loss))
    finally:
        if result is not batch:  # it changed the batch, or raised
            fast_paths.use(FastPath.UNPAD)


def _without_padding(module: nn.Module, batch: Mapping[str, Any], for_any_loss: bool) -> Mapping[str, Any]:
    ids = batch["input_ids"]
    has_mask, has_positions = (batch.get(name) is not None for name in ("attention_mask", "position_ids"))
    if not (has_mask or has_positions) and _has_little_to_gain(_labels_for_the_layout(batch["labels"])):
        return batch
    if (model := inspect_model(module)).inner is None:
        return batch
    if model.able.rule is None or not (model.able.only_labels_count or model.counts_tokens):
        return batch  # a term of the model's own, such as a z-loss, may count the padding or need the mask
    rows, inputs = _read(batch, model.counts_tokens), model.inputs(batch)
    result = dict(batch) if for_any_loss else {**inputs, "labels": batch["labels"]}
    places = _on(ids, joining.label_places(rows.labelled))
    as_it_is = {**result, "label_places": places} if len(places) <= _WORTH_IT * ids.numel() else result
    if for_any_loss and has_positions and not has_mask:  # or `sequence_logprobs` would read them from the device
        as_it_is = {**as_it_is, "example_ends": _on(ids, np.bincount(rows.examples.ravel()).cumsum())}

    if not (has_mask or has_positions) and rows.kept.mean() > _WORTH_IT:
        return as_it_is
    if has_mask and not has_positions and rows.real.all() and len(ids) > 1 and ids.shape[1] % _BLOCK == 0:
        return {name: value for name, value in as_it_is.items() if name != "attention_mask"}
    others = [name for name in inputs if name not in ("input_ids", "position_ids", *_STALE)]
    are_token_types = all(name in _TOKEN_TYPES and _per_token(inputs[name], ids) for name in others)
    if not are_token_types or ids.shape[1] > model.longest_unaffected_row:
        return as_it_is
    if model.acts_on_whole_rows or not model.able.is_causal:
        return as_it_is
    able = model.able
    if (
        model.can_join()
        and not others  # token types can open a prefix to attention in both directions
        and rows.can_be_joined(model.window < ids.shape[1])
        and (able.joins_blind or not rows.blind.any())
    ):
        return _joined(model, result, rows, for_any_loss)
    # A padding token that sees nothing can be given the mean of its whole row, which more padding would change.
    if (has_positions and not has_mask) or (rows.blind.any() and not (model.uses_sdpa and able.blind_is_causal)):
        return as_it_is
    return _in_rows(model, result, rows)


def _on(like: Tensor, values: Any) -> Tensor:
    return moved(torch.from_numpy(values), like.device)


def _joined(model: Model, batch: dict[str, Any], rows: Rows, with_examples: bool) -> Ragged:
    ids, kept = batch["input_ids"], np.flatnonzero(rows.kept)
    size = joining.ladder(len(kept))

    def joined(values: Any) -> Any:
        return np.pad(values[rows.kept], (0, size - len(kept)))[None]

    index, is_filler = _on(ids, np.pad(kept, (0, size - len(kept)))), _on(ids, np.arange(size) >= len(kept))
    result = Ragged(size, {name: value for name, value in batch.items() if name not in _STALE})
    for name, value in result.items():
        if _per_token(value, ids):
            taken = value.flatten(0, 1)[index.to(value.device)]
            result[name] = taken.masked_fill(is_filler.to(value.device).view(-1, *[1] * (taken.ndim - 1)), 0)[None]
    # Token 0 may be padding with an embedding of zeros. A run of those alone gives Gemma 3n NaN gradients.
    result["input_ids"] = torch.where(is_filler, ids.flatten()[int(rows.real.argmax())], result["input_ids"])
    labelled = joined(rows.labelled)
    result["labels"] = result["labels"].masked_fill(_on(ids, ~labelled), IGNORED)

    ends = rows.segment_ends()
    longest = size
    if pays := joined_attention.pays_for_the_longest(model.device, model.in_half):
        longest = min(size, joining.power_of_two(int(np.diff(ends, prepend=0).max())))  # backward refuses more
    offsets = np.concatenate([[0], ends, np.arange(len(kept) + longest, size, longest), [size]])
    # The memory-efficient kernel takes room for each empty segment too.
    count = joining.ladder(len(offsets)) if pays else max(_FEWEST_OFFSETS, joining.power_of_two(len(offsets)))
    layout = {
        "position_ids": joined(rows.position_ids(model.able.counts_positions)),
        "label_places": joining.label_places(labelled),
        "segment_offsets": np.pad(offsets, (0, count - len(offsets)), mode="edge").astype(np.int32),
        "longest_segment": np.zeros(longest, dtype=np.bool_),  # only its size is used
    }
    if rows.blind.any():
        layout["blind_tokens"] = joined(rows.blind)
    if model.counts_tokens:
        layout["counted_tokens"] = joined(rows.real)
    if with_examples:
        layout["example_ends"] = rows.example_ends()
    result.update({name: _on(ids, values) for name, values in layout.items()})
    return result


def _in_rows(model: Model, batch: dict[str, Any], rows: Rows) -> Ragged:
    """The rows are cut, or padded, on the right."""
    ids = batch["input_ids"]
    used = int(np.flatnonzero(rows.kept.any(axis=0)).max(initial=0)) + 1
    size = max(used, int(min(joining.ladder(used), model.longest_unaffected_row, model.context)))
    if model.counts_tokens and batch.get("attention_mask") is None:
        batch["attention_mask"] = torch.ones_like(ids)
    if (positions := batch.get("position_ids")) is not None:
        batch["position_ids"] = positions.expand_as(ids)
    result = Ragged(size, {name: value for name, value in batch.items() if name not in _STALE[1:]})
    for name, value in result.items():
        if _per_token(value, ids):
            padding = (0, 0) * (value.ndim - 2) + (0, size - used)
            result[name] = F.pad(value[:, :used], padding, value=IGNORED if name == "labels" else 0)
    result["label_places"] = _on(ids, joining.label_places(np.pad(rows.labelled[:, :used], ((0, 0), (0, size - used)))))
    return result
