"""The errors that accel_ext raises instead of training differently."""


class PrecisionError(RuntimeError):
    """A weight is in a dtype that would silently change the training run."""


class CaptureError(RuntimeError):
    """A step that was required to be captured or compiled cannot be."""


class DivergenceError(RuntimeError):
    """Gradients keep coming out non-finite, so training makes no progress."""


class CheckpointError(ValueError):
    """A checkpoint cannot be written, or cannot be loaded whole. Stock Accelerate raises `ValueError` here too."""
