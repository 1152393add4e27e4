"""The home of one optimizer's weights, remainders, gradients and moments."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from accel_ext._private import torch_fsdp, torch_optim
from accel_ext.capture.watch.tables import TensorLists
from accel_ext.errors import PrecisionError
from accel_ext.precision import compact
from accel_ext.precision.manager import parameters_of
from accel_ext.precision.policy import HALF_DTYPES

from .buffers import int8
from .buffers.flat import hide_shared_storage_of, shared_addresses
from .buffers.gradients import FlatGradients, ShardedGradients
from .compact_hooks import refuse_plain_step
from .fused import FusedUpdate
from .rules import rule_of

_params_of = itemgetter("params")


def why_not_fused(optimizer: Optimizer, kinds: tuple[type, ...] = (AdamW, Adam, SGD)) -> str | None:
    """Say why we cannot run this optimizer's update. A subclass may update differently, so the type must be exact."""
    name = type(optimizer).__name__
    if type(optimizer) not in kinds:
        return f"{name} is not torch.optim's {' or '.join(kind.__name__ for kind in kinds)}"
    if rule_of(optimizer) is None:
        return f"{name} has amsgrad, maximize or differentiable set"
    if any(hook is not refuse_plain_step for hook in torch_optim.step_hooks(optimizer)):
        return f"{name} has step hooks"
    return None


def why_not_compact(optimizer: Optimizer) -> str | None:
    return why_not_fused(optimizer, (AdamW, Adam))


def int8_refusal(reason: str) -> PrecisionError:
    return PrecisionError(f'Cannot use moments="int8": {reason}. Pass moments="auto".')


def refuse_unfit_for_int8(optimizer: Optimizer) -> None:
    """Refuse an optimizer that cannot have 8-bit moments, which only our own rule for Adam can read."""
    if reason := why_not_compact(optimizer):
        raise int8_refusal(reason)


class Store:
    """It is rebuilt when the user changes what the optimizer trains.

    `models` and `optimizers` give everything that is prepared, so that shared weights are left where they are.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        models: Sequence[nn.Module],
        optimizers: Callable[[], Sequence[Optimizer]],
        sharded: bool,
        moments: str = "auto",
    ) -> None:
        self.optimizer = optimizer
        self.moments = moments
        self._models = models
        self._optimizers = optimizers
        self._sharded = sharded
        self.builds = 0
        self.parameters: list[Tensor] = []
        self.gradients = FlatGradients([])
        self.fused: FusedUpdate | None = None
        self.obstacle: str | None = None
        self.window_owner: object = None  # the step whose open window these gradients belong to
        self.holds_old_gradients = False
        self.restored: list[compact.Remainder] = []  # loaded from the optimizer's state since the last update
        self._groups: TensorLists | None = None
        self._hooks = 0
        self._placement: list[tuple[int, torch.dtype]] = []
        self._sparse: set[Tensor] = set()

    def _has_same_outline(self) -> bool:
        return (
            self._groups is not None
            and self._groups.are(list(map(_params_of, self.optimizer.param_groups)))
            and self._hooks == len(torch_optim.step_hooks(self.optimizer))
        )

    def _current_placement(self) -> list[tuple[int, torch.dtype]]:
        return [(p.data_ptr(), p.dtype) for p in self.parameters]

    def refresh(self, weights_may_have_changed: bool) -> None:
        """Build the buffers on first use, and again if weights were added, unfrozen or moved."""
        same_outline = self._has_same_outline()
        if same_outline and not weights_may_have_changed:
            return
        known = set(self.parameters)
        wanted = list(dict.fromkeys(p for p in parameters_of([self.optimizer]) if p.requires_grad or p in known))
        if not same_outline or set(wanted) != known or self._current_placement() != self._placement:
            self.parameters = wanted
            self.rebuild()

    @torch.no_grad()
    def rebuild(self) -> None:
        self.builds += 1
        self._groups = None
        self.fused = None
        self.gradients = FlatGradients([])  # frees the old buffers before the new ones are made
        self.obstacle = self._find_obstacle()
        self._refuse_weights_without_masters()
        is_int8 = self.moments == "int8"
        if is_int8 and self.parameters and (reason := why_not_compact(self.optimizer) or self.obstacle):
            raise int8_refusal(reason)
        kind = ShardedGradients if self._sharded else FlatGradients
        self.gradients = kind(self.parameters, int8.BLOCK if is_int8 else None)
        if self.obstacle is None and (rule := rule_of(self.optimizer)):
            self.fused = FusedUpdate(self.optimizer, rule, self.gradients, self.moments)
            torch_fsdp.gather_from_new_places(self._models, set(self.parameters))
        modules = [module for model in self._models for module in model.modules()]
        self._sparse = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
        if self.fused:
            hide_shared_storage_of(set(self.parameters), modules)
        self._groups = TensorLists(map(_params_of, self.optimizer.param_groups))
        self._hooks, self._placement = len(torch_optim.step_hooks(self.optimizer)), self._current_placement()

    def _find_obstacle(self) -> str | None:
        if not self.parameters:
            return "it holds no trainable parameter"
        any_compact = any(map(compact.is_compact, self.parameters))
        if reason := (why_not_compact if any_compact else why_not_fused)(self.optimizer):
            return reason
        ours = set(self.parameters)
        stored = [torch_fsdp.local(p.data) if self._sharded else p.data for p in ours]
        if any(x.dtype not in (torch.float32, *HALF_DTYPES) or type(x) is not Tensor for x in stored):
            return "it holds parameters that are not plain fp32 tensors"
        if self._sharded and any(x.is_pinned() for x in stored):
            return "FSDP2 keeps its parameters in pinned main memory"
        if len({p.device for p in ours}) > 1:
            return "its parameters are on several devices"
        if not ours.isdisjoint(parameters_of(o for o in self._optimizers() if o is not self.optimizer)):
            return "another optimizer holds some of its parameters"
        recurrent = (m for model in self._models for m in model.modules() if isinstance(m, nn.RNNBase))
        if not shared_addresses(ours, self._models).isdisjoint(filter(None, map(Tensor.data_ptr, ours))):
            return "some of its parameters share memory with other tensors"
        if any(p.is_cuda and p in ours for module in recurrent for p in module.parameters()):
            return "cuDNN keeps recurrent weights in a buffer of its own"
        return None

    def _refuse_weights_without_masters(self) -> None:
        half = [p for p in self.parameters if p.dtype in HALF_DTYPES]
        if not all(map(compact.is_compact, half)):
            raise PrecisionError(
                "The optimizer holds half-precision weights that have no masters. Pass their model to prepare() "
                "together with the optimizer."
            )
        if half and self.obstacle is not None:
            raise PrecisionError(f'Compact masters cannot be updated: {self.obstacle}. Pass master_weights="fp32".')

    def follow_hyperparameters(self, touched: int) -> None:
        """Upload the groups' settings. If they now call for other buffers, move the gradients `touched` to those."""
        if self.fused is not None and not self.fused.refresh():
            self.gradients.show(touched)  # through `p.grad`, the gradients outlive their buffers
            self.rebuild()
            self.gradients.adopt()
            assert self.fused is None or self.fused.refresh()

    def forget_restored(self) -> None:
        while self.restored:
            self.restored.pop().is_restored = False

    def finish_update(self, touched: int, skipped: bool, clear: bool = True) -> None:
        """Show the fused update's state, or run the optimizer's own `step` on gradients that are ready for it."""
        self.forget_restored()
        if self.fused is not None:
            return None if skipped else self.fused.publish(touched)
        if self.moments == "int8":  # it holds no trainable parameter yet
            return torch_optim.mark_optimizer_stepped(self.optimizer)
        if not skipped:
            self.gradients.show(touched)
            for parameter in self._sparse.intersection(self.parameters):
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to_sparse(1)
            self.optimizer.step()
            self.gradients.show(0)
        if clear:
            self.gradients.zero()
