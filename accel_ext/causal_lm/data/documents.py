"""What a record holds: plain text, or a conversation."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .errors import DataError

Message = dict[str, Any]

_LAYOUTS = (("messages",), ("prompt", "completion"), ("text",))


@dataclass
class Text:
    """One document. A text file comes in pieces, so that it never has to fit in memory."""

    place: str
    pieces: Iterable[str]


@dataclass
class Conversation:
    """Messages, of which the assistant's are trained on from `first_trained` onwards."""

    place: str
    messages: list[Message]
    first_trained: int = 0
    tools: list[Any] | None = None
    needs_template: bool = True


Document = Text | Conversation


def find_columns(names: Iterable[str], text_column: str | None, place: str = "header") -> tuple[str, ...]:
    """Return the columns to train on, as the data spells them. Empty if there are none."""
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(_fold(name), []).append(name)
    for layout in [(text_column,)] if text_column else _LAYOUTS:
        if all(_fold(wanted) in spellings for wanted in layout):
            return tuple(_spelling(wanted, spellings[_fold(wanted)], place) for wanted in layout)
    return ()


def _fold(name: str) -> str:
    return name.strip().casefold()


def _spelling(wanted: str, spellings: list[str], place: str) -> str:
    if wanted in spellings:
        return wanted
    if len(spellings) > 1:
        raise DataError(f"{place}: the columns {spellings} look alike; choose one with --text_column")
    return spellings[0]


def to_document(place: str, row: dict[str, Any], columns: tuple[str, ...]) -> Document | None:
    """Return what `row` holds in `columns`, or None if that is nothing."""
    *prompts, last = (row[column] for column in columns)
    if last is None or last == [] or (isinstance(last, str) and not last.strip()):
        return None
    if not prompts and not isinstance(last, list) and _fold(columns[0]) != "messages":
        return Text(place, [_text(last, place, columns[0])])
    tools = _listed(row["tools"], place, "tools") if row.get("tools") else None
    if not prompts:
        messages = [_message(item, place) for item in _listed(last, place, columns[0])]
        return Conversation(place, messages, tools=tools)
    prompt, completion = _turns(prompts[0], "user", place), _turns(last, "assistant", place)
    needs_template = isinstance(prompts[0], list) or isinstance(last, list)
    return Conversation(place, prompt + completion, len(prompt), tools, needs_template)


def _text(value: Any, place: str, name: str) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise DataError(f"{place}: {name!r} holds {type(value).__name__}, not text; write it as a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"{place}: {name!r} holds half a character, {value[error.start]!a}; remove it") from None
    return value


def _listed(value: Any, place: str, name: str) -> list[Any]:
    if isinstance(value, str):  # A CSV cell can hold a list only as JSON.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise DataError(f"{place}: {name!r} is not valid JSON; write it as a JSON list of objects") from None
    if not isinstance(value, list):
        raise DataError(f"{place}: {name!r} holds {type(value).__name__}; write it as a list of objects")
    return value


def _turns(value: Any, role: str, place: str) -> list[Message]:
    items = value if isinstance(value, list) else [{"role": role, "content": value}]
    return [_message(item, place) for item in items]


def _message(item: Any, place: str) -> Message:
    if (
        not isinstance(item, dict)
        or not isinstance(item.get("role"), str)
        or not item.keys() & {"content", "tool_calls"}
    ):
        raise DataError(f'{place}: each message needs a "role" and a "content", but one is {item!r:.80}')
    content = "" if item.get("content") is None else item["content"]
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise DataError(f"{place}: a message has a part that is not text; remove it")
        content = "".join(part["text"] for part in content)
    # Arrow gives every message the keys of all the others, as nulls, and templates test for keys.
    present = {key: value for key, value in item.items() if value is not None}
    return present | {"role": _fold(item["role"]), "content": _text(content, place, "content")}
