"""Whether the pieces of a message are in the text that a template made of it."""

import re
from typing import Any

from accel_ext.data.records.cells import leaves
from accel_ext.data.records.messages import Message, function_of

_WORD = re.compile("[A-Za-z0-9]+")  # What is left of a text under any kind of escaping.


def has_words(text: str, value: Any) -> bool:
    """Whether the strings and numbers in `value` are in `text`, in whatever way it quotes and escapes them."""
    pieces = (str(leaf) for leaf in leaves(value) if leaf is not None and not isinstance(leaf, bool))
    return all(piece.strip() in text or _has_escaped(text, piece) for piece in pieces)


def has_calls(text: str, message: Message) -> bool:
    """Whether the names and arguments of the message's tool calls are in `text`."""
    functions = map(function_of, message.calls)
    pieces = [[function["name"], [*(given := function.get("arguments", {}))], given] for function in functions]
    return has_words(text, [pieces, message.extra.get("function_calls")])


def _has_escaped(text: str, piece: str) -> bool:
    words = set(_WORD.findall(piece))
    if not words:
        return "\\" in text or "&" in text
    return all(word in text for word in words)


def has_text(text: str, piece: str) -> bool:
    """Whether all of `piece` is in `text`, apart from white space."""
    return piece.strip() in text or "".join(piece.split()) in "".join(text.split())
