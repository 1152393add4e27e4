"""What the capture backends have in common."""

from collections.abc import Callable
from typing import Any

Function = Callable[[], Any]


class Backend:
    """This one records nothing: the step's Python runs again, over the static buffers."""

    description = "static buffers with no tape: on CPU a compiled step is taped only with Inductor and causal_lm_loss"
    audits_recording = False

    def run(self, function: Function) -> Any:
        """Call `function` without recording it."""
        return function()

    def record(self, function: Function) -> tuple[Function, Any]:
        """Execute `function` exactly once. Returns a function that does it again, and this execution's result.

        A replay may overwrite the tensors of any earlier result.
        """
        return function, function()


class RecordingFailed(Exception):
    """The backend could not record the function, and none of its work was executed."""
