"""What a running step offers to every loss, and what a loss may promise in return."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from accel_ext.optim.buffers.gradients import Compile
from accel_ext.types import Batch

F = TypeVar("F", bound=Callable[..., Any])
AddProduct = Callable[[Tensor, Tensor], None]


class StepContext(NamedTuple):
    """The running step, as a loss sees it. The defaults are those of a loss that is called with no step."""

    compile: Compile = None
    # From a loss's weight, about the gradient that its backward will start from.
    expected_gradient: Callable[[Tensor], Tensor] | None = None
    # `add(left, right)` adds a product to this weight's fp32 gradient buffer, if the loss may do that itself. The
    # second argument says whether it would in the forward pass, in which case the expected gradient is exact.
    product_adder: Callable[[Tensor, bool], AddProduct | None] = lambda weight, in_forward: None
    # What is entered here is left after backward.
    until_backward_ends: ExitStack | None = None


class Promises(NamedTuple):
    """What a step may assume about a loss function. Each promise saves the step some work, and none is needed.

    `causal_lm_loss` makes all of them. Attach them to a loss of your own with `promising`.

    Attributes:
        reads_no_python_state: It depends only on the model and the batch, so a GPU captures it by default.
        compiles_itself: The step is not to trace it, and compiles only the model's blocks.
        returns_causal_lm_loss: It returns the loss of one call of `causal_lm_loss` unchanged, so the head's gradient
            can be made in the forward pass.
        never_differentiates: It runs no backward pass itself, so a gradient can go straight to its buffer.
        is_finite_without_weight: With a weight of 0 its gradients are 0, and not the NaN of a mean over nothing.
        while_checked: Returns a context manager, inside which a check runs the loss. It can turn logging off.
        prepare_batch: The default for that argument of `make_step`, such as `unpad`.
    """

    reads_no_python_state: bool = False
    compiles_itself: bool = False
    returns_causal_lm_loss: bool = False
    never_differentiates: bool = False
    is_finite_without_weight: bool = False
    while_checked: Callable[[], AbstractContextManager[object]] = nullcontext
    prepare_batch: Callable[[nn.Module, Batch], Batch] = lambda model, batch: batch


current_step: ContextVar[StepContext | None] = ContextVar("current_step", default=None)


@contextmanager
def running(step: StepContext | None) -> Iterator[None]:
    token = current_step.set(step)
    try:
        yield
    finally:
        current_step.reset(token)


def promising(promises: Promises) -> Callable[[F], F]:
    """Return a decorator that attaches `promises` to a loss function."""

    def mark(loss_fn: F) -> F:
        vars(loss_fn)["_accel_ext_promises"] = loss_fn, promises
        return loss_fn

    return mark


def promises_of(loss_fn: Callable[..., Any]) -> Promises:
    # `functools.wraps` copies the attribute to a user's wrapper, which promises nothing.
    owner, promises = getattr(loss_fn, "_accel_ext_promises", (None, None))
    return promises if owner is loss_fn and promises else Promises()
