"""The order in which an epoch takes the rows of its sources."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .packing import Row, Rows

Place = tuple[Rows, int]  # of one row, which is read only if it is used


class Share(NamedTuple):
    """One source in a mixture. `windows()` gives its rows: all at once, or as a stream makes them."""

    windows: Callable[[], Iterable[Rows]]
    weight: float
    rows: int  # exactly, or as estimated for a stream


def rows_seen(count: int, weight: float) -> int:
    """How many rows an epoch takes from `count` of them."""
    return int(weight) * count + (max(1, round(weight % 1 * count)) if weight % 1 else 0)


def _places(share: Share, seed: int, epoch: int, index: int) -> Iterator[Place]:
    """Whole passes, and then a part of one. The next epoch's part begins where this one's ends."""
    random = np.random.default_rng([seed, epoch, *([index] if index else [])])
    for done in range(math.ceil(share.weight)):
        for rows in share.windows():
            if share.weight - done >= 1:
                order = random.permutation(len(rows))
            else:
                count, fixed = rows_seen(len(rows), share.weight % 1), np.random.default_rng([seed, 0, index, 1])
                order = random.permutation(fixed.permutation(len(rows))[(epoch * count + np.arange(count)) % len(rows)])
            yield from zip(itertools.repeat(rows), order)


def epoch_of(shares: Sequence[Share], seed: int, epoch: int, skip: int) -> Iterator[Row]:
    """Each source's rows are spread evenly over the epoch, so that every update has about the same mixture."""

    def timed(index: int, share: Share) -> Iterator[tuple[float, Place]]:
        total = rows_seen(share.rows, share.weight)
        return (((at + 0.5) / total, place) for at, place in enumerate(_places(share, seed, epoch, index)))

    merged = heapq.merge(*itertools.starmap(timed, enumerate(shares)), key=lambda item: item[0])
    return (rows[index] for _, (rows, index) in itertools.islice(merged, skip, None))


class MixedRows:
    """The rows of several sources, each as often as an epoch sees it."""

    def __init__(self, parts: Sequence[Rows], weights: Sequence[float]) -> None:
        self._parts, self._counts = parts, list(map(rows_seen, map(len, parts), weights))

    def __len__(self) -> int:
        return sum(self._counts)

    def __getitem__(self, index: int) -> Row:
        for rows, count in zip(self._parts, self._counts, strict=True):
            if 0 <= index < count:
                return rows[index % len(rows)]
            index -= count
        raise IndexError(index)

    @property
    def fill(self) -> float:
        """The share of positions that hold real tokens."""
        return float(np.average([rows.fill for rows in self._parts], weights=self._counts))
