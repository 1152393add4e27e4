"""Running fused experts in half precision, or from 4 bits.

Autocast does not cover grouped products, and transformers casts their input to the weight's dtype. So with fp32 masters
the experts, which are most of such a model, would run in fp32, through a loop on the host that no graph can record.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import hf_transformers

from . import four_bit

PACKED, QUANT_STATES = "_4bit", "_accel_ext_quant_states"  # ends the name of a quantised weight; holds their scales
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_ALIGNMENT = 8  # a grouped product needs rows of whole 16-byte words


def are_fused(module: nn.Module) -> bool:
    """Whether the module holds all of a layer's experts in 3-D weights, and multiplies by them in groups."""
    weights = [weight for name, weight in module.named_parameters(recurse=False) if name in _WEIGHTS]
    return (
        bool(weights)
        and hf_transformers.experts_implementation(module) in ("auto", "grouped_mm")
        and all(w.ndim == 3 and w.shape[1] % _ALIGNMENT == w.shape[2] % _ALIGNMENT == 0 for w in weights)
    )


class _InHalf:
    """Stands in for the module during one call."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module = module
        self._dtype = dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return value.to(self._dtype) if name in _WEIGHTS and value.dtype == torch.float32 else value


def autocast_weights(
    call: Callable[..., Any], module: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    device = hidden_states.device.type
    if torch.is_autocast_enabled(device) and hf_transformers.experts_implementation(module) in ("auto", "grouped_mm"):
        return call(_InHalf(module, torch.get_autocast_dtype(device)), hidden_states, *args, **kwargs)
    return call(module, hidden_states, *args, **kwargs)


@torch.compiler.disable
def with_4bit_weights(call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Give quantised experts their weights for one call. `module` is the experts, or peft's layers around them.

    A parametrization would do this too, but beside another one peft never takes its own away again.
    """
    experts: Any = module.get_base_layer() if hasattr(module, "get_base_layer") else module  # type: ignore[operator]
    states = vars(experts)[QUANT_STATES]
    for name, state in states.items():
        packed = getattr(experts, name + PACKED)
        experts.register_buffer(name, four_bit.dequantised(packed, getattr(packed, "quant_state", state)))
    try:
        return call(module, *args, **kwargs)
    finally:
        for name in states:
            delattr(experts, name)
