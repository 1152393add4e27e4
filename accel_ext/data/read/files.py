"""From file names, globs and folders to a list of data files."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from accel_ext.data.errors import DataError

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
}
_ACCEPTED = f"use one of {', '.join(FORMATS)}, with or without .gz"
_HELD_OUT_WORDS = {"test", "testing", "eval", "evaluation", "val", "valid", "validation", "dev", "holdout", "heldout"}
_TRAINING_WORDS = {"train", "training"}


class Found(NamedTuple):
    """The data files, the indices of those among them that are named as held-out data, and the other files met."""

    paths: list[Path]
    held_out: set[int]
    passed_over: list[Path]


def is_held_out(name: str) -> bool | None:
    """What the words in the name of a file, a folder or a split say, or None if they name neither side."""
    words = set(re.findall("[a-z]+", re.sub("(?<=held|hold)[ _-]|set(?![a-z])", "", name.lower())))
    return False if words & _TRAINING_WORDS else True if words & _HELD_OUT_WORDS else None


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_of(path: Path) -> str | None:
    return FORMATS.get((path.with_suffix("") if is_gzipped(path) else path).suffix.lower())


def find_files(names: Sequence[str]) -> Found:
    """Find the data files. A file is listed once for each of `names` that stands for it."""
    found = Found([], set(), [])
    for name in names:
        path = Path(name).expanduser()
        if path.is_file():
            if format_of(path) is None:
                raise DataError(f"{name}: unknown file type; {_ACCEPTED}")
            found.paths.append(path)
            continue
        matches = [Path(match) for match in ([path] if path.exists() else glob.glob(str(path), recursive=True))]
        if not matches:
            raise DataError(f"{name}: no such file or folder; check the path")
        usable: dict[Path, Path] = {}
        for match in sorted(matches):
            for file in _files_under(match) if match.is_dir() else [match]:
                if format_of(file) and (file == match or file.stem.upper() not in ("README", "LICENSE")):
                    usable.setdefault(file.resolve(), file)
                else:
                    found.passed_over.append(file)
        if not usable:
            raise DataError(f"{name}: holds no data file; {_ACCEPTED}")
        found.held_out.update(len(found.paths) + index for index in _named_as_held_out(list(usable.values())))
        found.paths.extend(usable.values())
    return found


def _named_as_held_out(files: list[Path]) -> list[int]:
    """Find the files of one folder or glob that are named as held-out data. If all are, the user asked for them."""
    shared = len(Path(os.path.commonpath(files)).parts)
    sides = [
        next((side for side in map(is_held_out, file.parts[shared:][::-1]) if side is not None), None) for file in files
    ]
    has_training = False in sides
    # Prose may be about tests, as `testing.md` is. A bare name, or a file for training beside it, shows a split.
    indices = [
        index
        for index, file in enumerate(files)
        if sides[index]
        and (format_of(file) != "text" or file.name.lower().removesuffix(".txt") in _HELD_OUT_WORDS or has_training)
    ]
    return indices if len(indices) < len(files) else []


def _files_under(folder: Path) -> list[Path]:
    # Unlike Path.rglob, glob leaves out hidden files and folders, such as .ipynb_checkpoints and macOS's ._ files.
    entries = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    return sorted(entry for entry in entries if entry.is_file())
