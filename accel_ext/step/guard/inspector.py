"""Running a batch forward once more, under audit, to learn something about it. Nothing that this changes is kept."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from accel_ext.capture.audit.hazards import Audit, Hazard
from accel_ext.capture.audit.undo import Undo, norm_statistics, undone
from accel_ext.capture.graphs import StepState
from accel_ext.capture.watch.python_state import PythonState
from accel_ext.optim.divergence import NonFiniteTracer
from accel_ext.step.microbatch import MicroBatch
from accel_ext.step.window import Window
from accel_ext.types import Batch


class Inspector:
    """Keeps a step's latest batches. `run_aside` is the step's, so that their tensors take no more GPU memory."""

    def __init__(
        self,
        micro_batch: MicroBatch,
        window: Window,
        python_state: PythonState,
        run_aside: Callable[[Callable[[], None]], None],
    ) -> None:
        self._micro_batch, self._window, self._python_state = micro_batch, window, python_state
        self._run_aside = run_aside
        self._recent: list[tuple[Batch, Tensor | None]] = []  # with their losses

    def note_batch(self, batch: Batch, keep_earlier: bool) -> None:
        self._recent = [*(self._recent if keep_earlier else ()), (batch, None)]

    def note_loss(self, loss: Tensor) -> None:
        self._recent[-1] = self._recent[-1][0], loss

    def written_state(self) -> StepState:
        """What has to be put back to undo a whole micro-batch."""
        window, state = self._window, self._python_state
        gradients = [buffer for store in window.stores for buffer in store.gradients.buffers]
        # cuDNN keeps a random state of its own for a recurrent layer's dropout, which cannot be put back.
        in_cudnn = any(isinstance(m, nn.RNNBase) and m.dropout and m.training for m in state.modules)
        can_be_undone = not (in_cudnn and window.device.type == "cuda")
        in_mid_window = window.calls > 0 and window.clears_gradients
        return StepState(
            gradients, norm_statistics(state), window.sketch, can_be_undone, window.overwrites, in_mid_window
        )

    def rehearse(self, batch: Batch, audit: Audit) -> None:
        undo = Undo(norm_statistics(self._python_state))
        with undone(undo, self._python_state, audit.device), undo, audit.watching(self._micro_batch.where):
            self._micro_batch.forward_only(batch)

    def audit(self, batch: Batch) -> Audit:
        audit = Audit(self._window.device, strict=False)
        self._run_aside(lambda: self.rehearse(batch, audit))
        return audit

    def find_non_finite(self, dtype: torch.dtype | None) -> str:
        """Say where the first value that is not finite arises. `dtype` is that of autocast."""
        spoilt = (batch for batch, loss in self._recent if loss is not None and not loss.isfinite())
        tracer = NonFiniteTracer(self._python_state.roots)
        try:
            self.audit(next(spoilt, self._recent[-1][0]))
        finally:
            finding = tracer.finish(dtype)
        return finding

    def find_hazards(self) -> list[Hazard]:
        """The obstacles to capture that the last batch meets."""
        audit = Audit(self._window.device, strict=False)
        if self._recent and not self._window.reducer.is_sharded:  # under FSDP2 a forward pass needs every process
            with contextlib.suppress(Exception):  # the batch on which the loss raised has already been reported
                self._run_aside(lambda: self.rehearse(self._recent[-1][0], audit))
        return audit.hazards
