"""Comparing a graph's replay with an uncaptured run of the same micro-batch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# A GPU adds with atomics in attention's backward, so two uncaptured runs differ as well.
_TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}
# In half precision those differences grow to the size of its rounding, which moves a gradient more than its norm.
_DISTANCE = {"cpu": 1e-3, "cuda": 0.1}


class Reading(NamedTuple):
    """What one run of a micro-batch gave. The norm and the sketch are of its own gradient, times the loss scale."""

    loss: float
    gradient_norm: float
    sketch: Tensor

    @property
    def is_conclusive(self) -> bool:
        """A gradient that overflowed or is zero would look the same from a broken graph."""
        return 0 < self.gradient_norm < math.inf

    def agrees_with(self, other: "Reading", device: torch.device) -> bool:
        return not self.distance_from(other) > _DISTANCE[device.type] and all(
            math.isclose(ours, theirs, rel_tol=_TOLERANCE[device.type])
            or not (math.isfinite(ours) or math.isfinite(theirs))
            for ours, theirs in zip(self[:2], other[:2], strict=True)
        )

    def distance_from(self, other: "Reading") -> float:
        """The distance between the gradients, as a share of the other's norm. It is NaN if either has overflowed."""
        return float((self.sketch - other.sketch).norm() / other.sketch.norm())

    def __str__(self) -> str:
        return f"loss {self.loss:.6g} and gradient norm {self.gradient_norm:.6g}"
