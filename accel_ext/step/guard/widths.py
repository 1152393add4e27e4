"""Padding the rows of an unpadded batch to one of a few widths, so that a few graphs serve them all.

The user's loss sees those rows, and its result may depend on their width, as a mean over all positions does. So they
keep their own width unless the loss does nothing along them but add up, and a trial shows that the padding adds nothing
to the loss, its weight, its metrics or the gradients.
"""

import math
from collections.abc import Callable, Hashable

from accel_ext.capture.audit.hazards import Audit
from accel_ext.capture.inputs import Unpadded, bucket_size, layout_of
from accel_ext.check.checker import is_a_fault
from accel_ext.check.comparison import Measurement
from accel_ext.fast_paths import CannotCheck, FastPath, Selection, selected
from accel_ext.types import Batch

from .trial import Parts, Trial, TrialBatch
from .width_trace import only_sums_along_the_width

_MUCH_WIDER = 1.25
_MOST_TRIALS = 4  # that show nothing
_ROUNDING = 1e-5  # of a result of the forward pass, in which the model does the very same work
_GRADIENT_ROUNDING = {"cpu": 1e-3, "cuda": 5e-2}  # a GPU adds with atomics in attention's backward


class Widths:
    """It keeps the trials' results for each kind of batch. `audit` runs a forward pass, and undoes it."""

    def __init__(self, parts: Parts, audit: Callable[[Batch], Audit]) -> None:
        self._parts, self._audit = parts, audit
        self._verdicts: dict[Hashable, list[bool | None]] = {}  # `None` for a trial that showed nothing

    def forget(self) -> None:
        self._verdicts.clear()

    def rounded(self, batch: Batch, dropped: frozenset[FastPath]) -> Batch:
        """The prepared batch, with wider rows if that is known to change nothing."""
        if not isinstance(batch, Unpadded) or (layout := layout_of(batch)) is None or layout.length is None:
            return batch
        names, wider = batch.along_the_tokens(), bucket_size(math.ceil(_MUCH_WIDER * batch.width))
        verdicts = self._verdicts.setdefault((frozenset(batch), tuple(names)), [])
        # The loss may yet run a model on the rows, and on a GPU a position past its last would end the process.
        if verdicts.count(None) == len(verdicts) < _MOST_TRIALS and not batch.width <= layout.widest < wider:
            verdicts.append(self._agree(batch, batch.widened(wider), dropped))
        if True not in verdicts:
            return batch
        # Rows as long as the joined one add no shapes, and cost little unless a token has many values.
        are_small = all(batch[name].ndim == 2 for name in names)
        return batch.widened(max(bucket_size(batch.width), layout.length * are_small))

    def _measured(self, batch: Batch, dropped: frozenset[FastPath]) -> Measurement:
        with Trial(self._parts, TrialBatch(batch), as_it_is=True) as trial:
            return trial.fast(dropped, trial.scales[-1])

    def _agree(self, batch: Batch, wider: Batch, dropped: frozenset[FastPath]) -> bool | None:
        try:
            with selected(Selection(dropped)):
                if not only_sums_along_the_width(self._audit(batch), self._audit(wider)):
                    return False
            expected, found = self._measured(batch, dropped), self._measured(wider, dropped)
        except Exception as error:
            if not (isinstance(error, CannotCheck) or is_a_fault(error)):
                raise
            return False
        if not (expected.is_finite and expected.sketch.any()):
            return None
        limit = _GRADIENT_ROUNDING[self._parts.window.device.type] * expected.sketch.norm()
        return (
            bool((found.sketch - expected.sketch).norm() <= limit)
            and found.random_state == expected.random_state
            and all(
                ours.shape == theirs.shape and ours.allclose(theirs, _ROUNDING, equal_nan=True)
                for ours, theirs in zip(found.results, expected.results, strict=True)
            )
        )
