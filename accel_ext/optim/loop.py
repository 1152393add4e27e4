"""What a stock loop (`backward`, `clip_grad_norm_`, `optimizer.step()`) gains: checks, skips and smaller state."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from accel_ext._private import hf_accelerate, torch_fsdp
from accel_ext.errors import PrecisionError
from accel_ext.precision.manager import PrecisionManager, parameters_of
from accel_ext.precision.policy import HALF_DTYPES, name_some

from .buffers.gradients import Compile
from .divergence import NonFiniteTracer, SkipCounter
from .prepared import PreparedOptimizer
from .reducer import Reducer
from .scale import DynamicScale, LossScale, gradients_of, loss_scale
from .store import int8_refusal
from .updater import Updater, clip_factor

WRONG_MODEL = (
    "The optimizer holds no parameter of a prepared model, and none of its parameters got a gradient, so it would "
    "train nothing. It was probably built on another copy of the model: build it from the model that you pass to "
    "prepare(), after any step that replaces parameters."
)


def _move_into(view: Tensor, parameter: Tensor) -> None:
    """Move a gradient into its buffer.

    After `zero_grad()` autograd allocates a new gradient. Moving each at once keeps one copy of the whole.
    """
    if parameter.grad is not None and parameter.grad is not view:
        parameter.grad = view.copy_(parameter.grad)


class StockLoop:
    """Shared by all the optimizers of one `Accelerator`, as the scaler is."""

    def __init__(self, accelerator: Accelerator, precision: PrecisionManager, compile: Callable[[], Compile]) -> None:
        self._accelerator = accelerator
        self.precision = precision
        self._compile = compile
        self.skips = SkipCounter()
        self.dropped: set[Tensor] = set()  # a step that does not update these has thrown their gradients away
        self._unread: tuple[Tensor, Tensor] | None = None  # the last update's overflow flag and scale
        self._tracer: NonFiniteTracer | None = None
        self._backward_ran = False
        self._verified: set[int] = set()
        self._hooked: dict[int, tuple[int, list[Any]]] = {}
        self._placement: object = None

    @property
    def scale(self) -> LossScale:
        return loss_scale(self._accelerator.scaler, self._accelerator.device)

    @property
    def optimizers(self) -> list[PreparedOptimizer]:
        return [o for o in hf_accelerate.prepared(self._accelerator, "optimizers") if isinstance(o, PreparedOptimizer)]

    @property
    def has_compact(self) -> bool:
        return any(optimizer.is_compact for optimizer in self.optimizers)

    def before_backward(self) -> None:
        self.precision.check(needs_ddp_hooks=True)
        if self.precision.policy.moments == "int8" and not self.optimizers:
            raise int8_refusal("it applies to the optimizers that prepare() returns, and none has been prepared")
        self._backward_ran = True
        self.finish_iteration()
        self._build_buffers()

    def _build_buffers(self) -> None:
        moved = self.precision.placement is not self._placement
        for optimizer in self.optimizers:
            if not optimizer.needs_our_update:
                continue
            store = optimizer.store
            store.refresh(moved)
            store.holds_old_gradients = True
            builds, handles = self._hooked.get(id(store), (0, []))
            if builds != store.builds:
                for handle in handles:
                    handle.remove()
                pairs = zip(store.parameters, store.gradients.views, strict=True)
                handles = [
                    p.register_post_accumulate_grad_hook(functools.partial(_move_into, view))
                    for p, view in pairs
                    if p.requires_grad
                ]
                self._hooked[id(store)] = store.builds, handles
                self.precision.accept_moves()
        self._placement = self.precision.placement

    # Unscaling and clipping

    def unscale(self, optimizers: Sequence[PreparedOptimizer]) -> None:
        """Unscale the gradients. Half ones would underflow, so they stay scaled."""
        for optimizer in optimizers:
            if not optimizer.is_compact:
                self.scale.unscale(optimizer.optimizer)

    def refuse_to_unscale(self, optimizers: Sequence[PreparedOptimizer]) -> None:
        if self.scale.is_dynamic and any(optimizer.is_compact for optimizer in optimizers):
            raise PrecisionError(
                "With compact masters in fp16 gradients stay scaled until the update, or they would underflow. "
                "Use accelerator.clip_grad_norm_ (it returns the true norm) or clip_grad_value_ instead of unscaling."
            )

    def _unscale_what_can_be(self) -> tuple[set[Tensor], Tensor]:
        """Unscale, and return the parameters whose gradients are still scaled, and the scale."""
        self.unscale(self.optimizers)
        return set(
            parameters_of(o for o in self.optimizers if o.is_compact and self.scale.is_dynamic)
        ), self.scale.value

    @torch.no_grad()
    def clip_compact_norm(self, parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """`clip_grad_norm_` with the norm taken in fp32: an fp16 norm overflows long before a gradient does."""
        scaled, scale = self._unscale_what_can_be()
        gradients = {p: p.grad for p in parameters if p.grad is not None}
        norms = [torch.zeros((), device=self._accelerator.device)]
        for parameter, gradient in gradients.items():
            norm = torch_fsdp.whole(torch.linalg.vector_norm(gradient, float(norm_type), dtype=torch.float32))
            norms.append(norm / scale if parameter in scaled else norm)
        total = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
        if max_norm != float("inf"):
            factor = clip_factor(total, max_norm)
            for gradient in map(torch_fsdp.local, gradients.values()):
                gradient.copy_(gradient * factor.reshape([1] * gradient.ndim))  # a 0-dim factor would round to half
        return total

    @torch.no_grad()
    def clip_value(self, parameters: Iterable[Tensor], limit: float) -> None:
        scaled, scale = self._unscale_what_can_be()
        for parameter in parameters:
            if parameter.grad is not None:
                gradient = torch_fsdp.local(parameter.grad)
                bound: Any = limit * scale if parameter in scaled else limit
                # An overflow must survive the clamp, or the update would not be skipped.
                gradient.copy_(torch.where(gradient.isfinite(), gradient.clamp(-bound, bound), gradient))

    def share_overflow(self, parameters: list[Tensor], norm: Tensor) -> None:
        if len(self.optimizers) > 1:
            clipped = set(parameters)
            spoilt = [o.optimizer for o in self.optimizers if not clipped.isdisjoint(parameters_of([o]))]
            self.scale.spread_overflow(spoilt, norm)

    # Stepping

    def step(self, optimizer: PreparedOptimizer, closure: Callable[[], Any] | None) -> bool:
        """Make the update. False if nothing is special about it, and stock should."""
        if closure is None:
            self._refuse_dropped(optimizer)
        self._verify(optimizer)
        self.precision.updates_made = True
        scale = self.scale
        if not (scale.is_dynamic or optimizer.needs_our_update):
            return False
        self._count_skip()
        if scale.has_stepped(optimizer.optimizer):
            self.finish_iteration()
        if isinstance(scale, DynamicScale) and not optimizer.needs_our_update:
            overflow = scale.step(optimizer.optimizer, closure)
        elif closure is None:
            overflow = self._run_our_update(optimizer, scale)
        elif optimizer.is_compact:
            raise PrecisionError('Compact masters do not take a closure. Pass master_weights="fp32".')
        else:
            raise int8_refusal("its update does not take a closure")
        optimizer.set_skipped(overflow != 0)
        if not scale.is_dynamic:
            self._unread = overflow, scale.value
        elif all(scale.has_stepped(other.optimizer) or not gradients_of(other) for other in self.optimizers):
            self.finish_iteration()
        return True

    @torch.no_grad()
    def _run_our_update(self, optimizer: PreparedOptimizer, scale: LossScale) -> Tensor:
        """The step's own stages, less those that the script has run: DDP has reduced, and it may have clipped."""
        self.precision.check()
        self._build_buffers()
        store, compile = optimizer.store, self._compile()
        value = scale.value if optimizer.is_compact else scale.after_unscaling(optimizer.optimizer)
        store.gradients.collect()
        updater, touched = Updater([store], Reducer(value.device)), [store.gradients.shown]
        verdict = updater.judge(*updater.reduce(torch.ones_like(value), touched), value, compile)
        updater.apply(verdict, compile, clear=False)
        updater.finish(touched, skipped=False)  # whether it was is not read until the next update
        scale.mark_stepped(optimizer.optimizer, verdict.overflowed)
        return verdict.overflowed

    def finish_iteration(self) -> None:
        """Move the scale: after the last optimizer has stepped, or else before the next backward."""
        if (overflow := self.scale.finish_iteration([o.optimizer for o in self.optimizers])) is not None:
            self._unread = overflow, self.scale.value.clone()

    def settle(self) -> None:
        """Leave nothing about the last update pending, as a checkpoint needs."""
        self.finish_iteration()
        self._count_skip()

    def restart(self, skips_in_a_row: int) -> None:
        """Take up a checkpoint's count of skips."""
        self._unread, self.skips.in_a_row = None, skips_in_a_row

    def _count_skip(self) -> None:
        """Count the previous update. By now the device has finished it, so reading its flag stalls little."""
        if self._unread is None:
            return
        (overflow, scale), self._unread = torch.stack(self._unread).tolist(), None
        tracer, self._tracer = self._tracer, None
        finding = tracer.finish(self.precision.autocast_dtype) if tracer else ""
        self.skips.record(overflow != 0, scale, self.scale, lambda: finding)
        if overflow and self.skips.is_hopeless(scale, more_skips=1):
            self._tracer = NonFiniteTracer(hf_accelerate.prepared(self._accelerator, "models"))

    def _refuse_dropped(self, optimizer: PreparedOptimizer) -> None:
        if not self.dropped or gradients_of(optimizer) or self.dropped.isdisjoint(parameters_of([optimizer])):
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
        held, names = parameters_of([optimizer]), self.precision.names
        reached = {p for p in held if p.grad is not None}
        if any(p.dtype in HALF_DTYPES and p not in names for p in reached):
            raise PrecisionError(
                "The optimizer holds half-precision weights of a model that was not prepared, so they have no masters. "
                "Pass the model to prepare() together with the optimizer."
            )
        self.refuse_wrong_model(held, reached, names)
        self._verified.add(id(optimizer))

    def refuse_wrong_model(self, held: Sequence[Tensor], reached: set[Tensor], names: dict[Tensor, str]) -> None:
        """Raise if an optimizer is not attached to the model.

        `held` are an optimizer's parameters, `reached` those that got a gradient, and `names` the models' own.
        """
        if not any(p.requires_grad for p in held):  # a stand-in, as for optimizers that run in gradient hooks
            return
        strays = [p for p in held if p not in names]
        if names and strays and len(strays) == len(held) and not reached:
            raise ValueError(WRONG_MODEL)
        # A head or embedding replaced after the optimizer was built leaves it holding the old one.
        if any(p.requires_grad and p not in reached for p in strays):
            trained = set(parameters_of(hf_accelerate.prepared(self._accelerator, "optimizers")))
            if missed := [name for p, name in names.items() if p.requires_grad and p not in trained]:
                warnings.warn(
                    f"No optimizer holds {name_some(missed)}, while one holds weights that are in no prepared model. "
                    "Build the optimizer after resizing or replacing layers, or those will not train.",
                    stacklevel=2,
                )
