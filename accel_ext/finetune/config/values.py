"""Converters from the text of a flag, or of a YAML value, to an option's value."""

import codecs
import contextlib
import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from accel_ext.data import COLUMN_NAMES

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not re.fullmatch(r"\d+(_\d+)*", text.strip()) or not least <= int(text) <= most:
            raise ArgumentTypeError(f"expected a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return convert


def number(below: float = math.inf, zero: bool = True) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value < below or not (value or zero):
            bounds = ("of 0 or more" if zero else "above 0") + (f" and below {below:g}" if below < math.inf else "")
            raise ArgumentTypeError(f"expected a number {bounds}, such as 0.1 or 1e-4, not {text!r}")
        return value

    return convert


def one_of(*choices: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        word = text.strip().lower()
        # YAML tools write `on`, `off` and `no` back as `true` and `false`.
        for choice in choices:
            if choice == word or (word in _TRUTHS and _TRUTHS.get(choice) is _TRUTHS[word]):
                return choice
        raise ArgumentTypeError(f"expected one of {', '.join(choices)}, not {text!r}")

    convert.choices = choices  # type: ignore[attr-defined]
    return convert


def truth(text: str) -> bool:
    if (word := text.strip().lower()) not in _TRUTHS:
        raise ArgumentTypeError(f"expected true or false, not {text!r}")
    return _TRUTHS[word]


def interval(*words: str) -> Callable[[str], int | str]:
    def convert(text: str) -> int | str:
        for kind in (integer(1), one_of(*words)):
            with contextlib.suppress(ArgumentTypeError):
                return kind(text)
        raise ArgumentTypeError(f"expected a number of updates, or {' or '.join(words)}, not {text!r}")

    return convert


def encoding(text: str) -> str:
    try:
        "".encode(text)  # Unlike the look-up, this refuses codecs such as base64.
    except LookupError:
        raise ArgumentTypeError(f"expected a text encoding such as utf-8, cp1252 or utf-16, not {text!r}") from None
    return codecs.lookup(text).name


def column(text: str) -> str:
    """`NAME=COLUMN`, where `NAME` is a column of one of the known layouts. An empty `COLUMN` ignores that column."""
    name, equals, own = text.partition("=")
    if not equals or name.strip().lower() not in COLUMN_NAMES:
        raise ArgumentTypeError(
            f"expected NAME=COLUMN, such as prompt=question, not {text!r}; NAME is one of {', '.join(COLUMN_NAMES)}"
        )
    if re.search(rf"[,; ]({'|'.join(COLUMN_NAMES)})=", own):
        raise ArgumentTypeError(f"expected one NAME=COLUMN, not {text!r}; give each as a value of its own")
    return f"{name.strip().lower()}={own.strip()}"


def size(text: str) -> int:
    """Bytes. A card that is sold as 40 GB has 40 GiB, less a little, so both spellings mean GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([gm])(?:i?b)?)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ArgumentTypeError(f"expected a size such as 24GiB or 39.39GiB, not {text!r}")
    return int(float(match[1]) * 2 ** (20 if match[2] == "m" else 30))


def json_object(text: str) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return json.dumps(value, sort_keys=True)
    raise ArgumentTypeError(f"expected a JSON object, such as '{{\"num_decay_steps\": 100}}', not {text!r:.200}")


def token(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError(f"expected a token such as '<think>', not {text!r}")
    return text
