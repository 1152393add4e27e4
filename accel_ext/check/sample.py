"""Choosing the few labels on which the check compares a language model.

The fast path runs the whole batch with the other labels hidden, so it has the shapes and the kernels of training. The
plain model runs only the tokens that those labels depend on, so its logits and activations stay small.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

IGNORED = -100
_EXAMPLES = 2  # so that one of them has another before it, from which attention could leak
_TOKENS = (32, 128)  # of each example: the fewest and the most
_SHARE = 8  # each has at most this fraction of the batch's tokens, as plain tokens take more memory
# A flattening collator's description of its row. If the batch has `position_ids`, they say the same.
OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def labels_of(batch: Any) -> Tensor | None:
    """The labels, if this is a batch of rows of tokens whose structure its mask and its positions tell."""
    if not isinstance(batch, Mapping) or "label_places" in batch:
        return None
    telling = ("shift_labels", "is_causal", *(OFFSETS if batch.get("position_ids") is None else ()))
    if any(batch.get(name) is not None for name in telling):
        return None
    ids, labels = batch.get("input_ids"), batch.get("labels")
    if not (
        isinstance(ids, Tensor) and isinstance(labels, Tensor) and ids.ndim == 2 and not labels.is_floating_point()
    ):
        return None
    others = (batch.get(name) for name in ("attention_mask", "position_ids"))
    fits = all(x is None or getattr(x, "shape", None) in (ids.shape, (1, ids.shape[1])) for x in others)
    return labels if fits and labels.shape == ids.shape and labels.numel() else None


def _places(batch: Mapping[str, Any]) -> Tensor:
    """On the host: how far each token is from the start of its example, which is its row or its packed document."""
    columns = torch.arange(batch["labels"].shape[1], device="cpu").expand(batch["labels"].shape)
    if batch.get("position_ids") is None or batch.get("attention_mask") is not None:
        return columns
    positions = batch["position_ids"].cpu().expand_as(columns)
    starts = positions.diff(dim=1, prepend=positions[:, :1]) != 1
    return columns - (columns * starts).cummax(dim=1).values


def with_few_labels(batch: Any) -> Any:
    """A copy of the batch with labels only near the start of two examples. A small batch is returned as it is."""
    given = labels_of(batch)
    if given is None or given.numel() <= _TOKENS[0]:
        return batch
    labels, places = given.cpu().long(), _places(batch)
    length = min(max(labels.numel() // _SHARE, _TOKENS[0]), _TOKENS[1])
    examples = (places == 0).flatten().cumsum(dim=0).view_as(places)
    mask = batch.get("attention_mask")
    real = torch.ones_like(labels, dtype=torch.bool) if mask is None else mask.cpu() != 0
    # What padding predicts can depend on the length of its row.
    early = (places > 0) & (places < length) & real & real.roll(1, 1)
    has_labels = torch.isin(examples, examples[labels != IGNORED])
    late = has_labels & ~torch.isin(examples, examples[early & (labels != IGNORED)])
    if len(examples[has_labels & ~late].unique()) < _EXAMPLES:  # so the tokens of a long prompt serve as labels
        labels = torch.where(late, batch["input_ids"].cpu(), labels)
    counted = early & (labels != IGNORED)
    counts = torch.bincount(examples[counted], minlength=_EXAMPLES)
    chosen = torch.isin(examples, counts.argsort(stable=True)[-_EXAMPLES:])
    labels = labels.masked_fill(~(chosen & counted), IGNORED)
    return {**batch, "labels": labels.to(given.device, given.dtype if given.is_signed() else None)}


def needed_tokens(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The rows and the columns on which a causal model's loss depends, as an index for `[rows, tokens]`."""
    labelled, places = batch["labels"].cpu().long() != IGNORED, _places(batch)
    labelled[:, 0] = False
    if not labelled.any():
        labelled[0, min(1, labelled.shape[1] - 1)] = True
    rows = labelled.any(dim=1).nonzero()
    if bool((places[:, 1:] > 0).all()):
        return rows, torch.arange(int(labelled.nonzero()[:, 1].max()) + 1, device="cpu").expand(len(rows), -1)
    # Of packed rows, each keeps the starts of its labelled documents. Others fill it up to the common length.
    needed = torch.zeros_like(labelled)
    for row, column in labelled.nonzero().tolist():
        needed[row, column - 1 - int(places[row, column - 1]) : column + 1] = True
    needed = needed[rows[:, 0]]
    spare = (~needed).cumsum(dim=1) <= needed.sum(dim=1).max() - needed.sum(dim=1, keepdim=True)
    return rows, (needed | spare).nonzero()[:, 1].view(len(rows), -1)


def cut(batch: Mapping[str, Any], index: tuple[Tensor, Tensor]) -> dict[str, Any]:
    """The batch with each entry that has a value for every token cut down to `index`."""
    shape = batch["labels"].shape

    def taken(name: str, value: Any) -> Any:
        if name in ("position_ids", "attention_mask") and value is not None:
            value = value.expand(shape)
        return value[index] if isinstance(value, Tensor) and value.shape[:2] == shape else value

    return {name: taken(name, value) for name, value in batch.items() if name not in OFFSETS[:-1]}
