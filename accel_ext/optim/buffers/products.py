"""Weight gradients that a matrix product writes straight into their buffers."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .flat import as_one_matrix, is_followed_by
from .gradients import FlatGradients


@functools.cache
def _widens_products(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool = False) -> None:
    """Add `left @ right` to `total`, or replace it. A half product goes into an fp32 total without being rounded."""
    if left.dtype == total.dtype:
        torch.mm(left, right, out=total) if overwrite else total.addmm_(left, right)
    elif total.dtype == torch.float32 and _widens_products(total.device):
        torch.addmm(total, left, right, torch.float32, beta=int(not overwrite), out=total)
    elif overwrite:
        total.copy_(left @ right)
    else:
        total.add_(left @ right)


Place = tuple[FlatGradients, int]  # of one parameter's gradient


def _runs(places: Sequence[Place]) -> Iterator[tuple[FlatGradients, list[int]]]:
    """Those that follow each other in memory."""
    owner, indices = places[0][0], [places[0][1]]
    for gradients, index in places[1:]:
        if gradients is not owner or not is_followed_by(owner.views[indices[-1]], owner.views[index]):
            yield owner, indices
            owner, indices = gradients, []
        indices.append(index)
    yield owner, indices


class ProductSink:
    """The gradients of some matrices, taken as one matrix with the first on top."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = list(places)
        self._parts: list[tuple[FlatGradients, list[int], Tensor, slice]] = []
        start = 0
        for gradients, indices in _runs(places):
            total = as_one_matrix([gradients.views[index] for index in indices])
            assert total is not None
            self._parts.append((gradients, indices, total, slice(start, start + len(total))))
            start += len(total)

    def add(self, left: Tensor, right: Tensor) -> None:
        """Add `left @ right`, whose rows are those of the matrices in order."""
        for gradients, indices, total, rows in self._parts:
            part = left if len(total) == left.shape[0] else left[rows]
            add_product(total, part, right, gradients.take_for_product(indices))
