"""What goes into a step and what comes out."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class WeightedLoss:
    """A `loss` that is a mean over `weight` items, such as label tokens. `None` counts as 1."""

    loss: Tensor
    weight: Tensor | float | None = None
    metrics: dict[str, Tensor] = field(default_factory=dict)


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
    """`compiles` and `captures` count graphs built. `replays` and `uncaptured` count calls, and sum to all calls."""

    compiles: int = 0
    captures: int = 0
    replays: int = 0
    uncaptured: int = 0
