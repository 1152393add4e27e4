"""Which columns of a record hold what."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from accel_ext.data.errors import DataError

from .cells import fold, is_blank

Layout = tuple[str, ...]

# The columns that each layout needs, in the order in which they are tried. The last one is what is trained on.
LAYOUTS: tuple[Layout, ...] = (
    ("messages",),
    ("prompt", "completion"),
    ("conversations",),
    ("instruction", "output"),
    ("text",),
    ("input_ids",),
    ("conversation",),
    ("prompt", "chosen"),
    ("instruction", "chosen"),
    ("chosen",),
)
PAIR: Layout = ("chosen", "rejected")
ROW_MARKS = ("label", "weight", "train", "kto_tag")  # Columns that can say not to train on a row.
_OPTIONAL = ("system", "tools", "input", "history", "rejected", "labels", "split", "images", *ROW_MARKS)
_OTHER_NAMES = {
    "chosen": ("preferred_output", "chosen_messages"),
    "rejected": ("non_preferred_output", "rejected_messages"),
    "weight": ("loss_weight", "sample_weight", "loss_scale"),
}
_MESSAGE_KEYS = ("role", "content")
NAMES = tuple(dict.fromkeys([*(name for layout in LAYOUTS for name in layout), *_OPTIONAL, *_MESSAGE_KEYS]))
"""The usual names of columns and message keys. The `columns` argument of a source maps them to the data's own."""


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns. `names` maps a usual name to the data's own, or to "" to ignore that column.

    With `pairs`, every record must be a preference pair, and with `prompts` a prompt. With `training`, rows whose
    `split` is a held-out one are left out.
    """

    text_column: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    pairs: bool = False
    training: bool = False
    prompts: bool = False

    def __post_init__(self) -> None:
        if unknown := [name for name in self.names if name not in NAMES]:
            raise DataError(f"--columns: {unknown[0]!r} is no part of a layout; choose from {', '.join(NAMES)}")

    def fit(self, header: Iterable[str], place: str = "header") -> bool:
        """Whether columns of these names make up a layout."""
        return bool(Cells(place, dict.fromkeys(header), self).layouts())


class Cells:
    """One record, looked up by the usual names of its columns. It remembers which columns were used."""

    def __init__(self, place: str, row: dict[str, Any], columns: Columns) -> None:
        self.place, self.row, self.columns = place, row, columns
        self.used: set[str] = set()
        self._spellings: dict[str, list[str]] = {}
        for name in row:
            self._spellings.setdefault(fold(name), []).append(name)
        for usual, others in _OTHER_NAMES.items():
            for other in filter(self._spellings.__contains__, others):
                if all(is_blank(row[name]) for name in self._spellings.get(usual, ())):
                    self._spellings[usual] = self._spellings[other]

    def layouts(self) -> list[Layout]:
        """The layouts whose columns the record has. Those that the user named come first."""
        if self.columns.prompts:
            return [("prompt",)] if self._wanted("prompt") else []
        if self.columns.pairs:
            return [PAIR] if all(map(self._wanted, PAIR)) else []
        if self.columns.text_column:
            return [("text",)] if self.column("text") is not None else []
        present = {name for name in (*self._spellings, *self.columns.names) if self._wanted(name)}
        found = list(filter(present.issuperset, LAYOUTS))
        named = {name for name, own in self.columns.names.items() if fold(own) in self._spellings}
        return sorted(found, key=lambda layout: -len(named.intersection(layout))) if named else found

    def _wanted(self, name: str) -> str | None:
        if name == "text" and self.columns.text_column:
            return self.columns.text_column if fold(self.columns.text_column) in self._spellings else None
        own = self.columns.names.get(name)
        if own and fold(own) in self._spellings:
            return own
        # A run may mix files that need the mapping with files that have the usual names.
        if own == "" or name not in self._spellings:
            return None
        return None if name in map(fold, self.columns.names.values()) else name

    def column(self, name: str) -> str | None:
        """The record's own spelling of the column that is usually called `name`."""
        if (wanted := self._wanted(name)) is None:
            return None
        spellings = self._spellings[fold(wanted)]
        if wanted not in spellings and len(spellings) > 1:
            raise DataError(
                f"{self.place}: the columns {spellings} look alike; choose one with --text_column or --columns"
            )
        return wanted if wanted in spellings else spellings[0]

    def peek(self, name: str) -> Any:
        return None if (column := self.column(name)) is None else self.row[column]

    def has(self, name: str) -> bool:
        return not is_blank(self.peek(name))

    def take(self, name: str) -> Any:
        if (column := self.column(name)) is not None:
            self.used.add(column)
        return self.peek(name)

    def unused(self) -> dict[str, Any]:
        return {column: value for column, value in self.row.items() if column not in self.used}
