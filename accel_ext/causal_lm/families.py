"""What a step is told about transformers' models. It imports no model library, so that `accel_ext` can import it."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._swap import Swap
from ..step import compiler, half_copies, microbatch

# Their code is known not to write to a weight during the forward pass, as Gemma 3n and RWKV do.
FAMILIES = (
    *("cohere", "gemma", "gemma2", "gemma3", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3"),
)
_KNOWN_CODE = (
    *("torch.nn.modules.", "transformers.activations", "transformers.pytorch_utils"),
    *("peft.peft_model", "peft.tuners.lora.", "peft.utils.other", "bitsandbytes.nn.modules"),
    *(f"transformers.models.{family}." for family in FAMILIES),
)
# Their `forward` hands each parameter to one operator that autocast runs in half, and does nothing else with it.
_LINEAR_LAYERS = ("torch.nn.modules.linear.Linear", "transformers.pytorch_utils.Conv1D")
_CACHE_ARGUMENTS = {"use_cache", "past_key_values", "cache", "position_ids"}


def untouched_layers(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The linear layers that may run on half copies of their weights."""
    # Backward needs autocast's own copies anyway, unless it recomputes them. Then ours would cost memory.
    if any(not type(m).__module__.startswith(_KNOWN_CODE) or _compat.is_recomputed(m) for m in modules):
        return []
    return [m for m in modules if f"{type(m).__module__}.{type(m).__name__}" in _LINEAR_LAYERS]


def without_unused_cache(model: nn.Module, forward: Callable[..., Any], captured: bool) -> Callable[..., Any]:
    """A transformers model fills a key-value cache even in training, which costs a compile per layer."""
    # In a captured step, transformers would then build a dense mask in case the positions show packed documents.
    if captured or getattr(getattr(model, "config", None), "use_cache", False) is not True:
        return forward

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is not None and len(args) <= 1 and _CACHE_ARGUMENTS.isdisjoint(kwargs):
            kwargs["use_cache"] = False
        return forward(*args, **kwargs)

    return call


def without_host_reads(modules: Sequence[nn.Module]) -> list[Swap]:
    """transformers reads a padding mask to see whether it can drop it, except while a CUDA stream is capturing.

    For as long as a captured step's own Python runs, it is told that the mask is traced. So the warm-up, the check and
    the CPU tape all take the path that a CUDA graph records.
    """
    masking = sys.modules.get("transformers.masking_utils")
    swaps: list[Swap] = [] if masking is None else [(masking, "is_tracing", _is_a_tensor)]
    neo = (module for module in modules if type(module).__name__ == "GPTNeoSelfAttention")
    return swaps + [(module, _compat.GPT_NEO_ATTENTION, MethodType(_filling_scalars, module)) for module in neo]


class _FillScalars(TorchFunctionMode):
    """`torch.tensor(number, device=...)` copies from the host, which a graph cannot. `torch.full` does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and isinstance(args[0], float):
            func, args = torch.full, ((), *args)
        return func(*args, **(kwargs or {}))


def _filling_scalars(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if torch.compiler.is_compiling() else _FillScalars():
        return getattr(type(module), _compat.GPT_NEO_ATTENTION)(module, *args, **kwargs)


def _is_a_tensor(tensor: object = None) -> bool:
    return tensor is not None


def without_a_cache(models: Sequence[nn.Module]) -> list[Swap]:
    """A loss may hand a joined row straight to the model, which keeps its examples apart only if it has no cache."""
    configs = (getattr(model, "config", None) for model in models)
    return [(config, "use_cache", False) for config in configs if getattr(config, "use_cache", False) is True]


microbatch.SWAPS_WHEN_RAGGED.append(without_a_cache)
microbatch.SWAPS_WHEN_CAPTURED.append(without_host_reads)
compiler.FORWARD_ADAPTERS.append(without_unused_cache)
vars(half_copies)["FAMILIES"] = FAMILIES  # it was released under that name
