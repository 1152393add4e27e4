"""Finding the optimisations that are at fault."""

from collections.abc import Callable, Set

from accel_ext.fast_paths import FastPath


def at_fault(suspects: Set[FastPath], works_without: Callable[[frozenset[FastPath]], bool]) -> frozenset[FastPath]:
    """The few of `suspects` without which a run works, given that it fails with all of them. Empty if none will do.

    They are dropped one after another until it works, and the last of them is kept. Compilation goes early, so that
    the other trials compile nothing.
    """
    guilty: frozenset[FastPath] = frozenset()
    remaining = [path for path in FastPath if path in suspects]
    while True:
        counts = range(1, len(remaining) + 1)
        enough = next((count for count in counts if works_without(guilty.union(remaining[:count]))), None)
        if enough is None:
            return frozenset()
        *remaining, last = remaining[:enough]
        guilty |= {last}
        if not remaining or works_without(guilty):
            return guilty
