"""Where documents come from: local files, a `datasets` data set, or Python's own documentation."""

import copy
import hashlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from accel_ext.errors import brief

from .errors import DataError
from .read.files import find_files, format_of, is_gzipped, is_held_out
from .read.readers import Record, read_records, read_text
from .records.columns import Cells, Columns
from .records.documents import Document, Text
from .records.layouts import to_document
from .records.parts import unwrapped
from .records.preferences import to_pair
from .records.prompts import to_prompt
from .tally import Tally

_ROWS_TO_FIND_A_COLUMN = 100
_COMPRESSION = 3  # About how much smaller gzip and Parquet make a text.


@dataclass
class Source:
    """Documents that can be read any number of times, always in the same order."""

    name: str

    def documents(self, tally: Tally) -> Iterator[Document]:
        """Yield the documents, and note in `tally` whatever is left out."""
        raise NotImplementedError

    def version(self) -> Any:
        """A JSON value that changes whenever the documents may have."""
        raise NotImplementedError

    def contents(self) -> Any:
        """Like `version`, but the same for a copy of the data elsewhere."""
        return self.version()

    def first(self, tally: Tally) -> Document | None:
        """A document that shows what kind the source holds."""
        return next(self.documents(tally), None)

    def parts(self) -> Sequence[tuple["Source", int]]:
        """The sources that a stream mixes, each with about how many characters it has."""
        return [(self, 1)]

    def for_training(self) -> tuple["Source", Sequence["Source"]]:
        """This source without what it marks as held-out data, and the sources that hold that."""
        return self, []


@dataclass
class Joined(Source):
    """The documents of several sources, of any kinds, one source after another."""

    sources: Sequence[Source]

    def documents(self, tally: Tally) -> Iterator[Document]:
        return itertools.chain.from_iterable(source.documents(tally) for source in self.sources)

    def version(self) -> Any:
        return [source.version() for source in self.sources]

    def contents(self) -> Any:
        return [source.contents() for source in self.sources]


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
    """Local files, named one by one, by glob or by folder. A text file is one document, and so is a table's row.

    `columns` maps the usual names of columns to the data's own, as in `{"prompt": "question"}`. With `pairs`,
    each record is read as a preference pair, with both of its sides. With `prompts`, each record is a prompt, and so is
    each line of a text file.
    """

    def __init__(
        self,
        names: Sequence[str],
        *,
        text_column: str | None = None,
        encoding: str = "utf-8",
        keep_linebreaks: bool = True,
        columns: Mapping[str, str] | None = None,
        pairs: bool = False,
        prompts: bool = False,
    ) -> None:
        super().__init__(", ".join(names))
        self.paths, self._held_out, self.passed_over = find_files(names)
        self.encoding, self.keep_linebreaks = encoding, keep_linebreaks
        self.columns = Columns(text_column, dict(columns or {}), pairs, prompts=prompts)

    def _of(self, paths: list[Path], passed_over: Sequence[Path] = ()) -> Self:
        files = copy.copy(self)
        files.name = str(paths[0]) if len(paths) == 1 and paths != self.paths else self.name
        files.paths, files.passed_over = paths, list(passed_over)
        return files

    def parts(self) -> Sequence[tuple[Source, int]]:
        """The files, one by one."""
        return [
            (
                self._of([path], () if index else self.passed_over),
                path.stat().st_size * (_COMPRESSION if is_gzipped(path) or format_of(path) == "parquet" else 1),
            )
            for index, path in enumerate(self.paths)
        ]

    def for_training(self) -> tuple[Source, Sequence[Source]]:
        """The files less those of a folder or a glob that are named as held-out data, and those."""
        kept = [path for index, path in enumerate(self.paths) if index not in self._held_out]
        aside = {path.resolve(): path for path in self.paths}
        for path in kept:
            aside.pop(path.resolve(), None)
        files = self._of(kept, self.passed_over)
        files.columns = replace(self.columns, training=True)
        return files, [self._of([path]) for path in aside.values()]

    def documents(self, tally: Tally) -> Iterator[Document]:
        for path in self.passed_over:
            tally.note("other_files", str(path))
        columns = self.columns
        for path in self.paths:
            if format_of(path) == "text" and columns.pairs:
                raise DataError(f"{path}: is plain text; pass JSON, CSV or Parquet with prompt, chosen and rejected")
            if format_of(path) == "text" and columns.prompts:
                lines = enumerate("".join(read_text(path, self.encoding)).split("\n"), start=1)
                rows = ((f"{path}, line {number}", {"prompt": line}) for number, line in lines if line.strip())
                yield from _documents_in(rows, str(path), columns, tally)
                continue
            if format_of(path) == "text":
                yield from self._text_file(path, tally)
                continue
            records = read_records(path, self.encoding, columns.fit)
            if format_of(path) == "parquet":
                records = ((place, _without_filled_nulls(row)) for place, row in records)
            yield from _documents_in(records, str(path), columns, tally)

    def _text_file(self, path: Path, tally: Tally) -> Iterator[Text]:
        """Yield a text file as one document, or nothing if it is blank."""
        if not any(piece.strip() for piece in read_text(path, self.encoding)):
            tally.note("empty_files", str(path))
            return
        pieces = read_text(path, self.encoding)
        pieces = pieces if self.keep_linebreaks else (piece.replace("\n", "") for piece in pieces)
        yield Text(str(path), pieces, is_file=True)

    def version(self) -> Any:
        passed_over = [str(path) for path in self.passed_over]
        return [_stamps(self.paths), passed_over, repr(self.columns), self.encoding, self.keep_linebreaks]

    def contents(self) -> Any:
        """The checksums of the files, and how they are read."""
        return [list(map(_checksum, self.paths)), self.columns.text_column, sorted(self.columns.names.items())]


@dataclass
class DatasetSplit(Source):
    """One split of a `datasets` data set, streamed or not. A stream knows the `files` that it reads."""

    rows: Any
    columns: Columns = field(default_factory=Columns)
    files: Sequence[str] | None = None
    held_out: Sequence[Source] = ()

    def documents(self, tally: Tally) -> Iterator[Document]:
        records = ((place, _without_filled_nulls(row, self.rows.features)) for place, row in self._records())
        return _documents_in(records, self.name, self.columns, tally)

    def _records(self) -> Iterator[Record]:
        try:
            for number, row in enumerate(self.rows, start=1):
                yield f"{self.name}, row {number}", row
        except (OSError, ValueError) as error:
            raise DataError(f"{self.name}: cannot be read ({brief(error)})") from error

    def version(self) -> Any:
        files = _stamps(Path(file["filename"]) for file in self.rows.cache_files)
        return [self.name, files, repr(self.columns)]

    def contents(self) -> Any:
        # The address of a file on the Hub names its commit.
        return [_checksum(Path(file)) if Path(file).is_file() else file for file in self.files or ()]

    def parts(self) -> Sequence[tuple[Source, int]]:
        if self.files is None or (count := self.rows.num_shards) == 1:
            return super().parts()
        local = [Path(file).stat().st_size for file in self.files if Path(file).is_file()]
        return [
            (replace(self, name=f"{self.name}, shard {index + 1}", rows=self.rows.shard(count, index)), size)
            for index, size in enumerate(local if len(local) == count else [1 << 40] * count)
        ]

    def for_training(self) -> tuple[Source, Sequence[Source]]:
        return replace(self, columns=replace(self.columns, training=True)), self.held_out


def open_dataset(
    name: str,
    config_name: str | None = None,
    *,
    text_column: str | None = None,
    streaming: bool = False,
    columns: Mapping[str, str] | None = None,
    pairs: bool = False,
    prompts: bool = False,
    train_split: str | None = None,
    test_split: str | None = None,
) -> tuple[DatasetSplit, DatasetSplit | None]:
    """Return the `train` split of a data set on the Hub or in a folder, and its `validation` split if it has one.

    `train_split` and `test_split` name others, or slices such as `train[:1000]`.
    """
    import datasets

    try:
        splits = datasets.load_dataset(name, config_name, streaming=streaming)
        files = (datasets.load_dataset_builder(name, config_name).config.data_files or {}) if streaming else None
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise DataError(
            f"{name}: cannot load this data set ({brief(error.__cause__ or error)}); "
            "check --dataset_name and --dataset_config_name, or pass files with --train_file"
        ) from error
    reading = Columns(text_column, dict(columns or {}), pairs, prompts=prompts)
    found = {
        split: DatasetSplit(f"{name} ({split})", rows, reading, None if files is None else files.get(split, ()))
        for split, rows in splits.items()
    }
    # Chat data sets often call it `train_sft`.
    for_training = ["train"] if "train" in found else [split for split in found if split.startswith("train")]
    if pairs and "train_prefs" in for_training:  # as UltraFeedback has it, beside `train_sft`
        for_training = ["train_prefs"]
    if not (for_training or train_split):
        raise DataError(f"{name}: has no train split, only {list(found)}; name one with --dataset_train_split")

    def named(split: str, flag: str) -> DatasetSplit:
        if split in found:
            return found[split]
        try:
            if streaming:
                raise ValueError("a stream has no slices")
            return DatasetSplit(f"{name} ({split})", datasets.load_dataset(name, config_name, split=split), reading)
        except (ValueError, AssertionError) as error:
            raise DataError(f"{flag} {split}: {brief(error):.200}; {name} has {', '.join(found)}") from error

    trained = re.findall(r"\w+", train_split := train_split or for_training[0])
    held_out = [source for split, source in found.items() if is_held_out(split) and split not in trained]
    validation = None if "validation" in trained else found.get("validation")
    validation = named(test_split, "--dataset_test_split") if test_split else validation
    return replace(named(train_split, "--dataset_train_split"), held_out=held_out), validation


def _checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({brief(error)}); check the file, or copy it again") from error


def _stamps(paths: Iterable[Path]) -> list[Any]:
    # `cp -p` and rsync keep the time of modification, but not the time of change.
    return [[str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns] for path in paths]


def _without_filled_nulls(row: dict[str, Any], features: Any = None) -> dict[str, Any]:
    """Remove the nulls that Arrow added.

    Arrow gives each nested object the keys of all the others, as nulls. `features` are a data set's types.
    """
    return {name: _without_nulls(value, features and features.get(name)) for name, value in row.items()}


def _without_nulls(value: Any, feature: Any, kept: tuple[str, ...] = ("content", "value")) -> Any:
    """The keys in `kept` stay in the outermost objects, which are messages: a null is their content."""
    if type(feature).__name__ == "Json":  # Stored as JSON text, so its nulls are the user's own.
        return value
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return [_without_nulls(item, getattr(feature, "feature", None), kept) for item in value]
    if isinstance(value, dict):
        types = feature if isinstance(feature, dict) else {}
        present = {key: item for key, item in value.items() if item is not None or key in kept}
        return {key: _without_nulls(item, types.get(key), ()) for key, item in present.items()}
    return value


def _documents_in(records: Iterator[Record], name: str, columns: Columns, tally: Tally) -> Iterator[Document]:
    head = list(itertools.islice(records, _ROWS_TO_FIND_A_COLUMN))
    if not head:
        tally.note("empty_files", name)
    elif not any(columns.fit(row, place) for place, row in head):
        seen = list(dict.fromkeys(column for _, row in head for column in row))
        if columns.prompts:
            raise DataError(
                f"{name}: needs the column prompt, but has {seen!r:.300}; name it with --columns prompt=NAME"
            )
        if columns.pairs:
            raise DataError(
                f"{name}: needs the columns chosen and rejected, but has {seen!r:.300}; name them with --columns "
                "chosen=NAME rejected=NAME, or use recipes/clm.py for data with one answer"
            )
        if columns.text_column:
            raise DataError(
                f"{name}: no column is named {columns.text_column!r}; choose one of {seen!r:.300} with --text_column"
            )
        raise DataError(
            f"{name}: no column is named text, messages, prompt and completion, or as in another known layout; "
            f"for plain text choose one of {seen!r:.300} with --text_column, "
            "and for questions and answers pass --columns prompt=NAME completion=NAME"
        )
    convert = to_prompt if columns.prompts else to_pair if columns.pairs else to_document
    for place, row in itertools.chain(head, records):
        if document := convert(Cells(place, unwrapped(row, place), columns), tally):
            yield document
