"""Choosing transformers' kernels from the Hub once, so that `train()` and `eval()` leave each `forward` alone.

With `use_kernels` on, which is the default of `from_pretrained` if `kernels` is installed, every change of mode sets or
removes the `forward` of each layer that could have a kernel. That would drop our bridges and outdate a step's graphs.
"""

import contextlib
import logging
from types import MethodType
from typing import Any

import torch
from torch import nn

from accel_ext._private import hf_accelerate, hf_transformers

from . import bridges, experts

# fp32 masters give it half queries and fp32 angles. Unlike a layer, a function cannot fall back for a single call.
_ROTARY = "rotary_pos_emb"


def pin(root: nn.Module, device: torch.device) -> None:
    """Give the models in `root` their training kernels for good. This comes before any bridge."""
    for model in root.modules():
        if hf_transformers.swaps_kernels(model):
            _pin_model(model, device)
            hf_transformers.stop_swapping_kernels(model)


def _pin_model(model: nn.Module, device: torch.device) -> None:
    functions = [function for module in model.modules() for function in hf_transformers.kernel_functions(module)]
    layers = [module for module in model.modules() if hasattr(type(module), "kernel_layer_name")]
    chosen = _training_kernels(model, [*functions, *layers], device)
    for module, kernel in chosen.items():
        name = hf_accelerate.HOOKED_FORWARD if hf_accelerate.HOOKED_FORWARD in vars(module) else "forward"
        if _kernel_in(module, name) is None and _function_in(module, name) is not type(module).forward:
            continue  # the user has replaced it, or it has our bridges already
        compiles = getattr(kernel, "can_torch_compile", False)
        if kernel is None:
            _use_own_code(module, name)
        elif type(module).__name__ == f"{kernel.__name__}Layout":  # it came with the kernel, and has no other code
            vars(module)[name] = MethodType(kernel.forward, module)
        elif module in functions:
            if compiles and module.kernel_layer_name != _ROTARY:
                vars(module)[name] = MethodType(kernel.forward, module)
            else:
                _use_own_code(module, name)
        elif next(module.children(), None) is not None or experts.are_fused(module):
            _use_own_code(module, name)  # the kernel could read the weights itself, past adapters and bridges
        else:
            bridges.use_kernel(module, name, kernel.forward, device.type, compiles)


def _training_kernels(model: Any, modules: list[nn.Module], device: torch.device) -> dict[nn.Module, Any]:
    """The layer class that `kernels` picks for each module, or `None`. Every `forward` is left as it was."""
    import kernels

    mapping: Any = contextlib.nullcontext()
    if (config := model.kernel_config) is not None:
        inherit = config.inherit_mapping and not config.use_local_kernel
        mapping = kernels.use_kernel_mapping(config.kernel_mapping, inherit_mapping=inherit)
    # As in transformers: where `kernels` offers it, a kernel with no build for this machine is no error.
    fallback = kernels.KernelizeFallback.ALL if hasattr(kernels, "KernelizeFallback") else True
    before = {module: vars(module).pop("forward") for module in modules if "forward" in vars(module)}
    logger = logging.getLogger("kernels")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)  # it warns of each layer for which no kernel exists
        with mapping:
            kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=device, use_fallback=fallback)
        return {module: _kernel_in(module, "forward") for module in modules}
    finally:
        logger.setLevel(level)
        for module in modules:
            vars(module).pop("forward", None)
        for module, forward in before.items():
            vars(module)["forward"] = forward


def _function_in(module: nn.Module, name: str) -> Any:
    return getattr(getattr(module, name), "__func__", None)


def _kernel_in(module: nn.Module, name: str) -> Any:
    function = _function_in(module, name)
    return next((layer for layer in hf_transformers.loaded_kernels() if layer.forward is function), None)


def _use_own_code(module: nn.Module, name: str) -> None:
    vars(module).pop(hf_transformers.KERNEL_SOURCE, None)
    if name == "forward":
        vars(module).pop(name, None)
    else:
        vars(module)[name] = MethodType(type(module).forward, module)
