"""One step of ours, measured in several ways: its profile, its check, and its speed without each optimisation."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accel_ext.fast_paths import FastPath

from ..check_cost import cost, seconds
from ..contenders import CONTENDERS
from ..workloads import Workload
from . import profiling, quiet

_BATCHES = 4


def _peak_gib(function: Callable[[], object], device: str) -> dict[str, float]:
    if device != "cuda":
        return {}
    torch.cuda.reset_peak_memory_stats()
    function()
    peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    return {kind: round(size / 2**30, 3) for kind, size in peaks.items()}


def measurements(work: Workload, contender: str) -> Iterator[tuple[str, Any]]:
    """A few batches come again and again, so that no graph is recorded during a timing."""
    step: Any = CONTENDERS[contender](dataclasses.replace(work, updates=0), work.model(), lambda *_: None)
    batches, device = work.batches()[:_BATCHES], work.device

    def train(rounds: int = 1) -> None:
        step._guard.schedule.note_check(may_do_better=False)
        step._guard.schedule.updates = 1  # so that no check is due
        for batch in itertools.chain.from_iterable([batches] * rounds):
            step(batch)

    def milliseconds() -> float:
        with quiet.alone():
            return round(statistics.median(seconds(train, device) for _ in range(3)) / len(batches) * 1e3, 2)

    def check() -> None:
        step.check(batches[0])
        step._graphs.check_again()
        step(batches[0])

    train(5)
    yield "ms for an update", milliseconds()
    with quiet.alone():
        found = profiling.profile(train, len(batches), device)
        times = cost(step, batches[0], device)
    yield "profile", found
    yield "check", dataclasses.asdict(step.last_check)
    yield "the check's cost", times
    step._graphs.check_again()  # a replay allocates nothing, so one batch also runs uncaptured
    yield "peak GiB in training", _peak_gib(train, device)
    yield "peak GiB in a check", _peak_gib(check, device)
    selection = step._guard.selection
    last = FastPath.COMPILE, FastPath.CAPTURE  # a step does not capture again once it has given that up
    for path in (*(path for path in FastPath if path in selection.used and path not in last), *last):
        step._guard.selection = dataclasses.replace(selection, dropped=frozenset({path}))
        step._guard._checks = False
        train(5)
        yield f"ms without {path}", milliseconds()
