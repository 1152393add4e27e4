"""What goes into a step and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor

Batch: TypeAlias = Any  # tensors in any nest of dicts, lists, tuples and dataclasses


@dataclass(frozen=True)
class WeightedLoss:
    """What a loss function returns if its micro-batches should not all count the same, or if it has metrics.

    Attributes:
        loss: A scalar that is a mean over `weight` items, such as label tokens.
        weight: The number of those items. `None` counts as 1.
        metrics: Tensors to pass on in `StepOutput.metrics`.
    """

    loss: Tensor
    weight: Tensor | float | None = None
    metrics: dict[str, Tensor] = field(default_factory=dict)


LossFunction: TypeAlias = Callable[[Any, Batch], Tensor | WeightedLoss]


@dataclass(frozen=True)
class StepOutput:
    """The result of one call of a step. Tensors are detached, stay on the device, and never change later.

    Attributes:
        loss: This micro-batch's loss on this process, unscaled, in fp32.
        metrics: As the loss function gave them.
        updated: Whether this call closed an accumulation window.
        grad_norm: Unscaled and before clipping; `None` in mid-window.
        skipped: Whether the update changed nothing, for non-finite gradients or no weight; `None` in mid-window.
    """

    loss: Tensor
    metrics: dict[str, Tensor]
    updated: bool
    grad_norm: Tensor | None = None
    skipped: Tensor | None = None


@dataclass
class StepStats:
    """`compiles` and `captures` count graphs built. `replays` counts the calls whose result came from a graph, and
    `uncaptured` all the others."""

    compiles: int = 0
    captures: int = 0
    replays: int = 0
    uncaptured: int = 0
