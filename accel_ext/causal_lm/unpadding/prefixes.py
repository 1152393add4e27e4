"""Finding the tokens that several examples share: the same ids, at the same positions, from each one's start.

A causal model gives such tokens the same hidden states, so it needs to run only one of them. The two sides of a
preference pair share their prompt, and chats share their system message.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from accel_ext.capture.inputs import row_size, size_for

from .rows import Indices

_LEAST_SAVING = 0.1  # of the tokens. Less is not worth compiling the blocks a second time.


class Tree(NamedTuple):
    """How the distinct tokens stand to all tokens."""

    to_all: Indices  # for each token, the index of its distinct one
    to_distinct: Indices  # for each distinct token, the index of one that it stands for


def may_be_shared(ids: Indices) -> bool:
    """Whether two of these full rows begin alike for long enough. This is far quicker than `find`."""
    return len({row.tobytes() for row in ids[:, : max(2, int(ids.shape[1] * _LEAST_SAVING))]}) < len(ids)


def find(ids: Indices, positions: Indices, ends: Indices) -> Tree | None:
    """Find the distinct tokens of a row whose segments stop at `ends`. Returns `None` if few would be saved."""
    keys, owners = ids << 32 | positions, np.arange(len(ids))
    # Once they are sorted, a segment shares no more with any earlier one than with the one just before it.
    spans = sorted(pairwise([0, *ends.tolist()]), key=lambda span: keys[slice(*span)].tobytes())
    for (earlier, earlier_end), (start, end) in pairwise(spans):
        most = min(earlier_end - earlier, end - start)
        shared = np.append(keys[earlier : earlier + most] != keys[start : start + most], True).argmax()
        owners[start : start + shared] = owners[earlier : earlier + shared]
    to_distinct, to_all = np.unique(owners, return_inverse=True)
    saves = len(to_distinct) <= (1 - _LEAST_SAVING) * len(ids) and row_size(len(to_distinct)) < row_size(len(ids))
    return Tree(to_all, to_distinct) if saves else None


def whole_size(tokens: int, distinct: int) -> int:
    """The length of the row that attention sees: 1.5, 2, 3, 4, 6 and so on times `distinct`, so that shapes are few."""
    size = distinct
    while size < tokens:
        size *= 2
    return size_for(tokens, size * 3 // 4 if size * 3 // 4 >= tokens and size > distinct else size)
