"""Taking the padding out of a batch, and giving it one of a few shapes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_ext import fast_paths
from accel_ext.capture.inputs import Layout, Ragged, Unpadded, bucket_size, layout_of
from accel_ext.causal_lm.model.calling import IS_A_SAMPLE, IS_UNPACKED, Model, inspect_model
from accel_ext.check.sample import IGNORED, OFFSETS, TOKEN_TYPES, labels_of
from accel_ext.fast_paths import FastPath

from . import prefixes
from .packing import STALE, is_per_token, on_device_of, packed, packed_with_shared_prefixes
from .rows import Rows, label_places

_TINY = 64  # positions, below which a batch of a fixed shape has nothing to gain
_WORTH_IT = 0.75  # a batch of a fixed shape is changed only if that leaves at most this share of the work
_BLOCK = 128


def unpad(model: nn.Module, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the same batch, marked so that the model runs on its real tokens alone.

    It takes what transformers' collators make: rows padded on either side, or one flattened row. Every entry keeps its
    shape and its values, so any loss gives the result that it gave before. `causal_lm_loss`, `token_logprobs` and
    `sequence_logprobs` see the mark, and pack the examples into one row. A step does this by itself for
    `causal_lm_loss`; for a loss of your own that uses those functions, ask for it:

    ```python
    step = accelerator.make_step(my_loss, model, optimizer, prepare_batch=unpad)
    ```

    Where packing would change the result, as with eager attention, the model runs on rows of a few lengths.
    """
    if (known := _model_for(model, batch)) is None:
        return batch
    inner = _inner(known, batch, keeps_places=True)
    restated = OFFSETS if "segment_offsets" in inner else ()
    widest = min(known.context, known.longest_unaffected_row)
    return Unpadded(batch, Layout(inner, known.unpad_key, known.arguments | {"labels"}, restated, widest))


def for_the_model(model: Model, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """The batch that the model is to run on: the one that `unpad` made of this, if that still holds."""
    layout = layout_of(batch)
    is_for_it = layout is not None and model.inner is not None and layout.made_for == model.unpad_key
    if not (layout and is_for_it and model.inputs(batch).keys() <= layout.basis and fast_paths.use(FastPath.UNPAD)):
        return model.sampled(batch)
    if "to_all" in layout.inner and not (model.can_share_prefixes() and fast_paths.use(FastPath.SHARED_PREFIXES)):
        return model.sampled(batch)
    if fast_paths.current().hides_labels and IS_A_SAMPLE not in layout.inner:  # it was unpadded before the check
        return _inner(model, batch, keeps_places=True, may_share="to_all" in layout.inner)
    return layout.inner


# Our own losses have no use for the rows, whose widths would multiply the shapes. They get the inner batch itself.


def unpad_for_the_loss(model: nn.Module, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """`unpad`, for `causal_lm_loss`."""
    return unpad_keeping(("num_items_in_batch",), model, batch)


def unpad_for_sums(model: nn.Module, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """`unpad`, for a loss of `sequence_logprobs` and of entries that have a value for each example."""
    return unpad_keeping([name for name in batch if name not in OFFSETS], model, batch, keeps_places=True)


def unpad_keeping(
    names: Collection[str], model: nn.Module, batch: Mapping[str, Any], keeps_places: bool = False
) -> Mapping[str, Any]:
    """The inner batch, with these entries as well. One with a value for each token is laid out as they are."""
    if (known := _model_for(model, batch)) is None:
        return batch
    more = {name: batch[name] for name in names if name in batch}
    if not more and layout_of(batch) and (inner := for_the_model(known, batch)) is not batch:
        return inner
    return _inner(known, batch, keeps_places, more)


def _model_for(module: nn.Module, batch: Mapping[str, Any]) -> Model | None:
    """Return the probed model, or `None` if the batch is to stay as it is, as any must that is not plain rows."""
    if not fast_paths.allows(FastPath.UNPAD) or labels_of(batch) is None:
        return None
    if (mask := batch.get("attention_mask")) is not None and mask.shape != batch["labels"].shape:
        return None
    if mask is None and batch.get("position_ids") is None and _has_little_to_gain(batch["input_ids"], batch["labels"]):
        return None
    model = inspect_model(module)
    # A term of the model's own, such as a z-loss, may count the padding or need the mask.
    is_plain = model.capabilities.rule is not None and (model.capabilities.only_labels_count or model.counts_tokens)
    return model if is_plain else None


def _read(batch: Mapping[str, Any], all_labels: Tensor, keeps_tails: bool) -> tuple[Rows, list[str]]:
    """Bring the batch to the host in one read. Returns it, and the names of its token types that are all 0.

    A check hides most labels, and still needs training's layout.
    """
    names = [name for name in ("input_ids", "labels", "attention_mask", "position_ids") if batch.get(name) is not None]
    labels = batch["labels"]
    types = [name for name in TOKEN_TYPES if getattr(batch.get(name), "shape", None) == labels.shape]
    names += types
    given = {**batch, "labels": labels if labels is all_labels else torch.where(labels == IGNORED, all_labels, labels)}
    stacked = torch.stack([given[name].long().expand_as(batch["labels"]) for name in names])
    values = dict(zip(names, stacked.numpy(force=True), strict=True))
    mask = values["attention_mask"] != 0 if "attention_mask" in values else None
    rows = Rows(values["input_ids"], values["labels"], mask, values.get("position_ids"), keeps_tails)
    return rows, [name for name in types if not values[name].any()]


def _has_little_to_gain(ids: Tensor, labels: Tensor) -> bool:
    """Whether to leave a batch with no mask alone. On a GPU it likely has full rows, and is not worth a read."""
    if labels.numel() <= _TINY or not labels.is_cpu:
        return True
    if ids.is_cpu and prefixes.may_be_shared(ids.numpy()):
        return False
    return int(np.count_nonzero(labels.numpy()[:, 1:] != IGNORED)) > _WORTH_IT * labels.numel()


def _inner(
    model: Model,
    batch: Mapping[str, Any],
    keeps_places: bool,
    more: Mapping[str, Any] | None = None,
    may_share: bool = True,
) -> dict[str, Any]:
    """Build the batch that the model runs on. `keeps_places` adds where each token and each example went."""
    fast_paths.use(FastPath.UNPAD)
    sample = model.sampled(batch)
    rows, text_types = _read(sample, batch["labels"], model.counts_tokens)
    own = {name: sample[name] for name in ("labels", IS_A_SAMPLE) if name in sample}
    # Through a view, so that the inner batch does not hold the tensor that holds it.
    result = {**(more or {}), **model.inputs(batch), **own, "input_ids": batch["input_ids"][:]}
    if model.capabilities.ignores_text_types:
        result = {name: value for name, value in result.items() if name not in text_types}
    if "position_ids" in result and not (model.capabilities.separates_documents or rows.is_packed):
        result[IS_UNPACKED] = True  # or the loss would read the positions from the device, to refuse packed rows
    return _without_padding(model, result, rows, keeps_places, may_share)


def _without_padding(
    model: Model, result: dict[str, Any], rows: Rows, keeps_places: bool, may_share: bool
) -> dict[str, Any]:
    ids, inputs, capabilities = result["input_ids"], model.inputs(result), model.capabilities
    has_mask, has_positions = (name in inputs for name in ("attention_mask", "position_ids"))
    others = [name for name in inputs if name not in ("input_ids", "position_ids", *STALE)]
    may_reshape = (
        # An encoder's states may have the length of the tokens by chance.
        all(name in TOKEN_TYPES and is_per_token(inputs[name], ids) for name in others)
        and ids.shape[1] <= model.longest_unaffected_row
        and capabilities.is_causal
        and not model.acts_on_whole_rows
    )
    may_pack = (
        may_reshape
        and model.can_pack()
        and not others  # token types can open a prefix to attention in both directions
        and rows.can_be_packed(model.window < ids.shape[1])
        and (capabilities.keeps_fully_masked or not rows.fully_masked.any())
        and (not capabilities.mixers or (rows.are_padded_on_the_right and inputs.keys().isdisjoint(OFFSETS)))
    )
    if may_pack and may_share and (shared := packed_with_shared_prefixes(model, result, rows, keeps_places)):
        return shared

    places = on_device_of(ids, label_places(rows.labelled))
    as_it_is = {**result, "label_places": places} if len(places) <= _WORTH_IT * ids.numel() else result
    if keeps_places and has_positions and not has_mask:  # or `sequence_logprobs` would read them from the device
        as_it_is = {**as_it_is, "example_ends": on_device_of(ids, np.bincount(rows.examples.ravel()).cumsum())}
    if not (has_mask or has_positions) and rows.kept.mean() > _WORTH_IT:
        return as_it_is
    if has_mask and not has_positions and rows.real.all() and len(ids) > 1 and ids.shape[1] % _BLOCK == 0:
        return {name: value for name, value in as_it_is.items() if name != "attention_mask"}
    if not may_reshape:
        return as_it_is
    if may_pack:
        return packed(model, result, rows, keeps_places)
    is_packed = (has_positions and not has_mask) or not inputs.keys().isdisjoint(OFFSETS)
    # A padding token that sees nothing can be given the mean of its whole row, which more padding would change.
    if is_packed or (rows.fully_masked.any() and not (model.uses_sdpa and capabilities.fully_masked_is_causal)):
        return as_it_is
    return _in_rows(model, result, rows, keeps_places)


def _in_rows(model: Model, batch: dict[str, Any], rows: Rows, keeps_places: bool) -> Ragged:
    """Cut or pad the rows on the right, to a bucket size."""
    ids = batch["input_ids"]
    used = int(np.flatnonzero(rows.kept.any(axis=0)).max(initial=0)) + 1
    size = max(used, int(min(bucket_size(used), model.longest_unaffected_row, model.context)))
    if model.counts_tokens and batch.get("attention_mask") is None:
        batch["attention_mask"] = torch.ones_like(ids)
    if (positions := batch.get("position_ids")) is not None:
        batch["position_ids"] = positions.expand_as(ids)
    result = Ragged(size, batch)
    for name, value in result.items():
        if is_per_token(value, ids):
            padding = (0, 0) * (value.ndim - 2) + (0, size - used)
            result[name] = F.pad(value[:, :used], padding, value=IGNORED if name == "labels" else 0)
    result["label_places"] = on_device_of(
        ids, label_places(np.pad(rows.labelled[:, :used], ((0, 0), (0, size - used))))
    )
    if keeps_places:
        places = np.indices((len(ids), size))
        result["origins"] = on_device_of(ids, (places * (places[1] < used)).reshape(2, -1))
    return result
