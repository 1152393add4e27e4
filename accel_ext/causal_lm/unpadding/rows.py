"""Where the tokens of a padded batch go when its examples are joined in one row. It all runs on the host."""

import numpy as np
from numpy.typing import NDArray

from accel_ext.capture.inputs import size_for
from accel_ext.check.sample import IGNORED

Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]

_SMALLEST_SIZE = 16
_LABEL_EIGHTHS = (1, 3, 5, 8)


def power_of_two(count: int) -> int:
    return max(_SMALLEST_SIZE, 1 << (count - 1).bit_length())


def label_places(labelled: Flags) -> Indices:
    """The flat positions whose output predicts a label, rounded up to `head_rows`.

    The surplus points at the very last position, which predicts nothing.
    """
    places = np.flatnonzero(_sources(labelled))
    return np.pad(places, (0, head_rows(len(places), labelled.size) - len(places)), constant_values=labelled.size - 1)


def head_rows(labels: int, positions: int) -> int:
    """The rows that the head runs on. For a graph, they are one of four shares of the positions."""
    shares = (max(2, positions * eighths // 8) for eighths in _LABEL_EIGHTHS)
    return size_for(labels, next(size for size in shares if size >= labels))


def _sources(labelled: Flags) -> Flags:
    return np.pad(labelled[:, 1:], ((0, 0), (0, 1)))


class Rows:
    """A batch as `[rows, tokens]` arrays. `mask` and `positions` are the batch's own, if it has them."""

    def __init__(
        self, ids: Indices, labels: Indices, mask: Flags | None, positions: Indices | None, keeps_tails: bool
    ) -> None:
        self.ids, self.labels, self.positions = ids, labels, positions
        self.labelled = labelled = labels != IGNORED
        self._mask = np.ones_like(labelled) if mask is None else mask
        self.labelled[:, 0] = False  # nothing predicts it
        starts = np.zeros_like(labelled)
        if positions is not None:  # as `attention.static_masks` tells packed documents apart
            starts[:, 1:] = np.diff(positions) != 1 if mask is None else ((positions == 0) & mask)[:, 1:]
        starts[:, 0] = True
        self._documents = starts.cumsum().reshape(starts.shape) - 1
        # With a mask, each row is one example, whatever its positions do.
        self.examples = self._documents if mask is None else np.indices(starts.shape)[0]
        needed = self.labelled | _sources(self.labelled)
        if mask is None:  # what follows a document's last label has no effect, and is usually padding
            mask = np.ones_like(labelled) if keeps_tails else self._is_followed_by(needed)
        self.real = mask
        # A padding token stays if it has a label, or if a label is predicted from it. The second happens with left
        # padding, when the first real token has a label.
        self.kept = mask | needed
        self.fully_masked = _sources(self.labelled) & ~mask

    def _is_followed_by(self, flags: Flags) -> Flags:
        """Whether the flag is set at this token or a later one of its document."""
        last = np.full(self._documents.max() + 1, -1)
        np.maximum.at(last, self._documents[flags], np.flatnonzero(flags))
        return np.arange(flags.size).reshape(flags.shape) <= last[self._documents]

    @property
    def is_packed(self) -> bool:
        """Whether the positions begin anew inside some row."""
        return self.positions is not None and bool(((self.positions == 0) & self._mask).sum(axis=1).max() > 1)

    def can_be_packed(self, has_window: bool) -> bool:
        """False if a padding token's output counts and depends on real tokens, or if removing one moves a window."""
        after_real = self.real.cumsum(axis=1) > 0
        holes = ~self.real & after_real & self._is_followed_by(self.real)
        return not ((self.fully_masked & after_real).any() or (holes & (self.kept | has_window)).any())

    @property
    def are_padded_on_the_right(self) -> bool:
        """Whether each row is one document, which begins in the first column and has no gap."""
        is_first = self._documents == self._documents[:, :1]
        has_no_gap = all((flags[:, 1:] <= flags[:, :-1]).all() for flags in (self.kept, self.real))
        return has_no_gap and bool(is_first[self.kept].all()) and not self.fully_masked.any()

    def segment_ends(self) -> Indices:
        """Among the kept tokens: where each run that attends to itself ends. A padding token is a run of its own."""
        documents, real = self._documents[self.kept], self.real[self.kept]
        ends = np.flatnonzero((documents[1:] != documents[:-1]) | ~real[1:] | ~real[:-1]) + 1
        return np.append(ends, len(real))

    def example_ends(self) -> Indices:
        return np.bincount(self.examples[self.kept], minlength=self.examples.max() + 1).cumsum()

    def position_ids(self, count_real_tokens: bool) -> Indices:
        """Those that the model would have given the padded batch: each token's column, or as OPT does, its count."""
        if self.positions is not None:
            return self.positions
        return (self.real.cumsum(axis=1) - 1).clip(min=0) if count_real_tokens else np.indices(self.real.shape)[1]
