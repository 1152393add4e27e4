"""The parts that records of several layouts have: a prompt, an answer, a system message, tools and marks."""

import json
import re
from typing import Any

from accel_ext.data.errors import DataError
from accel_ext.data.read.files import is_held_out
from accel_ext.data.tally import Notes, Tally

from .cells import as_json_text, as_list, as_object, as_text, as_weight, fold, holds_text, is_blank
from .columns import ROW_MARKS, Cells, Layout
from .marks import refuse_unread
from .messages import Message
from .turns import TurnReader

LISTS_OF_MESSAGES = ("messages", "conversations", "conversation")
_TEXT_PARTS = re.compile(r'\[\s*\{\s*"(text|type)"\s*:.*\}\s*\]', re.DOTALL)
_RENDERING_ARGUMENTS = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages", "prompt"),
    *("return_assistant_tokens_mask", "self", "tokenize", "tools"),
}


def take_side(cells: Cells, name: str) -> Any:
    """A prompt or an answer. A CSV cell holds messages as JSON, but an answer alone may be JSON meant as text."""
    value = cells.take(name)
    listed = json_messages(value)
    alone = name == "completion" and not json_messages(cells.peek("prompt"))
    return listed if listed and not alone else value


def json_messages(value: Any) -> list[Any] | None:
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return None
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return None
    items = parsed if isinstance(parsed, list) else [parsed]
    keys = [item.keys() if isinstance(item, dict) else set() for item in items]
    return items if all(key & {"role", "from"} and key & {"content", "value", "tool_calls"} for key in keys) else None


def are_strings(cells: Cells, layout: Layout) -> bool:
    return not any(isinstance(take_side(cells, name), list | dict) for name in layout)


def take_prompt(cells: Cells, reader: TurnReader, name: str) -> list[Message]:
    if name == "prompt":
        return reader.turns(take_side(cells, name), "user", name)
    texts = [as_text(cells.take(name), cells.place, name) for name in ("instruction", "input") if cells.has(name)]
    return [Message("user", ["\n\n".join(texts)])]


def take_history(cells: Cells, reader: TurnReader) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a question and its answer."""
    pairs = as_list(cells.take("history"), cells.place, "history") if cells.has("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError(f"{cells.place}: 'history' must be a list of [question, answer] pairs")
    sides = (zip(pair, ("user", "assistant"), strict=True) for pair in pairs)
    return [turn for side in sides for text, role in side for turn in reader.turns(text, role, "history")]


def only_read(messages: list[Message]) -> list[Message]:
    for message in messages:
        message.trained = False
    return messages


def with_system(cells: Cells, reader: TurnReader, messages: list[Message]) -> list[Message]:
    if not cells.has("system"):
        return messages
    if messages and messages[0].role == "system":  # The column is then told as unused, unless it says the same.
        if messages[0].content == cells.peek("system"):
            cells.take("system")
        return messages
    system = cells.take("system")
    if isinstance(system, str) and _TEXT_PARTS.fullmatch(system):  # in a CSV cell
        system = as_list(system, cells.place, "system")
    if isinstance(system, list) and all(isinstance(part, dict) and "text" in part for part in system):
        system = {"role": "system", "content": system}  # Bedrock and Anthropic list its parts.
    return [*reader.turns(system, "system", "system"), *messages]


def unwrapped(row: dict[str, Any], place: str) -> dict[str, Any]:
    """Flatten one of OpenAI's pairs, which have the prompt and its tools inside `input`."""
    inner = row.get("input")
    if "preferred_output" not in row or not (isinstance(inner, dict) or str(inner).startswith("{")):
        return row
    inner = as_object(inner, place, "input")
    outer = {name: value for name, value in row.items() if name != "input"}
    return outer | {"prompt" if name == "messages" else name: value for name, value in inner.items()}


def take_variables(cells: Cells, layout: Layout) -> dict[str, Any]:
    """What the chat template takes beside the messages."""
    variables: dict[str, Any] = {}
    if cells.has("chat_template_kwargs"):
        variables |= as_object(cells.take("chat_template_kwargs"), cells.place, "chat_template_kwargs")
        if taken := sorted(variables.keys() & _RENDERING_ARGUMENTS):
            raise DataError(f"{cells.place}: 'chat_template_kwargs' cannot set {taken[0]!r}; remove it")
    for name in ("functions", "tools"):
        if cells.has(name):
            tools = [as_object(tool, cells.place, name) for tool in as_list(cells.take(name), cells.place, name)]
            if name == "functions" or layout == ("conversations",):  # These list functions without OpenAI's wrapper.
                tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
            variables["tools"] = tools
    as_json_text(variables, cells.place, "tools")
    return {name: value for name, value in variables.items() if not is_blank(value)}


def is_left_out(cells: Cells, is_text: bool, tally: Tally) -> bool:
    """Whether a column says not to train on this row."""
    if cells.columns.training and isinstance(split := cells.peek("split"), str) and is_held_out(split):
        tally.note("marked_held_out", cells.place, repr(split))
        return True
    for name in ROW_MARKS:
        value = cells.peek(name)
        # Beside plain text, a label of 0 is a class, as in data for sentiment.
        if is_text and name == "label" and fold(str(value)) not in ("true", "false"):
            continue
        weight = as_weight(value)
        if name == "label" and weight is not None:
            _refuse_classes(cells, weight, tally)
        if weight is not None and (weight <= 0 or weight == 1):
            cells.take(name)
            if weight <= 0:
                tally.note("marked_bad", cells.place, repr(cells.column(name)))
                return True
    return False


def _refuse_classes(cells: Cells, label: float, tally: Tally) -> None:
    """Raise once the labels include both 0 and a number above 1. They are then classes or ratings, and no marks."""
    if label == 0 or label > 1:
        tally.note("label_of_0" if label == 0 else "label_above_1", cells.place)
    if tally.counts.keys() >= {"label_of_0", "label_above_1"}:
        raise DataError(
            f"{cells.place}: {cells.column('label')!r} holds classes or ratings, and a label of 0 would leave its row "
            "out; pass --columns label= to train on every row"
        )


def note_oddities(messages: list[Message], notes: Notes) -> None:
    if any(message.is_empty for message in messages):
        notes.add("empty_turn")


def note_unused(cells: Cells, tally: Tally) -> None:
    refuse_unread(cells)
    cells.take("schemaversion")
    # A list of numbers may be a mask that says what to train on.
    if unused := [name for name, cell in cells.unused().items() if holds_text(cell) or (type(cell) is list and cell)]:
        tally.note("unused_columns", cells.place, *map(repr, unused))


def no_prompt(cells: Cells, other_way: str = "") -> DataError:
    return DataError(
        f"{cells.place}: 'chosen' holds an answer, but no column is named prompt; "
        f"choose the question from {list(cells.row)!r:.200} with --columns prompt=NAME{other_way}"
    )
