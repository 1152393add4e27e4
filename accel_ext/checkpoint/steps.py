"""The state of steps, and of the unprepared schedulers that they drive. Either may be made after a load."""

import weakref
from typing import Any

from torch import Tensor

from accel_ext._private import hf_accelerate
from accel_ext.step.step import Step


def _alive(references: list[Any]) -> list[Any]:
    return [item for reference in references if (item := reference()) is not None]


def _groups(scheduler: Any) -> list[dict[str, Any]]:
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", [])


def _load_scheduler(scheduler: Any, saved: dict[str, Any]) -> None:
    if saved["class"] == type(scheduler).__name__:
        scheduler.load_state_dict(saved["state"])
        # A scheduler that was built after the load has reset the rates.
        for group, rate in zip(_groups(scheduler), saved["rates"], strict=False):
            if not isinstance(group["lr"], Tensor):
                group["lr"] = rate


class StepRegistry:
    """Matches saved states to objects by the order in which they were made, as Accelerate does."""

    def __init__(self) -> None:
        self._steps: list[weakref.ref[Step]] = []
        self._schedulers: list[weakref.ref[Any]] = []  # one may outlive its step
        self._unclaimed: dict[str, list[Any]] = {"steps": [], "schedulers": []}

    @property
    def steps(self) -> list[Step]:
        return _alive(self._steps)

    def add(self, step: Step) -> None:
        self._steps.append(weakref.ref(step))
        if self._unclaimed["steps"]:
            step.load_state_dict(self._unclaimed["steps"].pop(0))
        for scheduler in step.schedulers:
            is_plain = hasattr(scheduler, "state_dict") and not hf_accelerate.is_prepared(scheduler)
            if is_plain and scheduler not in _alive(self._schedulers):
                self._schedulers.append(weakref.ref(scheduler))
                if self._unclaimed["schedulers"]:
                    _load_scheduler(scheduler, self._unclaimed["schedulers"].pop(0))

    def state_dict(self) -> dict[str, Any]:
        schedulers = [
            {"class": type(s).__name__, "state": s.state_dict(), "rates": [float(group["lr"]) for group in _groups(s)]}
            for s in _alive(self._schedulers)
        ]
        return {"steps": [step.state_dict() for step in self.steps], "schedulers": schedulers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        steps, schedulers = self.steps, _alive(self._schedulers)
        for step, saved in zip(steps, state["steps"], strict=False):
            step.load_state_dict(saved)
        for scheduler, saved in zip(schedulers, state["schedulers"], strict=False):
            _load_scheduler(scheduler, saved)
        self._unclaimed = {"steps": state["steps"][len(steps) :], "schedulers": state["schedulers"][len(schedulers) :]}
