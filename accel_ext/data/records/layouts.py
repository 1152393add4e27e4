"""From a record in any of the usual layouts to a document."""

from accel_ext.data.tally import Notes, Tally

from . import parts
from .cells import as_text, fold, holds_text
from .columns import Cells, Layout
from .documents import Conversation, Document, Text
from .messages import Message
from .token_rows import read_tokens
from .turns import TurnReader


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
    if parts.is_left_out(cells, is_text, tally):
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
    parts.note_unused(cells, tally)
    return document


def _holds_messages(cells: Cells) -> bool:
    return isinstance(cells.peek("text"), list) or fold(str(cells.column("text"))) in parts.LISTS_OF_MESSAGES


def _conversation(cells: Cells, layout: Layout) -> Conversation:
    notes = Notes()
    reader = TurnReader(cells.place, cells.columns, notes)
    pair = False
    if len(layout) == 1 and layout != ("chosen",):
        messages = reader.messages(cells.take(layout[0]), str(cells.column(layout[0])))
        if cells.has("chosen") and messages and messages[-1].role != "assistant":
            messages = _preferred(cells, reader, messages)
    elif layout[-1] == "chosen":
        messages = _preferred(cells, reader, parts.take_prompt(cells, reader, layout[0]) if len(layout) == 2 else [])
        pair = layout[0] == "prompt" and parts.are_strings(cells, layout)
    else:
        prompt = parts.only_read(parts.take_prompt(cells, reader, layout[0]))
        messages = [*prompt, *reader.turns(parts.take_side(cells, layout[-1]), "assistant", layout[-1])]
        if layout[0] == "instruction":
            messages = parts.take_history(cells, reader) + messages
        pair = layout[0] == "prompt" and parts.are_strings(cells, layout)
    parts.note_oddities(messages, notes)
    messages = parts.with_system(cells, reader, messages)
    return Conversation(cells.place, messages, parts.take_variables(cells, layout), pair, notes)


def _preferred(cells: Cells, reader: TurnReader, prompt: list[Message]) -> list[Message]:
    """The prompt and the chosen answer of a preference pair."""
    chosen = reader.turns(parts.take_side(cells, "chosen"), "assistant", "chosen")
    if not chosen or chosen[0].role == "assistant":
        if not prompt:
            raise parts.no_prompt(cells)
        return [*parts.only_read(prompt), *chosen]
    # Here `chosen` is the whole conversation. Its prompt is what it shares with `rejected`, or all but the last reply.
    if not {message.content for message in prompt} <= {message.content for message in chosen}:
        cells.used.discard(str(cells.column("prompt")))
    start = len(chosen) - 1
    if isinstance(rejected := parts.json_messages(cells.peek("rejected")) or cells.peek("rejected"), list) and rejected:
        others = TurnReader(cells.place, cells.columns, Notes()).messages(rejected, "rejected")
        start = next((at for at, (a, b) in enumerate(zip(chosen, others, strict=False)) if a != b), start)
    return [*parts.only_read(chosen[:start]), *chosen[start:]]
