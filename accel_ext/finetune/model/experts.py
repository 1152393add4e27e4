"""The weights of fused experts: finding them, and quantising them, which transformers' 4-bit loading does not."""

import re
from typing import Any

from torch import nn

from accel_ext.causal_lm.plan import fake_4bit
from accel_ext.finetune.config.migrations import rules_of
from accel_ext.finetune.config.options import Options
from accel_ext.precision.layers import bridges
from accel_ext.precision.layers.experts import PACKED, QUANT_STATES

from . import quantised


def expert_weights(model: nn.Module) -> list[str]:
    """Name the weights of fused experts.

    Fused experts keep each projection of all the experts in one 3-D weight, and have no linear layers.
    """
    return [
        f"{layer}.{name}"
        for layer, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and (".experts." in f"{layer}." or type(module).__name__.endswith("Experts"))
    ]


def frozen_experts(model: nn.Module) -> list[str]:
    """The weights of fused experts that neither train nor have an adapter."""
    modules: Any = model.modules()
    adapted = {module.get_param() for module in modules if hasattr(module, "parameter_name")}
    return [
        name.replace(".base_layer", "")
        for name in expert_weights(model)
        if model.get_parameter(name) not in adapted and not re.search("modules_to_save|original_module", name)
    ]


def _to_quantise(model: nn.Module, options: Options) -> list[str]:
    names = expert_weights(model) if options.load_in_4bit and rules_of(options) >= 4 else []
    return [name for name in names if not model.get_parameter(name).requires_grad]


def quantises_experts(model: nn.Module, options: Options) -> bool:
    return bool(_to_quantise(model, options))


def quantise_experts(model: nn.Module, options: Options, waits: bool = False) -> nn.Module:
    """Keep the frozen experts of an adapted model in 4 bits. With `waits`, their codes are left for FSDP2 to read."""
    for name in _to_quantise(model, options):
        path, _, attribute = name.rpartition(".")
        weight, experts = model.get_parameter(name), model.get_submodule(path)
        if weight.is_meta:
            packed: Any = fake_4bit.unloaded_weight(weight.shape)
        elif waits:
            packed = quantised.unread_4bit(weight.clone, weight.device)
        else:
            packed = quantised.packed(*quantised.quantise(weight.clone()))
        delattr(experts, attribute)
        setattr(experts, attribute + PACKED, packed)
        vars(experts).setdefault(QUANT_STATES, {})[attribute] = packed.quant_state
        bridges.run_4bit_experts(model.get_submodule(path.replace(".base_layer", "")))
    return model
