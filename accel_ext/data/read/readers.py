"""Read local files a piece at a time, with no type inference: a cell that says `None` or `007` is that text."""

import codecs
import csv
import gzip
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from accel_ext.data.errors import DataError
from accel_ext.errors import brief

from .files import format_of, is_gzipped

MAX_RECORD_CHARS = 32_000_000
_READ_CHARS = 1 << 16
_HEADER_SEARCH_LINES = 20
_DELIMITERS = ",;\t|"

# Where a record stands, as an error message names it, and its cells by column.
Record = tuple[str, dict[str, Any]]


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """Yield the text of a file in pieces, with every kind of line end as a newline."""
    with _opened(path, encoding) as stream:
        while piece := stream.read(_READ_CHARS):
            yield _without_nul(piece, path)


def read_records(path: Path, encoding: str, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    """Yield the records of a JSON, CSV, TSV or Parquet file. `is_header` knows a table's header by its names."""
    kind = format_of(path)
    with _opened(path, None if kind == "parquet" else encoding) as stream:
        if kind == "parquet":
            yield from _parquet_records(stream, path)
        elif kind == "json":
            yield from _json_records(stream, path)
        else:
            yield from _table_records(stream, path, is_header)


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[IO[Any]]:
    opener: Callable[..., IO[Any]] = gzip.open if is_gzipped(path) else open
    try:
        codec = "utf-8-sig" if encoding and codecs.lookup(encoding).name == "utf-8" else encoding
        with opener(path, "rt" if codec else "rb", encoding=codec) as stream:
            yield stream
    except UnicodeError as error:
        raise DataError(
            f"{path}: is not {encoding} text; pass its --encoding (such as cp1252 or utf-16), or save it as UTF-8"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: cannot be read ({brief(error)}); check the file, or copy it again") from error


def _without_nul(text: str, path: Path) -> str:
    if "\0" in text:
        raise DataError(f"{path}: holds NUL characters; if it is text, pass its --encoding (such as utf-16-le)")
    return text


def _too_long(place: str) -> DataError:
    return DataError(f"{place}: a record is over {MAX_RECORD_CHARS:,} characters; split it, or save it as .txt")


def _parquet_records(stream: IO[bytes], path: Path) -> Iterator[Record]:
    import pyarrow.parquet  # only here, so that other files can be read where it is not installed

    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(batch_size=256, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise OSError(brief(error)) from error


_JSON_GAP = re.compile(r"[\s,\ufeff]*")  # Joining files with `cat` leaves byte-order marks between records.


def _json_records(stream: IO[str], path: Path) -> Iterator[Record]:
    """Values one after another, or in an array. `json.load` would hold a whole array in memory."""
    decoder = json.JSONDecoder()
    text, at, line, in_array = "", 0, 1, False

    def advance(to: int) -> None:
        nonlocal at, line
        line += text.count("\n", at, to)
        at = to

    def read_more() -> bool:
        nonlocal text, at
        more = _without_nul(stream.read(max(_READ_CHARS, len(text) - at)), path)
        text, at = text[at:] + more, 0
        return bool(more)

    while at < len(text) or read_more():
        if (gap := _JSON_GAP.match(text, at)) and gap.end() > at:
            advance(gap.end())
            continue
        if text[at] == ("]" if in_array else "["):
            in_array = not in_array
            advance(at + 1)
            continue
        place = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A value that the buffer cut short fails in its last string, or within a few characters of the end.
            if error.msg.startswith("Unterminated string") or len(text) - error.pos < 16:
                if len(text) - at > MAX_RECORD_CHARS:
                    raise _too_long(place) from None
                if read_more():
                    continue
            cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
            raise DataError(f"{place}: the record here is not valid JSON ({cause}); fix or remove it") from None
        except (RecursionError, ValueError) as error:
            raise DataError(f"{place}: the record here cannot be read ({brief(error)}); fix or remove it") from None
        if end - at > MAX_RECORD_CHARS:
            raise _too_long(place)
        if isinstance(value, str) or value is None:
            value = {"text": value}
        elif not isinstance(value, dict):
            raise DataError(f'{place}: expected an object such as {{"text": "..."}}, not {type(value).__name__}')
        yield place, value
        advance(end)
    if in_array:
        raise DataError(f"{path}: the JSON array is never closed, so the file seems cut short; copy it again")


def _table_records(stream: IO[str], path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    lines = _lines(stream, path)
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    above, delimiter = _find_header(head, is_header)
    padded = any(f"{delimiter} " in line for line in head[above : above + 1])  # As in `id, text`.
    reader = csv.reader(itertools.chain(head[above:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    for number, title in enumerate(head[:above], start=1):
        if title.strip():
            yield f"{path}, line {number}", {}
    header: list[str] = []
    while True:
        place = f"{path}, line {above + reader.line_num + 1}"
        cells = _next_row(reader, place)
        if cells is None:
            return
        if not cells:
            continue
        if not header:
            header = cells
            for name, count in Counter(header).items():
                if count > 1 and is_header(header) and not is_header([other for other in header if other != name]):
                    raise DataError(f"{place}: two columns are named {name!r}; rename one")
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise DataError(
                f"{place}: has {len(cells)} cells, but the header has {len(header)}; "
                f"put text that holds {delimiter!r} in double quotes"
            )
        else:  # Joining files repeats the header.
            yield place, dict(itertools.zip_longest(header, cells[: len(header)])) if cells != header else {}


def _lines(stream: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long(f"{path}, line {number}")
        yield _without_nul(line, path)


def _next_row(reader: Iterator[list[str]], place: str) -> list[str] | None:
    usual_limit = csv.field_size_limit(MAX_RECORD_CHARS)  # The limit is the whole process's, so put it back.
    try:
        return next(reader, None)
    except csv.Error as error:
        if "field limit" in str(error):
            raise _too_long(place) from None
        raise DataError(f'{place}: broken quoting ({error}); quote the whole cell, and write " in it as ""') from None
    finally:
        csv.field_size_limit(usual_limit)


def _find_header(lines: Iterable[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    """Return how many lines stand above the header, and the delimiter. Failing that, the first line's best split."""
    first = None
    for index, line in enumerate(lines):
        if not line.strip():
            continue
        splits = {mark: next(csv.reader([line[:_READ_CHARS]], delimiter=mark)) for mark in _DELIMITERS}
        widest_first = sorted(splits, key=lambda mark: -len(splits[mark]))
        first = first or (index, widest_first[0])
        for mark in widest_first:
            if is_header(splits[mark]):
                # A table of one column has no delimiter, so commas in its cells need no quotes.
                return index, mark if len(splits[mark]) > 1 else "\0"
    return first or (0, ",")
