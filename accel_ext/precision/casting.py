"""Deciding the dtype of each weight of one model, and casting it in place."""

from collections.abc import Container
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from accel_ext._private import hf_transformers, torch_ops
from accel_ext.errors import PrecisionError

from . import compact
from .layers.quantised import is_4bit, is_packed, is_quantised
from .policy import HALF_DTYPES, PrecisionPolicy, is_norm, name_some

_CASTABLE = (torch.float32, *HALF_DTYPES)


class Why(StrEnum):
    """Why a parameter has its dtype. The values are the words of the precision report."""

    FP32_MASTER = "fp32 master"
    HELD = "fp32 master: an optimizer holds it"
    COMPACT_MASTER = "compact master"
    KEPT = "keep_fp32"
    ASKED = "the model's _keep_in_fp32_modules"
    FROZEN = "frozen_dtype"
    AS_LOADED = "left as loaded"
    NORM = "norms stay as loaded"
    NOT_A_WEIGHT = "not a layer's weight"
    TOO_LARGE = "too large for float16"
    NO_BF16 = "the GPU has no bfloat16"
    QUANTISED = "quantised"
    OTHER_DTYPE = "{dtype} is left alone"


@dataclass
class Decision:
    """What the policy does with one parameter."""

    name: str
    parameter: Tensor
    trainable: bool
    before: torch.dtype
    after: torch.dtype
    why: Why

    @property
    def needs_fp32_range(self) -> bool:
        """Whether the weight must not be cast to half.

        Autocast would cast it to half at each use, and undo the point of storing it wide.
        """
        return self.why in (Why.ASKED, Why.TOO_LARGE)

    @property
    def is_compact(self) -> bool:
        return self.trainable and self.after in HALF_DTYPES

    @property
    def is_watched(self) -> bool:
        return self.why is Why.FROZEN and self.after in HALF_DTYPES

    @property
    def is_downcast(self) -> bool:
        return not self.trainable and self.after in HALF_DTYPES and self.before != self.after


def has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def _layer_weights(module: nn.Module) -> list[Tensor]:
    """Those that autocast would cast anyway. Any other parameter may be a constant, such as a frequency."""
    own = dict(module.named_parameters(recurse=False))
    has_matrix = any("weight" in name and p.ndim > 1 for name, p in own.items())
    are_experts = "Experts" in type(module).__name__
    return [p for name, p in own.items() if are_experts or (has_matrix and ("weight" in name or "bias" in name))]


def kept_modules(model: nn.Module, entry: str | nn.Module) -> list[nn.Module]:
    """The modules that one `keep_fp32` entry names: by identity, or by a glob of their name or a weight's."""
    if isinstance(entry, nn.Module):
        return [module for module in model.modules() if module is entry]
    return [
        module
        for name, module in model.named_modules(remove_duplicate=False)
        if any(
            fnmatchcase(candidate, entry) or fnmatchcase(candidate, f"*.{entry}")
            for candidate in (name, *(own for own, _ in module.named_parameters(name, recurse=False)))
        )
    ]


def _asked_for_by_model(model: nn.Module, dtype: torch.dtype) -> set[Tensor]:
    asked: set[Tensor] = set()
    for module in model.modules():
        for pattern in hf_transformers.modules_kept_in_fp32(module, dtype):
            asked.update(p for name, p in module.named_parameters() if fnmatchcase(f".{name}.", f"*.{pattern}.*"))
    return asked


def _overflows(parameter: Tensor, dtype: torch.dtype) -> bool:
    if dtype != torch.float16 or parameter.dtype == dtype or not torch_ops.has_values(parameter):
        return False
    return parameter.numel() > 0 and max(abs(float(end)) for end in parameter.detach().aminmax()) > 65504


def decide(
    model: nn.Module,
    policy: PrecisionPolicy,
    autocast_dtype: torch.dtype | None,
    trained: Container[Tensor],
    use_compact: bool,
    keeps_bf16: bool = True,
) -> list[Decision]:
    """Plan every parameter's dtype without changing anything, so that an error leaves the model as it was."""
    frozen_dtype = autocast_dtype if policy.frozen_dtype == "auto" else policy.frozen_dtype
    kept = {p for entry in policy.keep_fp32 for module in kept_modules(model, entry) for p in module.parameters()}
    asked = _asked_for_by_model(model, frozen_dtype or autocast_dtype or torch.float32)
    norms = {p for module in model.modules() if is_norm(module) for p in module.parameters(recurse=False)}
    # A 4-bit layer keeps its scales elsewhere, so its bias is like any other.
    with_scales = (module for module in model.modules() if is_quantised(module) and not is_4bit(module))
    quantised = {p for module in with_scales for p in module.parameters(recurse=False)}

    layers = {p for module in model.modules() for p in _layer_weights(module)}

    def for_trainable(p: Tensor) -> tuple[torch.dtype, Why]:
        if compact.is_compact(p):
            return p.dtype, Why.COMPACT_MASTER
        if use_compact and autocast_dtype and p not in asked and not _overflows(p, autocast_dtype):
            return autocast_dtype, Why.COMPACT_MASTER
        return torch.float32, Why.FP32_MASTER if p.requires_grad else Why.HELD

    def for_frozen(p: Tensor) -> tuple[torch.dtype, Why]:
        if p in quantised:
            return p.dtype, Why.QUANTISED
        if frozen_dtype is None:
            return p.dtype, Why.AS_LOADED
        if p in asked:
            return torch.float32, Why.ASKED
        if p in norms and frozen_dtype in HALF_DTYPES:
            return p.dtype, Why.NORM
        if p not in layers and frozen_dtype in HALF_DTYPES:
            return p.dtype, Why.NOT_A_WEIGHT
        if _overflows(p, frozen_dtype):
            return p.dtype, Why.TOO_LARGE
        return frozen_dtype, Why.FROZEN

    # Two parameters over one piece of memory are tied just as one parameter under two names is.
    trained_memory = {p.data_ptr() for p in model.parameters() if p in trained and _is_plain(p)}
    decisions = []
    for name, p in model.named_parameters():
        trainable = p in trained or (_is_plain(p) and p.data_ptr() in trained_memory)
        if is_packed(p):
            trainable, after, why = False, p.dtype, Why.QUANTISED
        elif p.dtype not in _CASTABLE:
            after, why = p.dtype, Why.QUANTISED if p.element_size() == 1 else Why.OTHER_DTYPE
        elif p in kept and p not in quantised:
            after, why = torch.float32, Why.KEPT
        else:
            after, why = for_trainable(p) if trainable else for_frozen(p)
        if after == torch.bfloat16 and frozen_dtype == torch.float16 and not keeps_bf16 and why is not Why.QUANTISED:
            # Inductor compiles nothing that holds bf16 for such a card.
            after, why = torch.float32, why if why is Why.TOO_LARGE else Why.NO_BF16
        decisions.append(Decision(name, p, trainable, p.dtype, after, why))
    refuse_half_trainable(decisions, policy)
    return decisions


def _is_plain(parameter: Tensor) -> bool:
    return type(parameter.data) is Tensor and torch_ops.has_values(parameter) and parameter.numel() > 0


def refuse_half_trainable(decisions: list[Decision], policy: PrecisionPolicy) -> None:
    half = [
        d.name for d in decisions if d.trainable and d.before in HALF_DTYPES and not compact.is_compact(d.parameter)
    ]
    if half and policy.on_half_trainable == "error":
        raise PrecisionError(
            f"Trainable weights are in half precision: {name_some(half)}. Load the model with dtype=torch.float32, "
            'freeze them, or pass PrecisionPolicy(on_half_trainable="upcast").'
        )


def cast_parameters(decisions: list[Decision]) -> None:
    """Cast one tensor at a time. Each `Parameter` stays the same object, so optimizers built on it still hold it."""
    first_owner: dict[tuple[int, torch.Size, tuple[int, ...]], Tensor] = {}
    twins = {
        d.parameter: first_owner.setdefault(
            (d.parameter.data_ptr(), d.parameter.shape, d.parameter.stride()), d.parameter
        )
        for d in decisions
        if _is_plain(d.parameter)
    }
    for decision in decisions:
        parameter = decision.parameter
        twin = twins.get(parameter, parameter)
        if twin is not parameter and twin.dtype == decision.after:
            parameter.data = twin.data
        elif decision.is_compact and not compact.is_compact(parameter):
            compact.make_compact(parameter, decision.after)
        elif parameter.dtype != decision.after:
            parameter.data = parameter.data.to(decision.after)
        if parameter.grad is not None and parameter.grad.dtype != parameter.dtype:
            parameter.grad = parameter.grad.to(parameter.dtype)


def widen_buffers(model: nn.Module) -> None:
    """Move a half-loaded model's buffers to fp32: running statistics are trained state too. Never the reverse."""
    for module in model.modules():
        if not is_quantised(module):
            for buffer in module.buffers(recurse=False):
                if buffer.dtype in HALF_DTYPES:
                    buffer.data = buffer.data.float()


def make_room_for_masters(model: nn.Module) -> None:
    """Widen what `prepare` would, so that a checkpoint loaded before it does not have its fp32 masters rounded."""
    trainable = (p for p in model.parameters() if p.requires_grad and not is_packed(p))
    half = [p for p in trainable if p.dtype in HALF_DTYPES and not compact.is_compact(p)]
    for parameter in half:
        parameter.data = parameter.data.float()
    if half:
        widen_buffers(model)
