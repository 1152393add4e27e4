"""The optimisations that a step can drop one by one, and which of them the running code may use."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum


class FastPath(StrEnum):
    """The values are the words of `step.explain()`. The search for a fault drops them in this order."""

    DIRECT_GRADIENTS = "direct gradients"
    COMPILE = "compilation"
    CAPTURE = "graph capture"
    FUSED_LORA = "fused LoRA layers"
    OFFLOAD = "the blocks' inputs in main memory"
    TILES = "tiles"
    SHARED_PREFIXES = "shared prefixes"
    LAST_MLP = "the shortened last block"
    UNPAD = "unpadding"
    MASKS = "static attention masks"
    CHUNKED_HEAD = "the chunked head"


PLAIN = frozenset(FastPath)  # with all of them dropped, a step runs the user's model as a textbook loop does


@dataclass(frozen=True)
class Selection:
    """What the code that runs now may use. `used` collects what it did use."""

    dropped: frozenset[FastPath] = frozenset()
    used: set[FastPath] = field(default_factory=set)
    # A check uses few labels. Our functions hide the others, and the user's code sees its batch as it came.
    hides_labels: bool = False
    # For the plain model in a check: whether to leave out the tokens that no label needs, and the most logits to hold.
    cuts: bool = False
    most_logits: int | None = None


_current: ContextVar[Selection | None] = ContextVar("selection", default=None)


def current() -> Selection:
    """Return the running code's selection. Outside a step nothing is dropped."""
    return _current.get() or Selection()


def allows(path: FastPath) -> bool:
    return path not in current().dropped


def use(path: FastPath) -> bool:
    """Return whether the caller may take this path, and note that it does."""
    if allowed := allows(path):
        current().used.add(path)
    return allowed


@contextmanager
def selected(selection: Selection) -> Iterator[None]:
    token = _current.set(selection)
    try:
        yield
    finally:
        _current.reset(token)


class CannotCheck(Exception):
    """The plain model cannot be run or compared. The message says why."""
