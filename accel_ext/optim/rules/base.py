"""What an update rule provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from accel_ext.optim.buffers.int8 import Blocks
from accel_ext.optim.buffers.moments import Moments

Group = dict[str, Any]


class Buffers(NamedTuple):
    """One bucket of parameters, or some rows of it. All but `owner` are `[rows, width]`."""

    weight: Tensor
    gradient: Tensor
    owner: Tensor  # for each row, the index of its parameter
    remainder: Tensor | None  # the low bits of compact masters
    first_moment: Tensor | Blocks | None = None
    second_moment: Tensor | Blocks | None = None

    def tensors(self) -> list[Tensor]:
        parts = ((x.codes, x.scales) if isinstance(x, Blocks) else (x,) for x in self)
        return [tensor for part in parts for tensor in part if tensor is not None]


@dataclass(frozen=True)
class Rule(ABC):
    """Two rules are equal if they need the same kernel and the same buffers."""

    moments: tuple[str, ...]  # their keys in `optimizer.state`
    coupled: bool  # weight decay goes through the gradient
    settings_of: ClassVar["itemgetter[Any]"]  # all that it reads from a group, but the rate

    @abstractmethod
    def numbers(self, group: Group) -> list[float]:
        """The group's settings, as `table` wants them."""

    @abstractmethod
    def table(self, rate: Tensor, numbers: Tensor, steps: Tensor, live: Tensor, unscale: Tensor) -> Tensor:
        """Count the step, and return the kernel's coefficients. Each argument has a row for each parameter.

        For a parameter that is not `live`, the coefficients make every line of the kernel the identity.
        """

    @abstractmethod
    def kernel(self, buffers: Buffers, table: Tensor, moments: Moments, clear: bool) -> None:
        """Update one bucket. Compiled, this is a single pass over memory."""

    def counter_state(self, steps: Tensor) -> dict[str, Tensor]:
        """How a parameter's count of steps shows in `optimizer.state`. If it does not, it only marks the first step."""
        return {}

    def keeps_state(self, group: Group) -> bool:
        return True
