"""Lay tokens out in rows of one fixed length."""

import bisect
from collections.abc import Sequence

import numpy as np

from accel_ext.data.store.corpus import Corpus

# A row is the stretches of tokens in it. Together they fit the block size.
Row = list[np.ndarray]

_EXAMPLES_PACKED_TOGETHER = 4096


class TextRow(Row):
    """A block of plain text, in which documents end with EOS."""


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the indices of `lengths` into few bins: longest first, each into the fullest bin that has room."""
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free space, bin), sorted
    for item in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect.bisect_left(rooms, (lengths[item], 0))
        if at < len(rooms):
            room, chosen = rooms.pop(at)
        else:
            room, chosen = capacity, len(bins)
            bins.append([])
        bins[chosen].append(item)
        bisect.insort(rooms, (room - lengths[item], chosen))
    return bins


class Rows:
    """A corpus as rows. Text is cut into blocks. Examples stay whole: several to a row if `pack`, else one."""

    def __init__(self, corpus: Corpus, block_size: int, pack: bool) -> None:
        self._corpus, self.block_size = corpus, block_size
        self.tokens = int(corpus.bounds[-1] - corpus.bounds[0])
        if not corpus.chat:
            self.tokens -= self.tokens % block_size == 1  # A last block of one token would predict nothing.
            self._count = -(-self.tokens // block_size)
            return
        members, sizes = [np.empty(0, np.int64)], [np.zeros(1, np.int64)]
        for first in range(0, len(corpus), _EXAMPLES_PACKED_TOGETHER):
            lengths = np.diff(corpus.bounds[first : first + _EXAMPLES_PACKED_TOGETHER + 1]).tolist()
            bins = best_fit(lengths, block_size) if pack else [[index] for index in range(len(lengths))]
            bins.sort(key=min)  # Back to the data's order, so that the first rows are not the longest examples.
            members.append(first + np.concatenate(bins))
            sizes.append(np.array([len(examples) for examples in bins]))
        self._members, self._starts = np.concatenate(members), np.concatenate(sizes).cumsum()
        self._count = len(self._starts) - 1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < self._count:
            raise IndexError(index)
        tokens, bounds = self._corpus.tokens, self._corpus.bounds
        if not self._corpus.chat:
            start = bounds[0] + index * self.block_size
            return TextRow([tokens[start : min(start + self.block_size, bounds[1])]])
        examples = self._members[self._starts[index] : self._starts[index + 1]]
        return [tokens[bounds[example] : bounds[example + 1]] for example in examples]

    @property
    def fill(self) -> float:
        """The share of positions that hold real tokens."""
        return self.tokens / (self._count * self.block_size)
