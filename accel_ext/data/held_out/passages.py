"""Cut a long text into passages, which can be held out or mixed with others, and join them again."""

import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from accel_ext.data.records.documents import Document, Text


def lines(pieces: Iterable[str], longest: int = 1 << 14) -> Iterator[str]:
    """The same text as lines. One of over `longest` characters comes in parts, which end between words."""
    pattern = re.compile(rf".{{0,{longest}}}(?:\n|\Z)|.{{1,{longest}}}(?= )|.{{{longest}}}")
    text, at = "", 0
    for piece in itertools.chain(pieces, [None]):
        text, at = text[at:] + (piece or ""), 0
        while len(text) - at > (0 if piece is None else longest + 1) and (line := pattern.match(text, at)):
            at = line.end()
            yield line[0]


def passages(text: Text, size: int, whole: int, longest_line: int) -> Iterator[Text]:
    """Yield the text as it is if it has at most `whole` characters, or else in passages of about `size`.

    A line's own content decides whether a passage ends with it, so a copy is cut alike wherever it stands.
    """
    pieces, start = iter(text.pieces), ""
    while len(start) <= whole and (piece := next(pieces, None)) is not None:
        start += piece
    if len(start) <= whole:
        yield replace(text, pieces=[start])
        return
    passage, opens, is_full = "", True, False
    for line in lines(itertools.chain([start], pieces), longest_line):
        if is_full and line.strip():
            yield replace(text, pieces=[passage], opens=opens, closes=False)
            passage, opens, is_full = "", False, False
        passage += line
        is_full |= zlib.crc32(line.strip().encode()) % size < len(line.strip()) or len(passage) > 4 * size
    yield replace(text, pieces=[passage], opens=opens)


def rejoined(documents: Iterable[Document]) -> Iterator[Document]:
    """Make one text of passages that follow each other, since the tokens at a cut would differ."""
    run, unfinished = 0, None

    def run_of(document: Document) -> int:
        nonlocal run, unfinished
        run += not (isinstance(document, Text) and not document.opens and document.place == unfinished)
        unfinished = document.place if isinstance(document, Text) and not document.closes else None
        return run

    return (_joined(group) for _, group in itertools.groupby(documents, run_of))


def _joined(run: Iterator[Any]) -> Document:
    first = next(run)
    if not isinstance(first, Text) or first.closes:
        return first

    def pieces() -> Iterator[str]:
        for passage in itertools.chain([first], run):
            text.closes = passage.closes
            yield from passage.pieces

    text = Text(first.place, pieces(), opens=first.opens)
    return text
