"""Having the machine to oneself for a timing, by suspending the other pieces of the run."""

import contextlib
import os
import time
from collections.abc import Iterator

import filelock
import psutil

ROOT, LOCK = "ACCEL_EXT_PIECES_ROOT", "ACCEL_EXT_PIECES_LOCK"
_DRAIN_SECONDS = 0.5  # for the kernels that the others have already launched


def _others() -> list[psutil.Process]:
    """The processes that the run started, apart from this one's own line."""
    this = psutil.Process()
    own = {this, *this.parents(), *this.children(recursive=True)}
    return [other for other in psutil.Process(int(os.environ[ROOT])).children(recursive=True) if other not in own]


def resume(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    with filelock.FileLock(os.environ[LOCK]):
        for other in (others := _others()):
            with contextlib.suppress(psutil.NoSuchProcess):
                other.suspend()
        try:
            time.sleep(_DRAIN_SECONDS if others else 0)
            yield
        finally:
            resume(others)
