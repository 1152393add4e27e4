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
    # Tells the compiler that the model is about to run on this many tokens, and will on other numbers.
    note_length: Callable[[int], None] = lambda tokens: None


class Promises(NamedTuple):
    """What a step may assume about a loss function. Each promise saves the step some work, and none is needed.

    `causal_lm_loss` makes all of them. Attach them to a loss of your own with `promising`.

    Attributes:
        reads_no_python_state: It depends only on the model and the batch, changes nothing and sends nothing to other
            processes. So a GPU captures it by default.
        compiles_itself: The step is not to trace it, and compiles only the model's blocks.
        never_differentiates: It runs no backward pass and no collective itself. So a gradient can go straight to its
            buffer, and one process can run it again alone.
        is_finite_without_weight: With a weight of 0 its gradients are 0, and not the NaN of a mean over nothing.
        while_checked: Returns a context manager, inside which a check runs the loss. It can turn logging off.
        prepare_batch: The default for that argument of `make_step`, such as `unpad`.
    """

    reads_no_python_state: bool = False
    compiles_itself: bool = False
    never_differentiates: bool = False
    is_finite_without_weight: bool = False
    while_checked: Callable[[], AbstractContextManager[object]] = nullcontext
    prepare_batch: Callable[[nn.Module, Batch], Batch] = lambda model, batch: batch


_NO_PROMISES = Promises()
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
        if promises_of(loss_fn) is not _NO_PROMISES:
            raise ValueError("This loss has made its promises already. Write a function of your own that calls it.")
        vars(loss_fn)["_accel_ext_promises"] = loss_fn, promises
        return loss_fn

    return mark


def promises_of(loss_fn: Callable[..., Any]) -> Promises:
    # `functools.wraps` copies the attribute to a user's wrapper, which promises nothing.
    owner, promises = getattr(loss_fn, "_accel_ext_promises", (None, None))
    return promises if promises and owner is getattr(loss_fn, "__func__", loss_fn) else _NO_PROMISES


def as_the_chunked_loss(loss_fn: F) -> F:
    """Mark a loss whose gradient the step knows beforehand, so that the head's can be made in the forward pass.

    It must return the chunked loss and its weight unchanged. The check cannot see a wrong weight, so it is private.
    """
    vars(loss_fn)["_accel_ext_chunked"] = loss_fn
    return loss_fn


def is_the_chunked_loss(loss_fn: Callable[..., Any]) -> bool:
    return getattr(loss_fn, "_accel_ext_chunked", None) is loss_fn
