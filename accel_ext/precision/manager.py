"""Applying the policy in `prepare`, and checking before each step that it still holds."""

import logging
import warnings
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_ext._private import torch_fsdp, torch_nn, torch_ops
from accel_ext.errors import PrecisionError

from . import casting, compact, layout, saving, writes
from .casting import Decision, Why
from .layers import bridges, hub_kernels, quantised
from .policy import HALF_DTYPES, PrecisionPolicy, dtype_name, name_some
from .report import precision_table

logger = logging.getLogger("accel_ext")
_requires_grad = attrgetter("requires_grad")


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


class PrecisionManager:
    """Holds the decisions for every model that one `Accelerator` has prepared."""

    def __init__(self, policy: PrecisionPolicy, autocast_dtype: torch.dtype | None) -> None:
        self.policy = policy
        self.autocast_dtype = autocast_dtype
        self.autocast_control = bridges.AutocastControl()
        self.layout_note = ""
        self.updates_made = False
        self._warned_of_writes = False
        self._models: dict[nn.Module, list[Decision]] = {}
        self._matched: set[str | nn.Module] = set()
        self._unreduced: list[Tensor] = []  # frozen when DDP wrapped them
        self._late_under_ddp: list[str] = []
        self._compact_when_sharded: list[nn.Module] = []
        self._index()

    def apply(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        device: torch.device,
        compact_obstacle: str | None,
        shards: int | None = None,
    ) -> None:
        """Give every weight of `models` its dtype. Calling it again for a model changes only what is out of date.

        `shards` says that FSDP2 is about to cut them into so many. It takes fp32 masters, and `track` compacts them.
        """
        held = set(parameters_of(optimizers))
        for copy in (p for model in models for p in model.parameters() if isinstance(p, compact.MasterCopy)):
            compact.forget(copy)
        for model in dict.fromkeys([*models, *self._models]):
            quantised.refuse_untrainable(model, held)
        everything: set[Tensor] = {p for model in models for p in model.parameters()}
        trained = {p for p in held if not quantised.is_packed(p)} | {p for p in everything if p.requires_grad}
        use_compact = self._use_compact(everything, trained, device, compact_obstacle, shards or 1)
        self._compact_when_sharded = list(models) if shards and use_compact else []
        options = self.policy, self.autocast_dtype, trained, use_compact and not shards, casting.has_bf16(device)
        plans = [casting.decide(model, *options) for model in models]
        for model, decisions in zip(models, plans, strict=True):
            hub_kernels.pin(model, device)
            self._cast(model, decisions)
        self._index()

    def _use_compact(
        self, weights: set[Tensor], trained: set[Tensor], device: torch.device, obstacle: str | None, shards: int
    ) -> bool:
        trainable = [p for p in weights if p in trained]
        if not trainable:
            return False
        if self.autocast_dtype is None:
            obstacle = 'compact masters need mixed_precision="fp16" or "bf16"'
        choice, reason = self.policy.master_weights, "set by the policy"
        if any(map(compact.is_compact, trainable)):
            return True
        if choice == "compact" and obstacle is not None:
            raise PrecisionError(f'Cannot use master_weights="compact": {obstacle}. Pass master_weights="fp32".')
        if choice == "auto":
            size = 2 if self.autocast_dtype else 4
            frozen = (p for p in weights if p not in trained)
            frozen_bytes = sum(p.nbytes if quantised.is_packed(p) else min(p.nbytes, p.numel() * size) for p in frozen)
            count = sum(p.numel() for p in trainable)
            capacity, moments = layout.card_memory(device), self.policy.moments
            choice, reason = layout.choose_layout(count // shards, frozen_bytes // shards, capacity, obstacle, moments)  # type: ignore[assignment]
        self.layout_note = f"master_weights: {choice} ({reason})"
        surprising = self.policy.master_weights == "auto" and choice == "compact"
        logger.log(logging.WARNING if surprising else logging.INFO, self.layout_note)
        return choice == "compact"

    def _cast(self, model: nn.Module, decisions: list[Decision]) -> None:
        earlier = {d.parameter: d for d in self._models.get(model, ())}
        rounded = [
            d.name
            for d in decisions
            if d.trainable and d.parameter in earlier and earlier[d.parameter].is_downcast
            if d.before == earlier[d.parameter].after
        ]
        if rounded:
            warnings.warn(
                f"{name_some(rounded)} had been cast to half as frozen weights, so their new masters start from the "
                "rounded values. Prepare the model and its optimizer in one call to keep every bit.",
                stacklevel=2,
            )
        for decision in decisions:
            writes.unwatch(decision.parameter)
        casting.cast_parameters(decisions)
        if any(d.before in HALF_DTYPES and (d.trainable or d.after == torch.float32) for d in decisions):
            casting.widen_buffers(model)
        for decision in decisions:
            if decision.parameter in earlier:
                decision.before = earlier[decision.parameter].before
            if decision.is_watched:
                writes.watch(decision.parameter)
        bridges.run_4bit_layers(model, self.autocast_control)
        for entry in self.policy.keep_fp32:
            for module in casting.kept_modules(model, entry):
                self._matched.add(entry)
                bridges.keep_in_fp32(module)
        bridges.bridge(model, changed=any(d.before != d.after or d.is_compact for d in decisions))
        wide = {d.parameter for d in decisions if d.needs_fp32_range}
        for module in model.modules():
            if not wide.isdisjoint(module.parameters(recurse=False)):
                bridges.keep_in_fp32(module)
        self._keep_bits(model, decisions)
        self._models[model] = decisions

    def _keep_bits(self, model: nn.Module, decisions: list[Decision]) -> None:
        """Keep saving, loading, or merging an adapter for a while, from losing anything to the dtypes chosen here."""
        for hook, wanted in ((compact.load_masters, "is_compact"), (writes.accept_lossless_load, "is_watched")):
            affected = {d.parameter for d in decisions if getattr(d, wanted)}
            for module in model.modules():
                if not affected.isdisjoint(module.parameters(recurse=False)):
                    module.register_load_state_dict_pre_hook(hook)
        downcast = {d.parameter for d in decisions if d.is_watched and d.is_downcast}
        if any(d.trainable for d in decisions) and any(d.after in HALF_DTYPES for d in decisions):
            bridges.save_masters_whole(model)
        for module in model.modules():
            has_compact = any(map(compact.is_compact, module.parameters(recurse=False)))
            if has_compact and not torch_nn.has_state_dict_hook(module, saving.give_masters):
                module.register_state_dict_post_hook(saving.give_masters)
            if "merged_adapters" in vars(module) and not downcast.isdisjoint(module.parameters()):
                bridges.merge_reversibly(module)

    def outdated_by(self, optimizers: Sequence[Optimizer]) -> list[nn.Module]:
        """Models prepared earlier, of which these optimizers hold a weight that was taken for frozen."""
        held = {p for p in parameters_of(optimizers) if not quantised.is_packed(p)}
        return [
            m
            for m, decisions in self._models.items()
            if any(not d.trainable and d.parameter in held for d in decisions)
        ]

    def give_masters_to_strays(self, optimizers: Sequence[Optimizer]) -> None:
        """Upcast half parameters that an optimizer holds and no prepared model does, such as a learnt temperature."""
        strays = [
            Decision(f"the optimizer's parameter {index}", p, True, p.dtype, torch.float32, Why.FP32_MASTER)
            for index, p in enumerate(parameters_of(optimizers))
            if p.dtype in HALF_DTYPES and p not in self.names and not quantised.is_packed(p)
        ]
        casting.refuse_half_trainable(strays, self.policy)
        casting.cast_parameters(strays)

    def track(self) -> None:
        """Note where the parameters are once Accelerate has moved, wrapped or sharded them."""
        for model, decisions in self._models.items():
            current = dict(model.named_parameters())
            for decision in decisions:
                decision.parameter = parameter = current.get(decision.name, decision.parameter)
                if compact.is_compact(parameter):
                    remainder = compact.remainder_of(parameter)
                    remainder.bits = remainder.bits.to(parameter.device)
        while self._compact_when_sharded:
            self._compact_shards(self._compact_when_sharded.pop())
        self._index()

    def _compact_shards(self, model: nn.Module) -> None:
        """Make every sharded master compact. FSDP2 would cast each to half as it gathers it, so none is spared."""
        assert self.autocast_dtype is not None
        sharded = [d for d in self._models[model] if d.trainable and torch_fsdp.is_sharded(d.parameter)]
        for decision in (wide := [d for d in sharded if not d.is_compact]):
            decision.after, decision.why = self.autocast_dtype, Why.COMPACT_MASTER
            compact.make_compact(decision.parameter, decision.after)
        self._keep_bits(model, wide)

    def note_ddp(self, model: nn.Module) -> None:
        self._unreduced += [p for p in model.parameters() if not p.requires_grad]

    def _index(self) -> None:
        self._decisions = [d for decisions in self._models.values() for d in decisions]
        self._parameters = [d.parameter for d in self._decisions]
        self._watched = [d.parameter for d in self._decisions if d.is_watched]
        self.names: dict[Tensor, str] = {d.parameter: d.name for d in self._decisions}
        self._seen: tuple[list[Any], ...] = ()
        self.placement: tuple[list[Any], ...] = ()  # requires_grad flags and addresses, as last checked
        self._addresses: dict[Tensor, int] = {}

    def forget_models(self) -> None:
        self._models.clear()
        self._unreduced.clear()
        self._index()

    def check(self, needs_ddp_hooks: bool = False) -> None:
        """Raise if a weight has left its dtype or its role. Cheap while nothing changes, as it runs every step."""
        seen = (
            list(map(_requires_grad, self._parameters)),
            list(map(Tensor.data_ptr, self._parameters)),  # a cast moves the tensor too
            list(map(torch_ops.version_of, self._watched)),
        )
        if seen != self._seen:
            self._diagnose()
            self.placement = seen[:2]
            self._seen = seen
            self._addresses = dict(zip(self._parameters, seen[1], strict=True))
        if needs_ddp_hooks and self._late_under_ddp:
            raise PrecisionError(
                f"{name_some(self._late_under_ddp)} became trainable after prepare(), so DDP would never reduce "
                "their gradients. Unfreeze them before prepare(), or train through make_step, which reduces them."
            )

    def accept_moves(self) -> None:
        """Accept the masters' new addresses.

        We moved them ourselves, so they are no sign of a round trip through half.
        """
        self._addresses = {}
        self.check()

    def accept_writes(self) -> None:
        """A checkpoint was loaded, which is no update of the frozen weights."""
        for parameter in self._watched:
            writes.accept(parameter)

    def _diagnose(self) -> None:
        unmatched = [entry for entry in self.policy.keep_fp32 if entry not in self._matched]
        if unmatched and self._models:
            entry = unmatched[0] if isinstance(unmatched[0], str) else type(unmatched[0]).__name__
            raise PrecisionError(
                f"keep_fp32 entry {entry!r} matches no module of a prepared model. Use a name from "
                "model.named_modules(), or pass the module to prepare() as well."
            )
        for d in self._decisions:
            parameter = d.parameter
            if quantised.is_packed(parameter) and parameter.requires_grad:
                raise PrecisionError(f"{d.name} is quantised and cannot be trained, but is trainable now. Freeze it.")
            if (d.trainable or d.why is Why.KEPT) and parameter.dtype != d.after and parameter.dtype != torch.float64:
                raise PrecisionError(
                    f"{d.name} was {dtype_name(d.after)} after prepare() and is now {dtype_name(parameter.dtype)}: "
                    "something called .half() or .to(dtype) on the live model, which destroys its master weights. "
                    "Validate under accelerator.autocast() or accelerator.full_precision(), or cast a copy."
                )
            if not d.trainable and parameter.requires_grad and parameter.dtype in HALF_DTYPES:
                raise PrecisionError(
                    f"{d.name} was frozen at prepare() and is stored in {dtype_name(parameter.dtype)}, but is "
                    "trainable now. Give it to the optimizer before prepare(), so that it keeps an fp32 master."
                )
            if d.is_watched and parameter.dtype in HALF_DTYPES and writes.was_written(parameter):
                if self.updates_made and not d.is_downcast and not self._warned_of_writes:
                    # It was loaded in half, so this works as with stock. Merging an adapter does it on purpose.
                    self._warned_of_writes = True
                    warnings.warn(
                        f"Something writes to {d.name}, which is frozen in {dtype_name(d.after)}. If it is a moving "
                        "average, its updates round away: list its module in PrecisionPolicy(keep_fp32=...).",
                        stacklevel=2,
                    )
                if self.updates_made and d.is_downcast:
                    raise PrecisionError(
                        f"{d.name} is frozen and was cast to {dtype_name(d.after)}, but something writes to it. Small "
                        "updates, as in an EMA or target network, would round away. List its module in "
                        "PrecisionPolicy(keep_fp32=...)."
                    )
                writes.accept(parameter)  # initial weights, loaded between prepare() and training
        self._refuse_round_trip()
        self._late_under_ddp = [self.names[p] for p in self._unreduced if p.requires_grad]

    def _refuse_round_trip(self) -> None:
        """Raise if the masters have been through half precision.

        `.half()` and then `.float()` restores the dtype but not the bits. It shows as masters at new addresses.
        """
        moved = [
            d
            for d in self._decisions
            if d.parameter.requires_grad
            and d.parameter.dtype == torch.float32
            and self._addresses.get(d.parameter, d.parameter.data_ptr()) != d.parameter.data_ptr()
        ]
        if not self.updates_made or not any(d.parameter.any() for d in moved):
            return
        for dtype in HALF_DTYPES:
            if all(torch.equal(d.parameter, d.parameter.to(dtype).float()) for d in moved):
                raise PrecisionError(
                    f"{name_some([d.name for d in moved])} went through {dtype_name(dtype)} and back, which rounded "
                    "the master weights. Validate under accelerator.autocast(), or cast a copy of the model."
                )

    def report(self) -> str:
        if not self._models:
            return "No model has been prepared."
        return precision_table(
            [(type(m).__name__, decisions) for m, decisions in self._models.items()], self.layout_note
        )
