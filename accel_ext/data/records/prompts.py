"""From a record to a prompt whose completions a reward function will score."""

import json

from accel_ext.data.errors import DataError
from accel_ext.data.read.files import is_held_out
from accel_ext.data.tally import Notes, Tally

from .columns import Cells
from .documents import Prompt
from .turns import TurnReader


def to_prompt(cells: Cells, tally: Tally) -> Prompt | None:
    """A string stays text, as in TRL, and a list is a conversation. The other columns are kept as they are."""
    place, split = cells.place, cells.peek("split")
    if not cells.has("prompt"):
        tally.note("blank_rows", place)
        return None
    if cells.columns.training and isinstance(split, str) and is_held_out(split):
        tally.note("marked_held_out", place, repr(split))
        return None
    given = cells.peek("prompt")
    messages = None if isinstance(given, str) else TurnReader(place, cells.columns, Notes()).messages(given, "prompt")
    row = {name: value for name, value in cells.row.items() if name != cells.column("prompt")} | {"prompt": given}
    try:
        return Prompt(place, given if messages is None else messages, json.dumps(row))
    except (TypeError, ValueError) as error:
        raise DataError(f"{place}: has a value that is not text, a number or a list of those ({error})") from error
