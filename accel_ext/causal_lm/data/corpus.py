"""Tokens end to end, in memory or on disk."""

import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np


class TokenFile:
    """A file of int32, read by slice. A memory map would grow the process by every page that it ever touched."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)

    def __getitem__(self, span: slice) -> np.ndarray:
        self._file.seek(4 * span.start)
        return np.frombuffer(self._file.read(4 * (span.stop - span.start)), dtype=np.int32)


@dataclass(frozen=True)
class Corpus:
    """For chat, example `i` is `tokens[bounds[i] : bounds[i + 1]]`. Plain text has two bounds: its start and end."""

    tokens: np.ndarray | TokenFile
    bounds: np.ndarray
    chat: bool

    def __len__(self) -> int:
        """In examples, or in tokens of plain text."""
        return len(self.bounds) - 1 if self.chat else int(self.bounds[1] - self.bounds[0])

    def split(self, at: int) -> tuple["Corpus", "Corpus"]:
        bounds, index = (self.bounds, at) if self.chat else (np.insert(self.bounds, 1, self.bounds[0] + at), 1)
        return replace(self, bounds=bounds[: index + 1]), replace(self, bounds=bounds[index:])
