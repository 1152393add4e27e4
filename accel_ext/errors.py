"""The errors that accel_ext raises instead of training differently."""


class PrecisionError(RuntimeError):
    """A weight is in a dtype that would silently change the training run."""


class CaptureError(RuntimeError):
    """A step that was required to be captured or compiled cannot be."""


class DivergenceError(RuntimeError):
    """Gradients keep coming out non-finite, so training makes no progress."""


class CheckpointError(ValueError):
    """A checkpoint cannot be written, or cannot be loaded whole. Stock Accelerate raises `ValueError` here too."""


class ProcessError(RuntimeError):
    """One process has failed in work that all of them must finish together."""


def in_one_line(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def brief(error: BaseException) -> str:
    """Another library's message, on one line."""
    return " ".join(str(error).split()) or type(error).__name__
