"""What a running step offers to the built-in losses, and what they promise it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..optim.gradients import Compile

F = TypeVar("F", bound=Callable[..., Any])


class StepContext(NamedTuple):
    compile: Compile = None
    # The backend that compiles the model's blocks, if it starts from fixed shapes.
    static_backend: str | None = None
    # From a loss's weight, about the gradient that its backward will start from.
    expected_gradient: Callable[[Tensor], Tensor] | None = None
    # A parameter's fp32 gradient buffer, if the loss may add to it itself. The expected gradient is then exact.
    claim_gradient: Callable[[Tensor], Tensor | None] | None = None
    # A parameter's current values in the dtype of autocast, if the step keeps them.
    half_copy: Callable[[Tensor], Tensor | None] | None = None
    # What is entered here is left after backward. Only for a loss that is the step's whole loss.
    until_backward_ends: ExitStack | None = None


current_step: ContextVar[StepContext | None] = ContextVar("current_step", default=None)


@contextmanager
def running(step: StepContext | None) -> Iterator[None]:
    token = current_step.set(step)
    try:
        yield
    finally:
        current_step.reset(token)


def self_contained(loss_fn: F) -> F:
    """Mark a loss that reads no Python state, compiles its own kernels, and has finite gradients at zero weight."""
    vars(loss_fn)["_accel_ext_self_contained"] = loss_fn
    return loss_fn


def is_self_contained(loss_fn: Callable[..., Any]) -> bool:
    # `functools.wraps` copies the attribute to a user's wrapper, which promises nothing.
    return getattr(loss_fn, "_accel_ext_self_contained", None) is loss_fn
