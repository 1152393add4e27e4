"""Deciding which optimisations a step may go on using, from its checks, its errors and the other processes."""

import functools
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from accel_ext.capture.inputs import layout_of
from accel_ext.check.checker import Check, Inconclusive, Unrepeatable, is_a_fault
from accel_ext.check.result import CheckResult
from accel_ext.check.schedule import Schedule
from accel_ext.check.search import at_fault
from accel_ext.errors import in_one_line
from accel_ext.fast_paths import CannotCheck, FastPath, Selection
from accel_ext.types import Batch

from . import together
from .trial import Parts, Trial, TrialBatch


def _named(paths: Collection[FastPath]) -> str:
    return " and ".join(path for path in FastPath if path in paths)


class Guard:
    """Runs the checks, and drops the fast paths that fail.

    `expected` are the paths that the step is known to take. An error in one that is `required` is raised.
    Without FSDP2 a check sends nothing, so one process may run it alone. What it drops travels with the next update.
    """

    def __init__(
        self, parts: Parts, where: str, checks: bool, required: set[FastPath], expected: set[FastPath]
    ) -> None:
        self._parts, self._reducer, self._where = parts, parts.window.reducer, where
        self._checks, self._required = checks, required
        self.selection = Selection(used=expected)
        self.schedule = Schedule()
        self.reasons: dict[frozenset[FastPath], str] = {}
        self.last: CheckResult | None = None if checks else CheckResult("unchecked", 0, "check=False")
        self._met: set[FastPath] = set()  # by a check
        self._leader = 0  # under FSDP2, the process whose batch all of them check
        self._reducer.votes = [False] * len(FastPath)

    @property
    def _in_use(self) -> set[FastPath]:
        """The fast paths to check. Capture is left out, as each graph is compared with an uncaptured run."""
        return self.selection.used - self.selection.dropped - {FastPath.CAPTURE}

    def is_due(self, batch: Batch) -> bool:
        """Whether a check should come before this micro-batch, which has been prepared."""
        if has_work := self._checks and bool(self._in_use):
            self.note_kind(batch)
        return self._is_wanted(has_work and self.schedule.is_due(window_is_open=self._parts.window.calls > 0))

    def _is_wanted(self, here: bool) -> bool:
        leader = self._reducer.first_to_want_a_check(here) if self._checks else None
        self._leader = leader or 0
        return leader is not None

    def note_kind(self, batch: Batch) -> None:
        """The keys of a prepared batch tell which path it takes."""
        inner = layout.inner if (layout := layout_of(batch)) else ()
        self.schedule.note((frozenset(batch), frozenset(inner)) if isinstance(batch, Mapping) else None)

    def met_something_new(self) -> bool:
        """Whether the last micro-batch took an unchecked path.

        Only a run shows if a user's loss calls our functions.
        """
        return self._is_wanted(not self._in_use <= self._met)

    def check(self, source: TrialBatch) -> bool:
        """Compare with the plain model. Returns whether an optimisation was dropped."""
        if not self._checks:
            return False
        began, updates, check, may_do_better = time.perf_counter(), self.schedule.updates, None, False
        met = self.selection.used
        try:
            if self._reducer.is_sharded:
                source = together.batch_of(self._leader, source, self._reducer, self._parts.window.device)
            with Trial(self._parts, source) as trial:
                try:
                    check = Check(trial, self.selection.dropped)
                finally:
                    if self._reducer.is_sharded and self._leader != self._parts.accelerator.process_index:
                        met = trial.used  # Its own batch may have taken other paths.
                    self.selection.used.update(trial.used)
        except CannotCheck as error:
            result, may_do_better = CheckResult("unchecked", updates, str(error)), isinstance(error, Inconclusive)
            if isinstance(error, Unrepeatable):
                self._checks = False
                warnings.warn(
                    f"{self._where}: the step stops checking itself, because {error}. If the loss keeps state of its "
                    "own, the check's extra calls have advanced it: pass check=False to avoid that.",
                    stacklevel=2,
                )
        except Exception as error:
            if not is_a_fault(error):
                raise
            result = CheckResult("unchecked", updates, f"the check raised {in_one_line(error)}")
        if check is not None:
            status = "fell back" if check.guilty else "passed"
            result = CheckResult(status, updates, str(check.comparison), *check.comparison.errors)  # type: ignore[arg-type]
            self.drop(check.guilty, check.fault, quietly=not check.is_a_fault)
        self._met |= met
        self.schedule.note_check(may_do_better)
        self.last = replace(result, dropped=self._dropped_names(), seconds=time.perf_counter() - began)
        return check is not None and bool(check.guilty)

    def _dropped_names(self) -> tuple[str, ...]:
        return tuple(str(path) for path in FastPath if path in self.selection.dropped)

    def drop(self, paths: frozenset[FastPath], reason: str, quietly: bool = False) -> None:
        if not (paths := paths - self.selection.dropped):
            return
        self.selection = replace(self.selection, dropped=self.selection.dropped | paths)
        self.reasons[paths] = reason
        self._reducer.votes = [path in self.selection.dropped for path in FastPath]
        self.last = self.last and replace(self.last, dropped=self._dropped_names())
        if not quietly:
            warnings.warn(
                f"{self._where}: the step goes on without {_named(paths)}, which did not give the plain model's "
                f"result: {reason}. Please report this.",
                stacklevel=2,
            )

    def follow_the_others(self) -> None:
        if any(agreed := self._reducer.agreed):
            paths = frozenset(path for path, vote in zip(FastPath, agreed, strict=True) if vote)
            self.drop(paths, "another process found a fault in it", quietly=True)

    def may_be_to_blame(self, error: BaseException, used: set[FastPath]) -> bool:
        can_look = self._checks and not self._reducer.is_sharded
        return can_look and is_a_fault(error) and bool(used - self.selection.dropped)

    def drop_cause(self, error: Exception, run: Callable[[frozenset[FastPath]], object], used: set[FastPath]) -> bool:
        """Drop those of `used` without which `run(dropped)` no longer raises. Returns whether there are any."""
        if not self.may_be_to_blame(error, used):
            return False

        def works_without(more: frozenset[FastPath]) -> bool:
            try:
                run(self.selection.dropped | more)
            except Exception:
                return False
            return True

        guilty = at_fault(used - self.selection.dropped, works_without)
        if not guilty or guilty & self._required:
            return False
        self.drop(guilty, f"it raised {in_one_line(error)}")
        return True

    def drop_cause_in_training(self, error: Exception, source: TrialBatch, in_a_replay: bool) -> bool:
        """Drop the optimisation that raised in training, and return whether there is one.

        The error is the user's if the plain model raises too. It stands as well if it does not come again.
        """
        dropped = self.selection.dropped
        for as_it_is in (False, True):  # the sample is the cheaper one without the fast paths
            with Trial(self._parts, source, as_it_is) as trial:
                if not as_it_is:
                    trial.plain(trial.scales[-1])
                run = functools.partial(trial.fast, scale=trial.scales[-1])
                try:
                    run(dropped)
                except Exception:
                    return self.drop_cause(error, run, trial.used)
        if not in_a_replay or FastPath.CAPTURE in self._required:
            return False
        self.drop(frozenset({FastPath.CAPTURE}), f"a replay raised {in_one_line(error)}")
        return True

    def describe(self) -> list[str]:
        """Lines for `Step.explain`."""
        if self.last is not None:
            line = f"Check: {self.last}."
        elif self._in_use or not self._parts.micro_batch.verified:
            line = "Check: none has run yet."
        else:
            line = "Check: none is needed, as the step runs the plain model."
        return [line, *(f"  Dropped {_named(paths)}: {reason}." for paths, reason in self.reasons.items())]
