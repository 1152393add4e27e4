"""What a running step offers to every loss, and what a loss may promise in return."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .._swap import Swap
from ..optim.gradients import Compile

F = TypeVar("F", bound=Callable[..., Any])
AddProduct = Callable[[Tensor, Tensor], None]


class StepContext(NamedTuple):
    """The running step, as a loss sees it. The defaults are those of a loss that is called with no step."""

    compile: Compile = None
    # The backend that compiles the model's blocks, if it starts from fixed shapes.
    static_backend: str | None = None
    # From a loss's weight, about the gradient that its backward will start from.
    expected_gradient: Callable[[Tensor], Tensor] | None = None
    # `add(left, right)` adds a product to this weight's fp32 gradient buffer, if the loss may do that itself. The
    # second argument says whether it would in the forward pass, in which case the expected gradient is exact.
    product_adder: Callable[[Tensor, bool], AddProduct | None] = lambda weight, in_forward: None
    # What is entered here is left after backward.
    until_backward_ends: ExitStack | None = None


class Promises(NamedTuple):
    """What a step may assume about a loss function. Each promise spares it some work, and none is needed."""

    # So it is captured by default on a GPU.
    reads_no_python_state: bool = False
    # So the step does not trace it, and compiles only the model's blocks.
    compiles_itself: bool = False
    # It changes nothing about what the chunked loss returns, so the gradient that reaches that is known beforehand.
    is_the_chunked_loss: bool = False
    # It never runs backward itself, so that a gradient can be sent to its buffer as soon as it is computed.
    never_differentiates: bool = False
    # With a weight of zero its gradients are zero, and not the NaN of a mean over nothing.
    is_finite_without_weight: bool = False
    # Attributes to replace while a check runs it, so that it logs nothing.
    silence: Callable[[], list[Swap]] = list
    # The `prepare_batch` of `make_step`, unless the user gives one.
    prepare_batch: Callable[[Any, Any], Any] = lambda model, batch: batch


current_step: ContextVar[StepContext | None] = ContextVar("current_step", default=None)


@contextmanager
def running(step: StepContext | None) -> Iterator[None]:
    token = current_step.set(step)
    try:
        yield
    finally:
        current_step.reset(token)


def promising(promises: Promises) -> Callable[[F], F]:
    def mark(loss_fn: F) -> F:
        vars(loss_fn)["_accel_ext_promises"] = loss_fn, promises
        return loss_fn

    return mark


def promises_of(loss_fn: Callable[..., Any]) -> Promises:
    # `functools.wraps` copies the attribute to a user's wrapper, which promises nothing.
    owner, promises = getattr(loss_fn, "_accel_ext_promises", (None, None))
    return promises if owner is loss_fn and promises else Promises()
