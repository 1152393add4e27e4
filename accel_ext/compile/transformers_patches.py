"""Temporary changes that let transformers' and peft's models be compiled and captured. This imports neither."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from accel_ext._private import hf_transformers
from accel_ext._swap import Swap

_CACHE_ARGUMENTS = {"use_cache", "past_key_values", "cache", "position_ids"}


def without_unused_cache(model: nn.Module, forward: Callable[..., Any], captured: bool) -> Callable[..., Any]:
    """Wrap `forward` so that it fills no cache.

    A transformers model fills a key-value cache even in training, which costs a compile per layer.
    """
    # In a captured step, transformers would then build a dense mask in case the positions show packed documents.
    if captured or getattr(getattr(model, "config", None), "use_cache", False) is not True:
        return forward

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is not None and len(args) <= 1 and _CACHE_ARGUMENTS.isdisjoint(kwargs):
            kwargs["use_cache"] = False
        return forward(*args, **kwargs)

    return call


def with_traceable_dora() -> list[Swap]:
    """Return a swap under which DoRA gets a plain weight without peft's test of its type, which Dynamo cannot trace."""
    dora = sys.modules.get("peft.tuners.lora.dora")
    if (dequantise := getattr(dora, "dequantize_module_weight", None)) is None:
        return []

    def weight_of(module: nn.Module) -> Any:
        is_plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter
        return module.weight if is_plain else dequantise(module)

    return [(dora, "dequantize_module_weight", weight_of)]


def without_host_reads(modules: Sequence[nn.Module]) -> list[Swap]:
    """Return swaps under which transformers reads no mask from the device.

    transformers reads a padding mask to see whether it can drop it, except while a CUDA stream is capturing.

    For as long as a captured step's own Python runs, it is told that the mask is traced. So the warm-up, the check and
    the CPU tape all take the path that a CUDA graph records.
    """
    masking = sys.modules.get("transformers.masking_utils")
    swaps: list[Swap] = [] if masking is None else [(masking, "is_tracing", _is_a_tensor)]
    neo = (module for module in modules if type(module).__name__ == "GPTNeoSelfAttention")
    return swaps + [(module, hf_transformers.GPT_NEO_ATTENTION, MethodType(_filling_scalars, module)) for module in neo]


class _FillScalars(TorchFunctionMode):
    """`torch.tensor(number, device=...)` copies from the host, which a graph cannot. `torch.full` does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and isinstance(args[0], float):
            func, args = torch.full, ((), *args)
        return func(*args, **(kwargs or {}))


def _filling_scalars(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if torch.compiler.is_compiling() else _FillScalars():
        return getattr(type(module), hf_transformers.GPT_NEO_ATTENTION)(module, *args, **kwargs)


def _is_a_tensor(tensor: object = None) -> bool:
    return tensor is not None
