"""Read a record that is already tokenised."""

import numpy as np

from accel_ext.data.errors import DataError

from .cells import as_list
from .columns import Cells
from .documents import Tokens

_IGNORED = -100
_LABEL_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def read_tokens(cells: Cells) -> Tokens:
    """Read a tokenised record. Every token is a label unless `labels` or a mask says otherwise. Padding is removed."""
    ids = _integers(cells, "input_ids")
    trained = np.ones(len(ids), dtype=bool)
    if cells.has("labels"):
        labels = _integers(cells, "labels", len(ids))
        trained = labels != _IGNORED
        if len(wrong := np.flatnonzero(trained & (labels != ids))):
            raise DataError(
                f"{cells.place}: label {labels[wrong[0]]} stands beside token {ids[wrong[0]]}; "
                f"each label must be its own token or {_IGNORED}, since the loss shifts them itself"
            )
    for name in filter(cells.has, _LABEL_MASKS):
        trained &= _integers(cells, name, len(ids)) != 0
    real = _integers(cells, "attention_mask", len(ids)) != 0 if cells.has("attention_mask") else slice(None)
    return Tokens(cells.place, ids[real], trained[real])


def _integers(cells: Cells, name: str, length: int | None = None) -> np.ndarray:
    items = as_list(cells.take(name), cells.place, name)
    kinds = (int, float, bool) if "mask" in name else (int, float)
    if wrong := [item for item in items if type(item) not in kinds or not abs(item) < 2**53 or item % 1]:
        raise DataError(f"{cells.place}: {name!r} holds {wrong[0]!r:.40}; write it as a flat list of whole numbers")
    if length is not None and len(items) != length:
        raise DataError(f"{cells.place}: {name!r} has {len(items)} entries for {length} tokens; make them equally long")
    return np.array(items, dtype=np.int64)
