"""What a stock loop (`backward`, `clip_grad_norm_`, `optimizer.step()`) gains: checks, skips and compact masters."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..errors import PrecisionError
from ..precision import compact
from ..precision.manager import PrecisionManager, parameters_of
from ..precision.policy import HALF_DTYPES, name_some
from .divergence import NonFiniteTracer, SkipCounter
from .gradients import Compile, FlatGradients, flags_of
from .prepared import PreparedOptimizer

WRONG_MODEL = (
    "The optimizer holds no parameter of a prepared model, and none of its parameters got a gradient, so it would "
    "train nothing. It was probably built on another copy of the model: build it from the model that you pass to "
    "prepare(), after any step that replaces parameters."
)


def enabled_scaler(accelerator: Any) -> Any:
    scaler = accelerator.scaler
    return scaler if scaler is not None and scaler.is_enabled() else None


def _move_into(view: Tensor, parameter: Tensor) -> None:
    """After `zero_grad()` autograd allocates a new gradient. Moving each at once keeps one copy of the whole."""
    if parameter.grad is not None and parameter.grad is not view:
        parameter.grad = view.copy_(parameter.grad)


def _gradients(optimizer: PreparedOptimizer) -> list[Tensor]:
    return [p.grad for p in parameters_of([optimizer]) if p.grad is not None]


class StockLoop:
    """Shared by all the optimizers of one `Accelerator`, as the scaler is."""

    def __init__(self, accelerator: Any, precision: PrecisionManager, compile: Callable[[], Compile]) -> None:
        self._accelerator = accelerator
        self._precision = precision
        self._compile = compile
        self.skips = SkipCounter()
        self.dropped: set[Tensor] = set()  # a step that does not update these has thrown their gradients away
        self._unread: tuple[Tensor, Tensor] | None = None  # the last update's overflow flag and scale
        self._tracer: NonFiniteTracer | None = None
        self._backward_ran = False
        self._verified: set[int] = set()
        self._hooked: dict[int, tuple[int, list[Any]]] = {}
        self._placement: Any = None

    @property
    def _scaler(self) -> Any:
        return enabled_scaler(self._accelerator)

    @property
    def optimizers(self) -> list[PreparedOptimizer]:
        return [o for o in _compat.prepared(self._accelerator, "optimizers") if isinstance(o, PreparedOptimizer)]

    @property
    def has_compact(self) -> bool:
        return any(optimizer.is_compact for optimizer in self.optimizers)

    def _stage(self, optimizer: PreparedOptimizer) -> str:
        return _compat.scaler_stage(self._scaler, optimizer.optimizer)

    def _scale(self) -> Tensor:
        return _compat.scaler_tensors(self._scaler, self._accelerator.device)[0]

    def before_backward(self) -> None:
        self._precision.check(needs_ddp_hooks=True)
        self._backward_ran = True
        self.finish_iteration()
        self._build_compact_buffers()

    def _build_compact_buffers(self) -> None:
        moved = self._precision.placement is not self._placement
        for optimizer in self.optimizers:
            if not optimizer.is_compact:
                continue
            engine = optimizer.engine
            engine.refresh(moved)
            engine.holds_old_gradients = True
            builds, handles = self._hooked.get(id(engine), (0, []))
            if builds != engine.builds and isinstance(engine.gradients, FlatGradients):
                for handle in handles:
                    handle.remove()
                pairs = zip(engine.parameters, engine.gradients.views, strict=True)
                handles = [
                    p.register_post_accumulate_grad_hook(functools.partial(_move_into, view))
                    for p, view in pairs
                    if p.requires_grad
                ]
                self._hooked[id(engine)] = engine.builds, handles
                self._precision.accept_moves()
        self._placement = self._precision.placement

    # Unscaling and clipping

    def unscale(self, optimizers: Sequence[PreparedOptimizer]) -> None:
        """Unscale each optimizer at most once. Half gradients would underflow, so they stay scaled."""
        for optimizer in optimizers if self._scaler else ():
            if not optimizer.is_compact and self._stage(optimizer) == "READY":
                self._scaler.unscale_(optimizer.optimizer)

    def refuse_to_unscale(self, optimizers: Sequence[PreparedOptimizer]) -> None:
        if self._scaler and any(optimizer.is_compact for optimizer in optimizers):
            raise PrecisionError(
                "With compact masters in fp16 gradients stay scaled until the update, or they would underflow. "
                "Use accelerator.clip_grad_norm_ (it returns the true norm) or clip_grad_value_ instead of unscaling."
            )

    def _still_scaled(self) -> set[Tensor]:
        return set(parameters_of(o for o in self.optimizers if o.is_compact)) if self._scaler else set()

    @torch.no_grad()
    def clip_compact_norm(self, parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """`clip_grad_norm_` with the norm taken in fp32: an fp16 norm overflows long before a gradient does."""
        self.unscale(self.optimizers)
        scaled = self._still_scaled()
        gradients = {p: p.grad for p in parameters if p.grad is not None}
        norms = [torch.zeros((), device=self._accelerator.device)]
        for parameter, gradient in gradients.items():
            norm = torch.linalg.vector_norm(gradient, float(norm_type), dtype=torch.float32)
            norms.append(norm / self._scale() if parameter in scaled else norm)
        total = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
        if max_norm != float("inf"):
            factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
            for gradient in gradients.values():
                gradient.copy_(gradient * factor.reshape([1] * gradient.ndim))  # a 0-dim factor would round to half
        return total

    @torch.no_grad()
    def clip_value(self, parameters: Iterable[Tensor], limit: float) -> None:
        self.unscale(self.optimizers)
        scaled = self._still_scaled()
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                bound: Any = limit * self._scale() if parameter in scaled else limit
                # An overflow must survive the clamp, or the update would not be skipped.
                gradient.copy_(torch.where(gradient.isfinite(), gradient.clamp(-bound, bound), gradient))

    def share_overflow(self, parameters: list[Tensor], norm: Tensor) -> None:
        """One non-finite norm spoils every gradient that was clipped by it, so all their optimizers must skip."""
        if self._scaler and len(self.optimizers) > 1:
            clipped = set(parameters)
            for optimizer in self.optimizers:
                if not clipped.isdisjoint(parameters_of([optimizer])):
                    for flag in _compat.scaler_found_inf(self._scaler, optimizer.optimizer):
                        flag.masked_fill_(~norm.isfinite().to(flag.device), 1.0)

    # Stepping

    def step(self, optimizer: PreparedOptimizer, closure: Callable[[], Any] | None) -> bool:
        """Make the update. False if nothing is special about it, and stock should."""
        if closure is None:
            self._refuse_dropped(optimizer)
        self._verify(optimizer)
        self._precision.updates_made = True
        scaler = self._scaler
        if scaler is None and not optimizer.is_compact:
            return False
        self._count_skip()
        if scaler and self._stage(optimizer) == "STEPPED":
            self.finish_iteration()
        if optimizer.is_compact:
            if closure is not None:
                raise PrecisionError('Compact masters do not take a closure. Pass master_weights="fp32".')
            overflow = self._step_compact(optimizer)
        elif not _gradients(optimizer):
            overflow = torch.zeros_like(self._scale())  # a no-op, as in fp32; the scaler would raise
        else:
            scaler.step(optimizer.optimizer, *([] if closure is None else [closure]))
            flags = _compat.scaler_found_inf(scaler, optimizer.optimizer)
            overflow = sum((flag.to(self._accelerator.device) for flag in flags), torch.zeros_like(self._scale()))
        optimizer.set_skipped(overflow != 0)
        if scaler is None:
            self._unread = overflow, torch.ones_like(overflow)
        elif not any(self._stage(other) != "STEPPED" and _gradients(other) for other in self.optimizers):
            self.finish_iteration()
        return True

    @torch.no_grad()
    def _step_compact(self, optimizer: PreparedOptimizer) -> Tensor:
        self._precision.check()
        self._build_compact_buffers()
        engine = optimizer.engine
        if engine.fused is None or not engine.fused.refresh():
            engine.rebuild()
        gradients, fused = engine.gradients, engine.fused
        assert isinstance(gradients, FlatGradients) and fused is not None and fused.refresh()
        gradients.collect()
        compile = self._compile()
        finite = torch.stack(gradients.squares(compile)).sum().isfinite()
        live = torch.tensor(flags_of(gradients.shown, len(gradients.views))).to(finite.device, non_blocking=True)
        unscale = self._scale().reciprocal() if self._scaler else torch.ones((), device=finite.device)
        fused.apply(live & finite, unscale, compile, clear=False)
        fused.publish(gradients.shown)
        compact.restored_remainders.clear()
        overflow = (~finite).float()
        if self._scaler:
            _compat.scaler_record(self._scaler, optimizer.optimizer, "STEPPED", overflow)
        return overflow

    @torch.no_grad()
    def finish_iteration(self) -> None:
        """Update the scale once for all optimizers: after the last has stepped, or else before the next backward."""
        scaler = self._scaler
        stages = {optimizer: self._stage(optimizer) for optimizer in self.optimizers} if scaler else {}
        if all(stage == "READY" for stage in stages.values()):
            return
        old_scale = self._scale().clone()
        if "STEPPED" in stages.values():
            flags = [flag for o in stages for flag in _compat.scaler_found_inf(scaler, o.optimizer)]
            overflow = sum((flag.to(old_scale.device) for flag in flags), torch.zeros_like(old_scale))
            scaler.update(None if flags else old_scale)
            self._unread = overflow, self._scale().clone()
        # Gradients that no step has used yet will have more added to them, at the new scale.
        for optimizer, stage in stages.items():
            if stage != "STEPPED":
                factor = self._scale() / old_scale if stage == "READY" else self._scale()
                for gradient in _gradients(optimizer):
                    gradient.mul_(factor)
                _compat.scaler_record(scaler, optimizer.optimizer, "READY")

    def settle(self) -> None:
        """Before a checkpoint: leave nothing about the last update pending."""
        self.finish_iteration()
        self._count_skip()

    def restart(self, skips_in_a_row: int) -> None:
        """After loading one."""
        self._unread, self.skips.in_a_row = None, skips_in_a_row

    def _count_skip(self) -> None:
        """Count the previous update. By now the device has finished it, so reading its flag stalls little."""
        if self._unread is None:
            return
        (overflow, scale), self._unread = torch.stack(self._unread).tolist(), None
        tracer, self._tracer = self._tracer, None
        finding = tracer.finish(self._precision.autocast_dtype) if tracer else ""
        self.skips.record(overflow != 0, scale, self._scaler, lambda: finding)
        if overflow and self.skips.is_hopeless(scale, more_skips=1):
            self._tracer = NonFiniteTracer(_compat.prepared(self._accelerator, "models"))

    def _refuse_dropped(self, optimizer: PreparedOptimizer) -> None:
        if not self.dropped or _gradients(optimizer) or self.dropped.isdisjoint(parameters_of([optimizer])):
            return
        message = (
            f"{type(optimizer.optimizer).__name__}.step() would change nothing: a step from make_step keeps "
            "gradients only for its own optimizers. Pass this one to make_step too, in a list."
        )
        if id(optimizer) not in self._verified:
            raise ValueError(message)
        warnings.warn(message, stacklevel=4)  # it has had a backward pass of its own, which a GAN's loop may skip

    def _verify(self, optimizer: PreparedOptimizer) -> None:
        """At an optimizer's first real update, check that it is attached to the model being trained."""
        if id(optimizer) in self._verified or not self._backward_ran:
            return
        held = parameters_of([optimizer])
        names = self._precision.names
        strays = [p for p in held if p not in names]
        if names and len(strays) == len(held) and not _gradients(optimizer):
            raise ValueError(WRONG_MODEL)
        if any(p.dtype in HALF_DTYPES and p.grad is not None for p in strays):
            raise PrecisionError(
                "The optimizer holds half-precision weights of a model that was not prepared, so they have no masters. "
                "Pass the model to prepare() together with the optimizer."
            )
        warn_of_replaced_weights(strays, names, self.optimizers, lambda p: p.grad is not None)
        self._verified.add(id(optimizer))


def warn_of_replaced_weights(
    strays: list[Tensor], names: dict[Tensor, str], optimizers: Sequence[Any], has_gradient: Callable[[Tensor], bool]
) -> None:
    """A head or embedding replaced after the optimizer was built leaves it holding the old one."""
    if any(p.requires_grad and not has_gradient(p) for p in strays):
        held = set(parameters_of(optimizers))
        if missed := [name for p, name in names.items() if p.requires_grad and p not in held]:
            warnings.warn(
                f"No optimizer holds {name_some(missed)}, while one holds weights that are in no prepared model. "
                "Build the optimizer after resizing or replacing layers, or those will not train.",
                stacklevel=2,
            )
