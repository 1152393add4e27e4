"""Where documents come from: local files, a `datasets` data set, or Python's own documentation."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .documents import Document, Text, find_columns, to_document
from .errors import DataError, brief
from .files import find_files, format_of
from .readers import Record, read_records, read_text
from .tally import Tally

_ROWS_TO_FIND_A_COLUMN = 100


@dataclass
class Source:
    """Documents that can be read any number of times, always in the same order."""

    name: str

    def documents(self, tally: Tally) -> Iterator[Document]:
        raise NotImplementedError

    def version(self) -> Any:
        """A JSON value that changes whenever the documents may have."""
        raise NotImplementedError


@dataclass
class PythonDocs(Source):
    """The topics of `help()`, which every Python ships."""

    name: str = "Python's help topics"

    def documents(self, tally: Tally) -> Iterator[Document]:
        from pydoc_data.topics import topics

        return (Text(name, [text]) for name, text in sorted(topics.items()))

    def version(self) -> Any:
        return [self.name, sys.version]


class Files(Source):
    """Local files, named one by one, by glob or by folder. A text file is one document, and so is a table's row."""

    def __init__(
        self,
        names: Sequence[str],
        *,
        text_column: str | None = None,
        encoding: str = "utf-8",
        keep_linebreaks: bool = True,
    ) -> None:
        super().__init__(", ".join(names))
        self.paths, self.passed_over = find_files(names)
        self.text_column, self.encoding, self.keep_linebreaks = text_column, encoding, keep_linebreaks

    def documents(self, tally: Tally) -> Iterator[Document]:
        for path in self.passed_over:
            tally.note("other_files", str(path))
        for path in self.paths:
            if format_of(path) == "text":
                yield from self._text_file(path, tally)
            else:
                records = read_records(path, self.encoding, lambda names: bool(find_columns(names, self.text_column)))
                yield from _documents_in(records, str(path), self.text_column, tally)

    def _text_file(self, path: Path, tally: Tally) -> Iterator[Document]:
        if not any(piece.strip() for piece in read_text(path, self.encoding)):
            tally.note("empty_files", str(path))
            return
        pieces = read_text(path, self.encoding)
        yield Text(str(path), pieces if self.keep_linebreaks else (piece.replace("\n", "") for piece in pieces))

    def version(self) -> Any:
        passed_over = [str(path) for path in self.passed_over]
        return [_stamps(self.paths), passed_over, self.text_column, self.encoding, self.keep_linebreaks]


@dataclass
class Split(Source):
    """One split of a `datasets` data set, streamed or not."""

    rows: Any
    text_column: str | None = None

    def documents(self, tally: Tally) -> Iterator[Document]:
        return _documents_in(self._records(), self.name, self.text_column, tally)

    def _records(self) -> Iterator[Record]:
        try:
            for number, row in enumerate(self.rows, start=1):
                yield f"{self.name}, row {number}", row
        except (OSError, ValueError) as error:
            raise DataError(f"{self.name}: cannot be read ({brief(error)})") from error

    def version(self) -> Any:
        return [self.name, _stamps(Path(file["filename"]) for file in self.rows.cache_files), self.text_column]


def open_dataset(
    name: str, config_name: str | None = None, *, text_column: str | None = None, streaming: bool = False
) -> tuple[Split, Split | None]:
    """Return the `train` split of a data set on the Hub or in a folder, and its `validation` split if it has one."""
    import datasets

    try:
        splits = datasets.load_dataset(name, config_name, streaming=streaming)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise DataError(
            f"{name}: cannot load this data set ({brief(error.__cause__ or error)}); "
            "check --dataset_name and --dataset_config_name, or pass files with --train_file"
        ) from error
    found = {split: Split(f"{name} ({split})", rows, text_column) for split, rows in splits.items()}
    # Chat data sets often call it `train_sft`.
    for_training = ["train"] if "train" in found else [split for split in found if split.startswith("train")]
    if not for_training:
        raise DataError(f"{name}: has no train split, only {list(found)}; pass its files with --train_file")
    return found[for_training[0]], found.get("validation")


def _stamps(paths: Iterable[Path]) -> list[Any]:
    # `cp -p` and rsync keep the time of modification, but not the time of change.
    return [[str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns] for path in paths]


def _documents_in(records: Iterator[Record], name: str, text_column: str | None, tally: Tally) -> Iterator[Document]:
    head = list(itertools.islice(records, _ROWS_TO_FIND_A_COLUMN))
    if not head:
        tally.note("empty_files", name)
    elif not any(find_columns(row, text_column, place) for place, row in head):
        wanted = repr(text_column) if text_column else "text, messages, or prompt and completion"
        seen = list(dict.fromkeys(column for _, row in head for column in row))
        raise DataError(f"{name}: no column is named {wanted}; choose one of {seen!r:.300} with --text_column")
    for place, row in itertools.chain(head, records):
        columns = find_columns(row, text_column, place)
        if columns and (document := to_document(place, row, columns)):
            yield document
        else:
            tally.note("blank_rows", place)
