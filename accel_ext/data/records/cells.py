"""Read one value of a record as text, a list or a truth, and name the place if it is something else."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from accel_ext.data.errors import DataError

_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER_OR_DATE = re.compile(r"\+?[\d\s.,:/%-]*")


def fold(name: str) -> str:
    return name.strip().casefold()


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # pandas has NaN for any missing value.
    return value is None or (isinstance(value, list | dict) and not value) or (type(value) is str and not value.strip())


def leaves(value: Any) -> Iterator[Any]:
    """Every value in nested lists and objects that is neither."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def holds_text(value: Any) -> bool:
    """A table's cell that holds a number or a date is a string too, but not text."""
    return any(isinstance(leaf, str) and not _NUMBER_OR_DATE.fullmatch(leaf) for leaf in leaves(value))


def as_text(value: Any, place: str, name: str) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise DataError(f"{place}: {name!r} holds {type(value).__name__}, not text; write it as a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"{place}: {name!r} holds half a character, {value[error.start]!a}; remove it") from None
    return value


def as_json_text(value: Any, place: str, name: str) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False), place, name)
    except (TypeError, RecursionError) as error:
        raise DataError(f"{place}: {name!r} cannot be written as JSON ({error}); store it as a JSON string") from None


def as_list(value: Any, place: str, name: str) -> list[Any]:
    return _parsed(value, list, "list", place, name)


def as_object(value: Any, place: str, name: str) -> dict[str, Any]:
    return _parsed(value, dict, "object", place, name)


def _parsed(value: Any, kind: type, noun: str, place: str, name: str) -> Any:
    if isinstance(value, str):  # A CSV cell can hold a list or an object only as JSON.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise DataError(f"{place}: {name!r} is not valid JSON; write it as a JSON {noun}") from None
    if not isinstance(value, kind):
        raise DataError(f"{place}: {name!r} holds {type(value).__name__}; write it as a JSON {noun}")
    return value


def as_weight(value: Any) -> float | None:
    """A number, or a truth as 0 or 1, however the file spells it. None if it is neither."""
    try:
        weight = _TRUTHS[fold(value)] if isinstance(value, str) and fold(value) in _TRUTHS else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return weight if math.isfinite(weight) else None
