"""Refuse a record whose unread keys would change what is learned: weights, masks and pictures."""

import re
from typing import Any

from accel_ext.data.errors import DataError

from .cells import as_weight, fold, is_blank, leaves
from .columns import Cells

_MARK = re.compile(
    r"(?!attention_mask|special_tokens_mask)(.*[ _-])?(loss|weights?|masks?|masked|train|training|trainable)"
    r"|(loss|mask|train_on|train_detail)(_.*)?|seq_lengths|shift_labels"
)
_MEDIA = re.compile(
    r"(.*[ _-])?(image|img|picture|photo|audio|video)s?([ _-]?(url|path|file|bytes|base64|data|\d+)s?)?|pixel_values"
)
_MEDIA_FILE = re.compile(r"data:(image|audio|video)/|\S+\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|mp4)\Z", re.I)


def is_mark(name: str, value: Any) -> bool:
    """Whether a key says how much, or which part, of a record to train on."""
    if not _MARK.fullmatch(fold(name)) or is_blank(value):
        return False
    return as_weight(value) is not None or isinstance(value, list | dict) or str(value).startswith("[")


def names_media(name: str, value: Any) -> bool:
    """Whether a key is named for pictures or sound, and holds more than a count."""
    is_named = bool(_MEDIA.fullmatch(fold(name)))
    return is_named and as_weight(value) is None and value != "[]" and not all(map(is_blank, leaves(value)))


def _holds_media(value: Any) -> bool:
    """The name of such a file, or its contents as Parquet stores them and as `datasets` decodes them."""
    if isinstance(value, list):
        return any(map(_holds_media, value))
    if isinstance(value, str):
        return bool(_MEDIA_FILE.match(value))
    return (
        isinstance(value.get("bytes"), bytes)
        if isinstance(value, dict)
        else type(value).__module__.startswith(("PIL", "torchcodec"))
    )


def refuse_unread(cells: Cells) -> None:
    """Call this once the record has been read."""
    ignored = {name for name, own in cells.columns.names.items() if not own}
    for column, value in cells.unused().items():
        if fold(column) in ignored:
            continue
        if "images" not in ignored and (names_media(column, value) or _holds_media(value)):
            raise DataError(
                f"{cells.place}: {column!r} holds images or sound, but only text is trained on; remove such rows, "
                "or pass --columns images= if the text stands without them"
            )
        if "weight" not in ignored and (is_mark(column, value) or _divides_tokens(fold(column), value)):
            raise DataError(
                f"{cells.place}: {column!r} is {value!r:.40}, which cannot be honoured: a row is trained on once or "
                "left out; write a 'weight' of 1 or 0, or pass --columns weight= to ignore such columns"
            )


def _divides_tokens(name: str, value: Any) -> bool:
    """Labels that leave tokens out, or positions that start again."""
    if not isinstance(value, list):
        return False
    return (name == "labels" and -100 in value) or (name == "position_ids" and value.count(1) > 1)
