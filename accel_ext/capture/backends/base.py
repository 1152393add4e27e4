"""What the capture backends have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

Function = Callable[[], Any]


class Backend(ABC):
    """Records a function, so that it can be replayed without its Python."""

    description: str
    # False if `record` gets its result from a first replay, so that the function has never run uncaptured.
    runs_while_recording = True
    # Whether its graphs keep their working memory between replays.
    holds_memory = False
    # Whether the function that is recorded next is known to draw no random numbers.
    draws_nothing = False

    def run(self, function: Function, borrow: bool = False) -> Any:
        """Call `function` without recording it. With `borrow`, it may work in the memory that the graphs keep."""
        return function()

    def reserved_bytes(self) -> int:
        """The memory that the graphs keep."""
        return 0

    def has_room_beside(self) -> bool:
        """Whether the device could hold that much again."""
        return True

    def is_safe_to_replay(self) -> bool:
        """False if a function that borrowed the graphs' memory left a tensor there, which a replay would overwrite."""
        return True

    @abstractmethod
    def pause(self, callback: Callable[[], None]) -> None:
        """While recording: have each replay call back at this point, if that can be done."""

    @abstractmethod
    def record(self, function: Function) -> tuple[Function, Any]:
        """Execute `function` exactly once. Returns a function that does it again, and this execution's result.

        A replay may overwrite the tensors of any earlier result.
        """


class RecordingFailed(Exception):
    """The backend could not record the function, and none of its work was executed."""
