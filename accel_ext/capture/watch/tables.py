"""Asking whether hundreds of dicts or lists have changed, in the few microseconds that a replayed step can spare."""

from collections.abc import Iterable, Sequence
from itertools import chain, compress, count
from operator import is_, ne
from typing import Any

from torch import Tensor

from accel_ext._private import cpython


class DictWatch:
    """Notices every write to some dicts, without looking at their values."""

    def __init__(self, dicts: Iterable[dict[Any, Any]]) -> None:
        self._dicts = list(dicts)
        self._versions = cpython.dict_versions(self._dicts)

    def written(self) -> list[int]:
        """The indices of those that may have been written to since it was last asked."""
        before, self._versions = self._versions, cpython.dict_versions(self._dicts)
        if before == self._versions:
            return []
        if before[-1] > self._versions[-1]:  # see `dict_versions`
            return list(range(len(self._dicts)))
        return list(compress(count(), map(ne, before[:-1], self._versions)))


class TensorLists:
    """A copy of some lists of tensors, to compare with later."""

    def __init__(self, lists: Iterable[Sequence[Tensor]]) -> None:
        self._lists = [list(tensors) for tensors in lists]
        self._has_scalars = any(tensor.numel() == 1 for tensors in self._lists for tensor in tensors)

    def are(self, lists: list[Sequence[Tensor]]) -> bool:
        """Whether `lists` hold the very same tensors."""
        if not self._has_scalars:
            # `==` on lists tests identity first. For another tensor it raises, unless the result is one element.
            try:
                if lists == self._lists:
                    return True
            except RuntimeError:
                return False
        same_lengths = list(map(len, lists)) == list(map(len, self._lists))
        return same_lengths and all(map(is_, chain.from_iterable(lists), chain.from_iterable(self._lists)))
