"""Read several files by turns, so that any stretch of a stream holds each in proportion to its size."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

TURN_CHARS = 1 << 16  # Long enough that few rows of plain text span two files.
_OPEN_AT_ONCE = 16
_GOLDEN_RATIO = 0.6180339887  # Its multiples spread neighbours evenly.


def mixed(parts: Sequence[tuple[Iterator[T], int]], size_of: Callable[[T], int]) -> Iterator[T]:
    """Yield all items of the parts, each of which comes with an estimate of its size.

    Time runs from 0 to 1. A large part is read all the while. A small one gets a slot, so that few are open at once.
    """
    total = sum(size for _, size in parts)
    turns = []  # (when it is next read, the part, the time that one character of it takes)
    for index, (_, size) in enumerate(parts):
        slots = max(1, total // (_OPEN_AT_ONCE * max(size, 1)))
        turns.append((int(index * _GOLDEN_RATIO % 1 * slots) / slots, index, 1 / (slots * max(size, 1))))
    heapq.heapify(turns)
    while turns:
        time, index, pace = heapq.heappop(turns)
        read = 0
        for item in parts[index][0]:
            yield item
            if (read := read + size_of(item)) >= TURN_CHARS:
                heapq.heappush(turns, (time + read * pace, index, pace))
                break
