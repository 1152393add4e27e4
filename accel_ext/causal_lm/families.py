"""What a step is told about transformers' models. It imports no model library, so that `accel_ext` can import it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from .. import _compat
from ..step import compiler, half_copies

# Their code is known not to write to a weight during the forward pass, as Gemma 3n and RWKV do.
FAMILIES = (
    *("cohere", "gemma", "gemma2", "gemma3", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3"),
)
_KNOWN_CODE = (
    *("torch.nn.modules.", "transformers.activations", "transformers.pytorch_utils"),
    *("peft.peft_model", "peft.tuners.lora.", "peft.utils.other"),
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
    # Without a cache transformers reads position_ids from the device, which a captured step must not.
    if captured or getattr(getattr(model, "config", None), "use_cache", False) is not True:
        return forward

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is not None and len(args) <= 1 and _CACHE_ARGUMENTS.isdisjoint(kwargs):
            kwargs["use_cache"] = False
        return forward(*args, **kwargs)

    return call


compiler.FORWARD_ADAPTERS.append(without_unused_cache)
vars(half_copies)["FAMILIES"] = FAMILIES  # it was released under that name
