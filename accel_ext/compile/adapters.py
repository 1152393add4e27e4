"""A shorter `forward` for peft's LoRA layers, which a step sets while it runs. This does not import peft.

peft widens each adapter's input to fp32, and scales and adds its output, each in a pass over a whole activation. Here
the scale is applied where there are only `r` columns, autocast does the one cast, and the addition is part of the
second product.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import torch_nn
from accel_ext._swap import Swap
from accel_ext.capture.watch.user_code import home_of, is_users
from accel_ext.precision.layers.bridges import is_kept_in_fp32

_LAYERS = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}


def _is_plain_lora(layer: Any) -> bool:
    """Whether it runs peft's own code, and nothing can see what passes between its parts."""
    kind = type(layer)
    if (home_of(kind.forward), kind.__name__) not in _LAYERS or "forward" in vars(layer) or layer.lora_variant:
        return False
    return not any(map(torch_nn.has_hooks, layer.lora_dropout.values())) and all(
        type(part) is nn.Linear
        and part.bias is None
        and not (torch_nn.has_hooks(part) or is_kept_in_fp32(part) or is_users(part.forward))
        for part in (*layer.lora_A.values(), *layer.lora_B.values())
    )


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = layer.active_adapters
    is_usual = not (args or kwargs or layer.disable_adapters or layer.merged) and len(names) == 1
    if not (is_usual and names[0] in layer.lora_A and x.ndim > 1):
        return type(layer).forward(layer, x, *args, **kwargs)
    name = names[0]
    down, up = layer.lora_A[name], layer.lora_B[name]
    if x.dtype != down.weight.dtype and not torch.is_autocast_enabled(x.device.type):
        return type(layer).forward(layer, x)
    result = layer.base_layer(x)
    narrow = down(layer.lora_dropout[name](x)) * layer.scaling[name]
    # A compiler makes the addition part of whatever reads the result.
    if torch.compiler.is_compiling() or narrow.dtype != result.dtype:
        return (result + up(narrow)).to(result.dtype)
    return torch.addmm(result.flatten(0, -2), narrow.flatten(0, -2), up.weight.t()).view_as(result)


def with_fused_lora(modules: Sequence[nn.Module]) -> list[Swap]:
    """A mixture of experts is left alone: a last bit can send a token to another expert, which a check would report."""
    if any(hasattr(module, "experts") for module in modules):
        return []
    return [(layer, "forward", MethodType(_forward, layer)) for layer in modules if _is_plain_lora(layer)]
