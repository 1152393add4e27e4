"""From file names, globs and folders to a list of data files."""

import glob
from collections.abc import Sequence
from pathlib import Path

from .errors import DataError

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


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_of(path: Path) -> str | None:
    return FORMATS.get((path.with_suffix("") if is_gzipped(path) else path).suffix.lower())


def find_files(names: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """Return the data files that `names` stand for, each once, and the other files met in folders and globs."""
    found: dict[Path, Path] = {}
    passed_over: list[Path] = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_file():
            if format_of(path) is None:
                raise DataError(f"{name}: unknown file type; {_ACCEPTED}")
            found.setdefault(path.resolve(), path)
            continue
        matches = [Path(match) for match in ([path] if path.exists() else glob.glob(str(path), recursive=True))]
        if not matches:
            raise DataError(f"{name}: no such file or folder; check the path")
        usable = False
        for match in sorted(matches):
            for file in _files_under(match) if match.is_dir() else [match]:
                if format_of(file) and (file == match or file.stem.upper() not in ("README", "LICENSE")):
                    found.setdefault(file.resolve(), file)
                    usable = True
                else:
                    passed_over.append(file)
        if not usable:
            raise DataError(f"{name}: holds no data file; {_ACCEPTED}")
    return list(found.values()), passed_over


def _files_under(folder: Path) -> list[Path]:
    # Unlike Path.rglob, glob leaves out hidden files and folders, such as .ipynb_checkpoints and macOS's ._ files.
    entries = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    return sorted(entry for entry in entries if entry.is_file())
