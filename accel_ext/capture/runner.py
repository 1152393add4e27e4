"""Running a step's work with no graphs. `Graphs` has the same methods, so a step need not know which it has."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from accel_ext.types import StepStats

from .watch.change import Change

T = TypeVar("T")


class Runner:
    """It calls each function as it is."""

    replaying = False  # stays set if a replay raised half way
    would_skip_users_code = False  # the models have hooks or a replaced `forward`, which a replay does not run
    wrong_replay: str | None = None  # what a replay gave, if it was not the result of an uncaptured run

    def __init__(self, counts: StepStats) -> None:
        self._counts = counts

    @property
    def records(self) -> bool:
        """Whether micro-batches are to become graphs."""
        return False

    def note_change(self, change: Change | None) -> None:
        """Take note of what the user has changed, if anything. This comes before each micro-batch."""

    def note_counter(self, name: str) -> None:
        """The call that was recorded changed this number. Nothing shows whether the loss will ever depend on it."""

    def run(self, function: Callable[[Any], T], batch: Any, settings: Hashable) -> T:
        """Run a micro-batch. `settings` is whatever the function depends on, besides the batch."""
        result = function(batch)
        self._counts.uncaptured += 1
        return result

    def pause(self, callback: Callable[[], None]) -> None:
        """Inside a micro-batch: call back now, and at this point of each replay, unless the run may yet be undone."""
        callback()

    def run_update(self, function: Callable[[], T], settings: Hashable) -> T:
        return function()

    def run_aside(self, function: Callable[[], T], may_repeat: bool = True) -> T:
        """Run work that is no part of the step. If it `may_repeat`, it can be started again from its beginning."""
        return function()

    def check_again(self) -> None:
        """Compare the next replay with an uncaptured run."""

    def give_up(self, reason: str) -> None:
        """Run uncaptured from now on, and say nothing."""

    def make_room(self) -> bool:
        """After memory ran out: free the graphs if they hold any. Returns whether they did."""
        return False

    def free_graphs(self) -> None:
        """Give back the memory that graphs hold."""

    def describe(self, why: str) -> Iterator[str]:
        """Lines for `Step.explain`. `why` is the reason that capture is on or off."""
        yield f"Capture: off ({why})."
