"""When the check runs."""

from collections import Counter
from collections.abc import Hashable

_FIRST_INTERVAL, _GROWTH, _LONGEST_INTERVAL = 30, 39, 2000  # so the updates are 0, 30, 1200, 3200, 5200 and so on
_RETRIES_AT_ONCE = 8  # later ones wait for 1, 2, 4 micro-batches and so on


class Schedule:
    """At the start, at growing intervals, and after something new."""

    def __init__(self) -> None:
        self.updates = 0
        self._next = 0
        self._is_asked = False
        self._changes: Counter[str] = Counter()
        self._seen: set[Hashable] = set()
        self._retries = self._passed_over = 0

    def note_change(self, subject: str) -> None:
        """Ask for a check after a change.

        Something that keeps changing, such as an annealed weight, counts the 1st, 2nd, 4th, 8th time and so on.
        """
        self._changes[subject] += 1
        self._is_asked |= self._changes[subject].bit_count() == 1

    def note(self, kind: Hashable) -> None:
        """A kind of batch that no check has met yet asks for one."""
        if kind not in self._seen:
            self._seen.add(kind)
            self._is_asked = True

    def is_due(self, window_is_open: bool) -> bool:
        """Whether a check should run now. It is asked once for each micro-batch."""
        self._passed_over += 1
        if self._retries and self._passed_over > 2 ** (self._retries - _RETRIES_AT_ONCE):
            return True
        return self._is_asked or (self.updates >= self._next and not window_is_open)

    def note_check(self, may_do_better: bool) -> None:
        """Plan the next check. `may_do_better` says that this batch showed nothing, and the next one might."""
        self._retries = self._retries + 1 if may_do_better else 0
        self._is_asked, self._passed_over = False, 0
        if self.updates >= self._next:
            self._next = self.updates + min(max(_GROWTH * self.updates, _FIRST_INTERVAL), _LONGEST_INTERVAL)
