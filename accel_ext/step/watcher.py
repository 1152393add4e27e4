"""The one place where a step learns what the user has changed since its last call."""

from collections.abc import Sequence

from torch import Tensor, nn

from accel_ext.capture.watch.change import Change
from accel_ext.capture.watch.python_state import PythonState
from accel_ext.optim.prepared import PreparedOptimizer
from accel_ext.precision.manager import PrecisionManager, parameters_of
from accel_ext.types import LossFunction

_WEIGHTS = Change("which weights are trainable, or where they are stored")


class Watcher:
    """`all_optimizers` is Accelerate's live list."""

    def __init__(
        self,
        loss_fn: LossFunction,
        model: nn.Module,
        precision: PrecisionManager,
        optimizers: Sequence[PreparedOptimizer],
        all_optimizers: Sequence[PreparedOptimizer],
    ) -> None:
        self.python_state = PythonState(loss_fn, [model], lambda: precision.names)
        self._precision = precision
        self._optimizers, self._all_optimizers = optimizers, all_optimizers
        self._stores = [optimizer.store for optimizer in optimizers]
        self._outline: tuple[int, ...] = ()
        self._placement: object = None

    def change(self) -> Change | None:
        """Check the weights, bring the optimizers' buffers up to date, and say what is new since the last call."""
        precision = self._precision
        precision.check()
        change = self.python_state.changed()
        moved = precision.placement is not self._placement and precision.placement != self._placement
        for store in self._stores:
            store.refresh(moved or change is not None)
        outline = len(self._all_optimizers), *(store.builds for store in self._stores)
        if rebuilt := outline != self._outline:
            precision.accept_moves()
            self.python_state.survey()
        self._placement, self._outline = precision.placement, outline
        return change or (_WEIGHTS if moved or rebuilt else None)

    def other_weights(self) -> list[Tensor]:
        """The trainable parameters in reach that this step does not update."""
        ours = set(parameters_of(self._optimizers))
        of_models = (p for model in self.python_state.roots for p in model.parameters())
        reachable = dict.fromkeys([*self._precision.names, *parameters_of(self._all_optimizers), *of_models])
        return [p for p in reachable if p.requires_grad and p not in ours]
