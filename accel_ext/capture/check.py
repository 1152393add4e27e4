"""Comparing a graph's replay with an uncaptured run of the same micro-batch."""

import math
from typing import NamedTuple

import torch

# A GPU adds with atomics in attention's backward, so two uncaptured runs differ as well.
_TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}


class Reading(NamedTuple):
    """What one run of a micro-batch gave. The norm is that of its own gradient, with the loss scale still in it."""

    loss: float
    gradient_norm: float

    @property
    def is_conclusive(self) -> bool:
        """A gradient that overflowed or is zero would look the same from a broken graph."""
        return 0 < self.gradient_norm < math.inf

    def agrees_with(self, other: "Reading", device: torch.device) -> bool:
        return all(
            math.isclose(ours, theirs, rel_tol=_TOLERANCE[device.type])
            or not (math.isfinite(ours) or math.isfinite(theirs))
            for ours, theirs in zip(self, other, strict=True)
        )

    def __str__(self) -> str:
        return f"loss {self.loss:.6g} and gradient norm {self.gradient_norm:.6g}"
