"""From a record of preference data to its two conversations."""

import re
from typing import Any

from accel_ext.data.errors import DataError
from accel_ext.data.tally import Notes, Tally

from . import parts
from .cells import holds_text
from .columns import PAIR, Cells
from .documents import Conversation, Preference
from .messages import Message
from .turns import TurnReader

Turns = list[Message]
# What `to_csv` of pandas and of `datasets` makes of a list of messages.
_PRINTED_MESSAGES = re.compile(r"\s*\[?\{(?=.*'(role|from)': ')(?=.*'(content|value)': )'.*\}\]?\s*", re.DOTALL)


def to_pair(cells: Cells, tally: Tally) -> Preference | None:
    """Return both sides of a preference pair, or None if the record holds nothing."""
    place = cells.place
    if not any(map(cells.has, PAIR)):
        others = [repr(column) for column, value in cells.row.items() if holds_text(value)]
        tally.note("not_pairs" if others else "blank_rows", place, *others)
        return None
    if parts.is_left_out(cells, False, tally):
        return None
    if not all(map(cells.has, PAIR)):
        tally.note("one_sided", place)
        return None
    if all(_is_printed(cells.peek(side)) for side in PAIR) or _is_printed(cells.peek("prompt")):
        raise DataError(
            f"{place}: holds messages as Python prints them, which is not JSON; save the data with to_json or "
            "to_parquet, or if this is meant as text, make it the content of a message"
        )
    notes = Notes()
    reader = TurnReader(place, cells.columns, notes)
    sides = [reader.turns(parts.take_side(cells, side), "assistant", side) for side in PAIR]
    name, prompt = _prompt_of(cells, reader, is_needed=not any(map(_opens, sides)))
    strings = name in ("prompt", "") and parts.are_strings(cells, ("prompt", *PAIR))
    are_whole = [_opens(side) or _open_with_greeting(sides, prompt) for side in sides]
    if raw := strings and not prompt:
        prompt, sides = _split_texts(cells, sides)
        notes.add("whole_texts")
    if any(are_whole):
        if not _is_within(prompt, sides[are_whole.index(True)]):
            cells.used.discard(str(cells.column(name)))
        prompt, sides = _split_conversations(sides, are_whole)
    elif not prompt:
        raise parts.no_prompt(cells)
    parts.note_oddities([*prompt, *sides[0], *sides[1]], notes)
    variables = parts.take_variables(cells, (name,))
    sides = [parts.with_system(cells, reader, [*parts.only_read(prompt), *side]) for side in sides]
    parts.note_unused(cells, tally)
    return Preference(place, *(Conversation(place, side, variables, strings, notes, raw) for side in sides))


def _is_printed(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_PRINTED_MESSAGES.fullmatch(cell))


def _prompt_of(cells: Cells, reader: TurnReader, is_needed: bool) -> tuple[str, Turns]:
    """The usual name of the column that holds the prompt, and its messages. Both are empty if there is none."""
    for name in filter(cells.has, parts.LISTS_OF_MESSAGES):
        try:
            messages = TurnReader(cells.place, cells.columns, Notes()).messages(cells.peek(name), name)
        except DataError:
            if is_needed:
                raise
            continue  # Beside whole conversations it is only one more column, and is told as unused.
        if messages and messages[-1].role != "assistant":  # or else it is a copy of the chosen side
            return name, reader.messages(cells.take(name), name)
    if cells.has("prompt"):
        return "prompt", parts.take_prompt(cells, reader, "prompt")
    if cells.has("instruction"):
        return "instruction", [*parts.take_history(cells, reader), *parts.take_prompt(cells, reader, "instruction")]
    if cells.column("prompt") or cells.column("instruction"):  # Its cell is blank. Answers may start alike by chance.
        return "prompt", [Message("user", [])]
    return "", []


def _opens(side: Turns) -> bool:
    """Whether the side starts a conversation, and does not go on from a prompt."""
    return bool(side) and side[0].role not in ("assistant", "tool")


def _open_with_greeting(sides: list[Turns], prompt: Turns) -> bool:
    """Whether both sides are whole conversations in which the assistant speaks first."""
    start = sides[0][:2]
    is_shared = [message.role for message in start] == ["assistant", "user"] and start == sides[1][:2]
    return is_shared and _is_within(prompt, sides[0])


def _is_within(prompt: Turns, side: Turns) -> bool:
    said = {message.content.strip() for message in side}
    return all(message.is_empty or message.content.strip() in said for message in prompt)


def _split_conversations(sides: list[Turns], are_whole: list[bool]) -> tuple[Turns, list[Turns]]:
    """The messages that both start with, and what follows in each. A mere answer replaces the other's last one."""
    whole = sides[are_whole.index(True)]
    sides = [side if is_whole else [*whole[:-1], *side] for side, is_whole in zip(sides, are_whole, strict=True)]
    shorter = min(map(len, sides))
    start = next((at for at in range(shorter) if sides[0][at] != sides[1][at]), shorter - (sides[0] == sides[1]))
    return sides[0][:start], [side[start:] for side in sides]


def _split_texts(cells: Cells, sides: list[Turns]) -> tuple[Turns, list[Turns]]:
    """Two whole texts, as the words that they start with and what follows in each."""
    texts = [side[0].content for side in sides]
    alike = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    words = re.match(r".*\S(?=\s)", texts[0][:alike], re.DOTALL)
    others = [cell for column, cell in cells.unused().items() if column != cells.column("system")]
    if any(map(holds_text, others)) and cells.columns.names.get("prompt") != "":
        raise parts.no_prompt(cells, ", or pass --columns prompt= if both sides are whole texts")
    if words is None:
        raise parts.no_prompt(cells)
    return [Message("user", [words[0]])], [[Message("assistant", [text[words.end() :]])] for text in texts]
