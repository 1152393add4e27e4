"""Reasoning that is written between tags, as in `<think>...</think>`."""

import re
from typing import NamedTuple

_NAME = r"[\w:]{0,16}(?:think|thought|reason)\w{0,16}"
_CLOSING = re.compile(rf"</({_NAME})>")
_LEFT_OPEN = re.compile(rf"<({_NAME})>(\s*)\Z")
_JUST_CLOSED = re.compile(rf"(</{_NAME}>)\s*\Z")
_TAIL = 64  # Characters at the end of a prompt in which such a tag can stand.


class Inline(NamedTuple):
    """A reply's content, cut up. Joined, the fields are the content again."""

    opening: str
    thought: str
    closing: str
    answer: str


def inline_reasoning(content: str) -> Inline | None:
    """Cut up content that starts with reasoning. The opening tag is missing if it was the end of the prompt."""
    if not (closing := _CLOSING.search(content)):
        return None
    before, tag, thought = content[: closing.start()].partition(f"<{closing[1]}>")
    if tag and before.strip():
        return None
    opening, thought = (before + tag, thought) if tag else ("", before)
    return Inline(opening, thought, closing[0], content[closing.end() :])


def left_open(prompt: str) -> tuple[str, str, str] | None:
    """If the prompt ends by opening the reasoning: the opening tag, the white space after it, and the closing tag."""
    found = _LEFT_OPEN.search(prompt[-_TAIL:])
    return (f"<{found[1]}>", found[2], f"</{found[1]}>") if found else None


def just_closed(prompt: str) -> str | None:
    """The closing tag, if the prompt ends by closing the reasoning."""
    found = _JUST_CLOSED.search(prompt[-_TAIL:])
    return found[1] if found else None


def without_tags(text: str) -> str:
    return re.sub(rf"</?{_NAME}>", "", text)
