"""Comparing the loss and each layer's gradient between two runs, without keeping a copy of either gradient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A layer whose gradient is far below the typical layer's may hold nothing but rounding.
_SMALLEST_SHARE = 0.01
_NOISE_FACTOR = 3


class Errors(NamedTuple):
    """Relative differences: of the loss, of the whole gradient, and of one layer's gradient."""

    loss: float
    gradient: float
    layer: float


# By the coarsest dtype in which the run computes. TF32 has the precision of fp16.
TOLERANCES = {
    torch.float32: Errors(1e-4, 1e-3, 1e-2),
    torch.float16: Errors(2e-3, 1e-2, 4e-2),
    torch.bfloat16: Errors(1e-2, 5e-2, 2e-1),
}


class Measurement(NamedTuple):
    """What one run gave. `sketch` has a row for each parameter, from `FlatGradients.sketch`."""

    loss: float
    sketch: Tensor
    random_state: bytes  # at its end
    results: Sequence[Tensor] = ()  # the loss, its weight and its metrics, on the host

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(self.sketch.isfinite().all())


class Comparison:
    """How far `found` is from `expected`. `layers` names the layer of each parameter."""

    def __init__(self, found: Measurement, expected: Measurement, layers: Sequence[str]) -> None:
        self._names = list(dict.fromkeys(layers))
        numbers = {name: number for number, name in enumerate(self._names)}
        index = torch.tensor([numbers[name] for name in layers], device="cpu")

        def norms(sketch: Tensor) -> Tensor:
            return sketch.new_zeros(len(numbers)).index_add(0, index, sketch.square().sum(dim=1)).sqrt()

        sizes, gaps = norms(expected.sketch), norms(found.sketch - expected.sketch).nan_to_num(math.inf, math.inf)
        self._by_layer = gaps / sizes.clamp(min=_SMALLEST_SHARE * sizes.square().mean().sqrt())
        # A loss near zero can be a sum of large terms, as a policy gradient's is.
        loss = abs(found.loss - expected.loss) / max(abs(expected.loss), 1.0)
        self.errors = Errors(
            math.inf if math.isnan(loss) else loss, float(gaps.norm() / sizes.norm()), float(self._by_layer.max())
        )
        self.worst_layer = self._names[int(self._by_layer.argmax())]

    def is_within(self, tolerance: Errors, noise: "Comparison | None" = None) -> bool:
        """Whether every error is within the tolerance.

        `noise` compares the plain model with itself. A model that magnifies rounding gets that much more.
        """
        if noise is None:
            return all(error <= limit for error, limit in zip(self.errors, tolerance, strict=True))
        # Rounding can send a token to another expert, and it does so in other layers from one run to the next.
        return self.is_within(Errors(*(a + _NOISE_FACTOR * b for a, b in zip(tolerance, noise.errors, strict=True))))

    def __str__(self) -> str:
        loss, gradient, layer = self.errors
        return (
            f"the loss differs by {loss:.1e}, the gradient by {gradient:.1e}, and {self.worst_layer}'s by {layer:.1e}"
        )
