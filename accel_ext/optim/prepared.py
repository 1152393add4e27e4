"""The optimizer that `prepare` returns."""

from collections.abc import Callable
from typing import Any, Protocol

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer

from accel_ext._private import hf_accelerate
from accel_ext.errors import PrecisionError
from accel_ext.precision import compact
from accel_ext.precision.manager import parameters_of
from accel_ext.precision.policy import HALF_DTYPES

from . import compact_hooks
from .store import Store, why_not_compact


class Loop(Protocol):
    """What makes the update of a stock loop."""

    def step(self, optimizer: "PreparedOptimizer", closure: Callable[[], Any] | None) -> bool:
        """Update the weights, or return `False` to leave that to Accelerate."""


class PreparedOptimizer(AcceleratedOptimizer):
    """Stock's wrapper, with true skip reporting, one scale update per iteration, and our formats of state."""

    loop: Loop | None = None  # an unpickled copy has none, and behaves as stock's does
    is_compact = False
    instead_of_next_step: Callable[[], None] | None = None  # set by a trainer whose gradients a `Step` holds
    needs_our_update = False  # torch's own `step` could not read its masters or its moments

    def __init__(self, optimizer: Optimizer, device_placement: bool, scaler: Any, loop: Loop, store: Store):
        self.optimizer = optimizer
        self.loop = loop
        self.store = store
        self.follow_layout()
        rates = [group.get("lr") for group in optimizer.param_groups]
        super().__init__(optimizer, device_placement=device_placement, scaler=scaler)
        # Stock round-trips the state dict, which cuts a tensor learning rate off from whoever holds it.
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            if isinstance(rate, Tensor):
                group["lr"] = rate

    def follow_layout(self) -> None:
        self.is_compact = any(map(compact.is_compact, parameters_of([self.optimizer])))
        if self.is_compact and (reason := why_not_compact(self.optimizer)):
            raise PrecisionError(
                f'Compact masters cannot be updated: {reason}. Use AdamW, or pass master_weights="fp32".'
            )
        self.needs_our_update = self.is_compact or self.store.moments == "int8"
        if self.needs_our_update:
            compact_hooks.install(self.optimizer, self.store.restored)

    def build_buffers(self) -> None:
        """Build the buffers at the end of `prepare`. Later, a forward pass would hold the weights that this moves."""
        awaits_its_model = not self.is_compact and any(p.dtype in HALF_DTYPES for p in parameters_of([self.optimizer]))
        if self.needs_our_update and not awaits_its_model:
            self.store.refresh(weights_may_have_changed=True)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if (update := self.instead_of_next_step) is not None:
            self.instead_of_next_step = None
            update()
        elif self.loop is None:
            super().step(closure)
        elif self.gradient_state.sync_gradients and not self.loop.step(self, closure):
            self.set_skipped(False)
            super().step(closure)

    @property
    def step_was_skipped(self) -> bool:
        self.set_skipped(bool(super().step_was_skipped))  # the only host read, and only if someone asks
        return super().step_was_skipped

    def set_skipped(self, skipped: Tensor | bool) -> None:
        hf_accelerate.set_step_was_skipped(self, skipped)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for state in self.optimizer.state.values() if not self.is_compact else ():
            if isinstance(state, dict) and "exp_avg" in state:
                state.pop(compact_hooks.REMAINDER, None)  # saved in the compact layout
        if self.loop is not None and self.store.fused is not None:
            self.store.refresh(weights_may_have_changed=False)  # a group may have been added
            self.store.follow_hyperparameters(self.store.gradients.shown)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("loop", "store")}
