"""Tokens end to end, in memory or on disk."""

import threading
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

_TOKENS_READ_TOGETHER = 1 << 20


class TokenFile:
    """A file of int32, read by slice. A memory map would grow the process by every page that it ever touched."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._lock = threading.Lock()  # Training rows are read ahead on a thread, while another may be evaluating.
        weakref.finalize(self, self._file.close)

    def __getitem__(self, span: slice) -> np.ndarray:
        with self._lock:
            self._file.seek(4 * span.start)
            return np.frombuffer(self._file.read(4 * (span.stop - span.start)), dtype=np.int32)


@dataclass(frozen=True)
class Corpus:
    """For chat, example `i` is `tokens[bounds[i] : bounds[i + 1]]`. Plain text has two bounds: its start and end.

    A conversation may make several examples. `continues[i]` says that example `i` is of the same one as `i - 1`.
    """

    tokens: np.ndarray | TokenFile
    bounds: np.ndarray
    chat: bool
    continues: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=bool))

    def __len__(self) -> int:
        """In examples, or in tokens of plain text."""
        return len(self.bounds) - 1 if self.chat else int(self.bounds[1] - self.bounds[0])

    def split(self, at: int) -> tuple["Corpus", "Corpus"]:
        bounds, index = (self.bounds, at) if self.chat else (np.insert(self.bounds, 1, self.bounds[0] + at), 1)
        first = replace(self, bounds=bounds[: index + 1], continues=self.continues[:index])
        return first, replace(self, bounds=bounds[index:], continues=self.continues[index:])

    def label_ids(self) -> set[int]:
        """The ids of the tokens that are trained on."""
        found: set[int] = set()
        for start in range(self.bounds[0], self.bounds[-1], _TOKENS_READ_TOGETHER):
            stored = self.tokens[start : min(start + _TOKENS_READ_TOGETHER, self.bounds[-1])]
            found.update(np.flatnonzero(np.bincount(stored[stored >= 0])).tolist())
        return found
