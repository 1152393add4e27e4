"""One check: compare, and on a mismatch find what is at fault."""

import functools
from typing import Protocol

import torch

from accel_ext.errors import in_one_line
from accel_ext.fast_paths import PLAIN, CannotCheck, FastPath
from accel_ext.precision.layout import is_out_of_memory

from .comparison import TOLERANCES, Comparison, Measurement
from .search import at_fault

_UNREPEATABLE = "two runs of the plain model give different results"
_OTHER_SCALE = 0.7
_TOO_NOISY = 0.25  # of the whole gradient


class Trial(Protocol):
    """One batch, which can be run again and again with no effect on training."""

    layers: list[str]  # of each parameter
    scales: list[float]  # loss scales, to try in turn until the gradients are finite
    used: set[FastPath]  # by the runs so far
    runs_users_code: bool

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest in which the plain model computed."""

    def plain(self, scale: float, *, cut: bool = True, in_fp32: bool = False) -> Measurement:
        """Run the plain model, or raise `CannotCheck`. `cut` leaves out the tokens that no label needs."""

    def fast(self, dropped: frozenset[FastPath], scale: float) -> Measurement:
        """Run with all but these optimisations."""


class Inconclusive(CannotCheck):
    """This batch shows nothing, but another may."""


class Unrepeatable(CannotCheck):
    """The user's code keeps state that could not be put back, so more checks would only disturb it more."""


class Check:
    """Making one runs the comparison. It raises `CannotCheck` if there can be none."""

    def __init__(self, trial: Trial, dropped: frozenset[FastPath]) -> None:
        self._trial = trial
        self.guilty: frozenset[FastPath] = frozenset()
        self.fault, self.is_a_fault = "", True
        for self._scale in trial.scales:
            self._expected = trial.plain(self._scale)
            found = self._run(dropped) if self._expected.is_finite else self._expected
            if isinstance(found, str) or found.is_finite:
                break
        if not self._expected.is_finite or not self._expected.sketch.any():
            raise Inconclusive("the plain model's gradient on the sample was zero or not finite")
        if self._draws_by_shape(found) and FastPath.UNPAD in trial.used - dropped:
            self._agrees(self._expected)
            self.guilty, self.is_a_fault = frozenset({FastPath.UNPAD}), False
            self.fault = "code in the model draws random numbers by the shape of a tensor"
        elif not self._agrees(found):
            self._find_fault(found, dropped)
        elif "_noise" in vars(self) and self._noise is not None and self._noise.errors.gradient > _TOO_NOISY:
            raise Inconclusive("rounding alone changes the plain model's gradient on the sample too much")

    def _draws_by_shape(self, found: Measurement | str) -> bool:
        """Whether the user's code drew other random numbers on the fast path.

        Noise such as NEFTune's can be too small to show in the comparison, and its size may follow the shape too.
        """
        draws_others = not isinstance(found, str) and found.random_state != self._expected.random_state
        return draws_others and self._trial.runs_users_code

    def _run(self, dropped: frozenset[FastPath]) -> Measurement | str:
        """The measurement, or the error that the run raised."""
        try:
            return self._trial.fast(dropped, self._scale)
        except CannotCheck:
            raise
        except Exception as error:
            if not is_a_fault(error):
                raise
            return f"it raised {in_one_line(error)}"

    @functools.cached_property
    def _noise(self) -> Comparison | None:
        """How much the plain model's result depends on rounding: in fp32, and with another scale, it rounds anew."""
        again = Comparison(self._trial.plain(self._scale), self._expected, self._trial.layers)
        if not again.is_within(TOLERANCES[self._trial.dtype]):
            raise (Unrepeatable if self._trial.runs_users_code else Inconclusive)(_UNREPEATABLE)
        try:
            exact = self._trial.plain(self._scale * _OTHER_SCALE, in_fp32=True)
        except CannotCheck:
            return None
        return Comparison(self._expected, exact, self._trial.layers) if exact.is_finite and exact.sketch.any() else None

    def _agrees(self, found: Measurement | str) -> bool:
        if isinstance(found, str):
            return False
        self.comparison = Comparison(found, self._expected, self._trial.layers)
        tolerance = TOLERANCES[self._trial.dtype]
        return self.comparison.is_within(tolerance) or self.comparison.is_within(tolerance, self._noise)

    def _find_fault(self, found: Measurement | str, dropped: frozenset[FastPath]) -> None:
        trial, self.fault = self._trial, found if isinstance(found, str) else str(self.comparison)
        try:  # a hook may look at the whole batch, and then the shortened one is no reference
            whole = trial.plain(self._scale, cut=False)
        except CannotCheck:
            whole = self._expected
        if whole.is_finite and not self._agrees(whole):
            self._expected = whole
            if self._agrees(found):
                return
        if not isinstance(found, str) and found.random_state != self._expected.random_state:
            raise CannotCheck("the loss draws random numbers other than dropout's, and the fast path drew others")
        self.guilty = at_fault(trial.used - dropped, lambda more: self._agrees(self._run(dropped | more)))
        if not self.guilty and self._agrees(self._run(PLAIN)):
            self.guilty = PLAIN - dropped
        if not self.guilty:
            raise Inconclusive(_UNREPEATABLE)


def is_a_fault(error: BaseException) -> bool:
    """Whether a fast path could be to blame. Our own errors are meant, and the plain model needs more memory still."""
    is_ours = type(error).__module__ == "accel_ext.errors"
    return isinstance(error, Exception) and not (is_ours or isinstance(error, Warning) or is_out_of_memory(error))
