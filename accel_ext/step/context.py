"""What a running step offers to the built-in losses, and what they promise it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..optim.gradients import Compile

F = TypeVar("F", bound=Callable[..., Any])


class StepContext(NamedTuple):
    compile: Compile = None
    # From a loss's weight, about the gradient that its backward will start from.
    expected_gradient: Callable[[Tensor], Tensor] | None = None
    # A parameter's fp32 gradient buffer, if the loss may add to it itself. The expected gradient is then exact.
    claim_gradient: Callable[[Tensor], Tensor | None] | None = None


current_step: ContextVar[StepContext | None] = ContextVar("current_step", default=None)


def self_contained(loss_fn: F) -> F:
    """Mark a loss that reads no Python state, compiles its own kernels, and has finite gradients at zero weight."""
    vars(loss_fn)["_accel_ext_self_contained"] = loss_fn
    return loss_fn


def is_self_contained(loss_fn: Callable[..., Any]) -> bool:
    # `functools.wraps` copies the attribute to a user's wrapper, which promises nothing.
    return getattr(loss_fn, "_accel_ext_self_contained", None) is loss_fn
