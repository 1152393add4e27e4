"""What a check found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    """The last comparison of a step's fast path with the plain model, as `step.last_check`.

    Attributes:
        status: `passed`, `fell back` if the check dropped an optimisation, or `unchecked`.
        update: The number of updates that the step had made before it.
        detail: The differences in words, or why the run is unchecked.
        loss_error: The relative difference of the losses, for the path that the run went on with.
        gradient_error: The same for the whole gradient.
        layer_error: The same for the layer whose gradient differs most.
        dropped: Every optimisation that the step has dropped so far.
        seconds: How long it took. The first check of a compiled step includes the compilation.
    """

    status: Literal["passed", "fell back", "unchecked"]
    update: int
    detail: str
    loss_error: float | None = None
    gradient_error: float | None = None
    layer_error: float | None = None
    dropped: tuple[str, ...] = ()
    seconds: float = 0.0

    def __str__(self) -> str:
        if self.status == "unchecked":
            return f"the run is unchecked, because {self.detail}"
        return f"{self.status} before update {self.update + 1}; against the plain model, {self.detail}"
