"""From a record in any of the usual layouts to a document."""

import json
import re
from typing import Any

from .cells import as_json_text, as_list, as_object, as_text, as_weight, fold, holds_text, is_blank
from .columns import PAIR, ROW_MARKS, Cells, Layout
from .documents import Conversation, Document, Preference, Text
from .errors import DataError
from .messages import Message
from .tally import Notes, Tally
from .token_rows import read_tokens
from .turns import TurnReader

_LISTS_OF_MESSAGES = ("messages", "conversations", "conversation")
_RENDERING_ARGUMENTS = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages", "prompt"),
    *("return_assistant_tokens_mask", "self", "tokenize", "tools"),
}


def to_document(cells: Cells, tally: Tally) -> Document | None:
    """Return what a record holds, or None if that is nothing. `tally` is told of all that is left out."""
    place, layouts = cells.place, cells.layouts()
    # A table that mixes layouts has the columns of all of them in every row.
    filled = [layout for layout in layouts if cells.has(layout[-1])]
    alike = [layout for layout in filled if layout[-1] == filled[0][-1]]
    layout = max(alike, key=lambda layout: cells.has(layout[0]), default=None)
    if layout is None:
        others = [repr(column) for column, value in cells.row.items() if holds_text(value)]
        if others and not layouts:
            tally.note("unknown_rows", place, *others)
        else:
            tally.note("blank_rows", place)
        return None
    if layout == ("text",) and cells.column("text") == cells.column("chosen") and _holds_messages(cells):
        layout = ("prompt", "chosen") if cells.has("prompt") else layout  # Answers alone would lack their questions.
    is_text = layout == ("text",) and not _holds_messages(cells)
    if mark := _marked_bad(cells, is_text):
        tally.note("marked_bad", place, repr(mark))
        return None
    document: Document
    if is_text:
        document = Text(place, [as_text(cells.take("text"), place, str(cells.column("text")))])
    elif layout == ("input_ids",):
        document = read_tokens(cells)
    else:
        document = _conversation(cells, layout)
    if cells.has("chosen") and cells.has("rejected") and cells.column("rejected") not in cells.used:
        cells.take("rejected")
        tally.note("preferences", place, repr(cells.column("rejected")))
    _note_unused(cells, tally)
    return document


def to_pair(cells: Cells, tally: Tally) -> Preference | None:
    """Return both sides of a preference pair, or None if the record holds nothing."""
    place = cells.place
    if not any(map(cells.has, PAIR)):
        others = [repr(column) for column, value in cells.row.items() if holds_text(value)]
        tally.note("not_pairs" if others else "blank_rows", place, *others)
        return None
    if mark := _marked_bad(cells, is_text=False):
        tally.note("marked_bad", place, repr(mark))
        return None
    notes = Notes()
    reader = TurnReader(place, cells.columns.names, notes)
    name, prompt = _prompt_of_pair(cells, reader)
    sides = [reader.turns(_side(cells, side), "assistant", side) for side in PAIR]
    strings = name in ("prompt", "") and _are_strings(cells, ("prompt", *PAIR))
    are_whole = [bool(side) and side[0].role != "assistant" for side in sides]
    raw = strings and not prompt
    if raw:
        prompt, sides = _split_texts(cells, sides)
        notes.add("whole_texts")
    elif not prompt and not any(are_whole):
        raise _no_prompt(cells)
    start = len(prompt)
    if any(are_whole):  # Their prompt is what they share. A side that is only an answer replaces the other's last one.
        whole = sides[are_whole.index(True)]
        if not {message.content for message in prompt} <= {message.content for message in whole}:
            cells.used.discard(str(cells.column(name)))
        sides = [side if is_whole else [*whole[:-1], *side] for side, is_whole in zip(sides, are_whole, strict=True)]
        shorter = min(map(len, sides))
        start = next((at for at in range(shorter) if sides[0][at] != sides[1][at]), shorter - (sides[0] == sides[1]))
    else:
        sides = [[*prompt, *side] for side in sides]
    _note_oddities(cells, [*sides[0], *sides[1]], notes)
    variables = _variables(cells, (name,))
    sides = [_with_system(cells, reader, [*_only_read(side[:start]), *side[start:]]) for side in sides]
    _note_unused(cells, tally)
    return Preference(place, *(Conversation(place, side, variables, strings, notes, raw) for side in sides))


def _prompt_of_pair(cells: Cells, reader: TurnReader) -> tuple[str, list[Message]]:
    """The usual name of the column that holds the prompt, and its messages. Both are empty if there is none."""
    for name in filter(cells.has, _LISTS_OF_MESSAGES):
        messages = TurnReader(cells.place, cells.columns.names, Notes()).messages(cells.peek(name), name)
        if messages and messages[-1].role != "assistant":  # or else it is a copy of the chosen side
            return name, reader.messages(cells.take(name), name)
    if cells.has("prompt"):
        return "prompt", _prompt(cells, reader, "prompt")
    if cells.has("instruction"):
        return "instruction", [*_history(cells, reader), *_prompt(cells, reader, "instruction")]
    if cells.column("prompt") or cells.column("instruction"):  # Its cell is blank. Answers may start alike by chance.
        return "prompt", [Message("user", [])]
    return "", []


def _split_texts(cells: Cells, sides: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Two whole texts, as the words that they start with and what follows in each."""
    texts = [side[0].content for side in sides]
    alike = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    words = re.match(r".*\S(?=\s)", texts[0][:alike], re.DOTALL)
    others = [cell for column, cell in cells.unused().items() if column != cells.column("system")]
    if any(map(holds_text, others)) and cells.columns.names.get("prompt") != "":
        raise _no_prompt(cells, ", or pass --columns prompt= if both sides are whole texts")
    if words is None and all(map(str.strip, texts)):
        raise _no_prompt(cells)
    shared = words[0] if words else ""
    return [Message("user", [shared])], [[Message("assistant", [text[len(shared) :]])] for text in texts]


def _no_prompt(cells: Cells, other_way: str = "") -> DataError:
    return DataError(
        f"{cells.place}: 'chosen' holds an answer, but no column is named prompt; "
        f"choose the question from {list(cells.row)!r:.200} with --columns prompt=NAME{other_way}"
    )


def _note_unused(cells: Cells, tally: Tally) -> None:
    # A list of numbers may be a mask that says what to train on.
    if unused := [name for name, cell in cells.unused().items() if holds_text(cell) or (type(cell) is list and cell)]:
        tally.note("unused_columns", cells.place, *map(repr, unused))


def _note_oddities(cells: Cells, messages: list[Message], notes: Notes) -> None:
    if any(message.is_empty for message in messages):
        notes.add("empty_turn")
    if as_weight(cells.peek("weight")) not in (None, 1):
        notes.add("odd_weight")


def _holds_messages(cells: Cells) -> bool:
    return isinstance(cells.peek("text"), list) or fold(str(cells.column("text"))) in _LISTS_OF_MESSAGES


def _marked_bad(cells: Cells, is_text: bool) -> str | None:
    """The column that says not to train on this row."""
    for name in ROW_MARKS:
        value = cells.peek(name)
        # Beside plain text, a label of 0 is a class, as in data for sentiment.
        if is_text and name == "label" and fold(str(value)) not in ("true", "false"):
            continue
        if (weight := as_weight(value)) is not None and (weight <= 0 or weight == 1):
            cells.take(name)
            if weight <= 0:
                return cells.column(name)
    return None


def _conversation(cells: Cells, layout: Layout) -> Conversation:
    notes = Notes()
    reader = TurnReader(cells.place, cells.columns.names, notes)
    pair = False
    if len(layout) == 1 and layout != ("chosen",):
        messages = reader.messages(cells.take(layout[0]), str(cells.column(layout[0])))
        if cells.has("chosen") and messages and messages[-1].role != "assistant":
            messages = _preferred(cells, reader, messages)
    elif layout[-1] == "chosen":
        messages = _preferred(cells, reader, _prompt(cells, reader, layout[0]) if len(layout) == 2 else [])
        pair = layout[0] == "prompt" and _are_strings(cells, layout)
    else:
        prompt = _prompt(cells, reader, layout[0])
        messages = [*_only_read(prompt), *reader.turns(_side(cells, layout[-1]), "assistant", layout[-1])]
        if layout[0] == "instruction":
            messages = _history(cells, reader) + messages
        pair = layout[0] == "prompt" and _are_strings(cells, layout)
    _note_oddities(cells, messages, notes)
    return Conversation(cells.place, _with_system(cells, reader, messages), _variables(cells, layout), pair, notes)


def _side(cells: Cells, name: str) -> Any:
    """A prompt or an answer. A CSV cell holds messages as JSON, but an answer alone may be JSON meant as text."""
    value = cells.take(name)
    listed = _json_messages(value)
    alone = name == "completion" and not _json_messages(cells.peek("prompt"))
    return listed if listed and not alone else value


def _json_messages(value: Any) -> list[Any] | None:
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return None
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return None
    items = parsed if isinstance(parsed, list) else [parsed]
    keys = [item.keys() if isinstance(item, dict) else set() for item in items]
    return items if all(key & {"role", "from"} and key & {"content", "value", "tool_calls"} for key in keys) else None


def _are_strings(cells: Cells, layout: Layout) -> bool:
    return not any(isinstance(_side(cells, name), list | dict) for name in layout)


def _prompt(cells: Cells, reader: TurnReader, name: str) -> list[Message]:
    if name == "prompt":
        return reader.turns(_side(cells, name), "user", name)
    texts = [as_text(cells.take(name), cells.place, name) for name in ("instruction", "input") if cells.has(name)]
    return [Message("user", ["\n\n".join(texts)])]


def _history(cells: Cells, reader: TurnReader) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a question and its answer."""
    pairs = as_list(cells.take("history"), cells.place, "history") if cells.has("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError(f"{cells.place}: 'history' must be a list of [question, answer] pairs")
    sides = (zip(pair, ("user", "assistant"), strict=True) for pair in pairs)
    return [turn for side in sides for text, role in side for turn in reader.turns(text, role, "history")]


def _only_read(messages: list[Message]) -> list[Message]:
    for message in messages:
        message.trained = False
    return messages


def _preferred(cells: Cells, reader: TurnReader, prompt: list[Message]) -> list[Message]:
    """The prompt and the chosen answer of a preference pair."""
    chosen = reader.turns(_side(cells, "chosen"), "assistant", "chosen")
    if not chosen or chosen[0].role == "assistant":
        if not prompt:
            raise _no_prompt(cells)
        return [*_only_read(prompt), *chosen]
    # Here `chosen` is the whole conversation. Its prompt is what it shares with `rejected`, or all but the last reply.
    if not {message.content for message in prompt} <= {message.content for message in chosen}:
        cells.used.discard(str(cells.column("prompt")))
    start = len(chosen) - 1
    if isinstance(rejected := _json_messages(cells.peek("rejected")) or cells.peek("rejected"), list) and rejected:
        others = TurnReader(cells.place, cells.columns.names, Notes()).messages(rejected, "rejected")
        start = next((at for at, (a, b) in enumerate(zip(chosen, others, strict=False)) if a != b), start)
    return [*_only_read(chosen[:start]), *chosen[start:]]


def _with_system(cells: Cells, reader: TurnReader, messages: list[Message]) -> list[Message]:
    if not cells.has("system"):
        return messages
    if messages and messages[0].role == "system":  # The column is then told as unused, unless it says the same.
        if messages[0].content == cells.peek("system"):
            cells.take("system")
        return messages
    return [*reader.turns(cells.take("system"), "system", "system"), *messages]


def _variables(cells: Cells, layout: Layout) -> dict[str, Any]:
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
