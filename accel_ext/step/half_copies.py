"""Half copies of the fp32 weights of linear layers, made once per update.

Autocast casts a weight in every micro-batch, and widens its gradient before that is added to the others. A layer
that runs on a copy computes the same numbers, and its half gradient is added to the fp32 buffer in one pass.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..precision import bridges
from .window import Window

# Their `forward` hands each parameter to one operator that autocast runs in half, and does nothing else with it.
_LINEAR_LAYERS = ("torch.nn.modules.linear.Linear", "transformers.pytorch_utils.Conv1D")
# Code that is known not to write to a weight during the forward pass, as Gemma 3n and RWKV do.
FAMILIES = (
    *("cohere", "gemma", "gemma2", "gemma3", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3"),
)
_KNOWN_CODE = (
    *("torch.nn.modules.", "transformers.activations", "transformers.pytorch_utils"),
    *("peft.peft_model", "peft.tuners.lora.", "peft.utils.other"),
    *(f"transformers.models.{family}." for family in FAMILIES),
)


def _can_use_copies(module: nn.Module) -> bool:
    # Backward needs autocast's own copies anyway, unless it recomputes them. Then ours would cost memory.
    return type(module).__module__.startswith(_KNOWN_CODE) and not getattr(module, "gradient_checkpointing", False)


def _on_copies(call: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    twin = module._accel_ext_twin
    device = twin.weight.device.type
    in_half = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == twin.weight.dtype
    return call(twin if in_half else module, *args, **kwargs)


def _add_gradient(buffer: Tensor, half: Tensor) -> None:
    if half.grad is not None:
        buffer.add_(half.grad)
        half.grad = None


class HalfCopies:
    def __init__(self, window: Window, dtype: torch.dtype | None) -> None:
        self._window = window
        self._dtype = dtype
        self._lasts_a_window = True
        self.survey([])

    def survey(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._in_use = False
        self._copy_of: dict[Tensor, Tensor] = {}
        self._copies: list[Tensor] = []
        self._twins: list[tuple[nn.Module, nn.Module, list[Tensor]]] = []
        if self._dtype is not None and all(map(_can_use_copies, modules)):
            for module in filter(self._suits, modules):
                masters = dict(module.named_parameters(recurse=False))
                twin = copy.copy(module)
                vars(twin)[_compat.PARAMETERS] = {"bias": None, **{n: self._copy(p) for n, p in masters.items()}}
                self._twins.append((module, twin, list(masters.values())))
        self._masters, self._copies = list(self._copy_of), list(self._copy_of.values())
        self._first_rows = [master.detach()[0] for master in self._masters if master.ndim == 2]
        self._versions: list[int] | None = None
        self._sample: Tensor | None = None

    def _suits(self, module: nn.Module) -> bool:
        if f"{type(module).__module__}.{type(module).__name__}" not in _LINEAR_LAYERS:
            return False
        masters = dict(module.named_parameters(recurse=False))
        return (
            masters.keys() in ({"weight"}, {"weight", "bias"})
            and not bridges.is_kept_in_fp32(module)
            and all(p.requires_grad and p.dtype == torch.float32 and p.numel() for p in masters.values())
            and all(p.device == self._window.total.device for p in masters.values())  # the sample is one tensor
            and all(self._window.buffer_of(p) is not None for p in masters.values())
        )

    def _copy(self, master: Tensor) -> Tensor:
        if master not in self._copy_of:
            half = self._copy_of[master] = nn.Parameter(torch.empty_like(master, dtype=self._dtype))
            buffer: Any = self._window.buffer_of(master)
            half.register_post_accumulate_grad_hook(functools.partial(_add_gradient, buffer))
        return self._copy_of[master]

    def get(self, master: Tensor) -> Tensor | None:
        return self._copy_of.get(master) if self._in_use else None

    def swaps(self) -> Iterator[tuple[nn.Module, str, Any]]:
        """What makes the layers run on their copies. Your code may write to a master, or want its gradient."""
        self._in_use = (
            bool(self._twins)
            and not any(map(_compat.has_forward_hooks, self._modules))
            and all(map(bridges.has_own_forward, self._modules[1:]))  # Accelerate wraps the first, the model
        )
        for module, twin, masters in self._twins if self._in_use else ():
            if not any(map(_compat.has_gradient_hooks, masters)):
                yield module, "_accel_ext_twin", twin
                yield module, "forward", bridges.wrapped_forward(module, _on_copies)

    @torch.no_grad()
    def _cast(self) -> None:
        if self._masters:
            _compat.copy_all(self._copies, self._masters)

    # The update could write the copies in its own pass, but they would miss what the user writes after it.

    def inside_micro_batch(self) -> None:
        """With no accumulation, the cast is part of the graph."""
        if not self._window.accumulates:
            self._cast()

    def before_micro_batch(self) -> None:
        if self._masters and self._window.accumulates:
            versions = list(map(_compat.version_of, self._masters))
            if self._window.calls == 0 or versions != self._versions or not self._lasts_a_window:
                self._cast()
                self._versions, self._sample = versions, torch.cat(self._first_rows)

    def went_stale(self) -> Tensor | None:
        """As a window closes: whether a sample of the masters shows a write that torch did not count."""
        sample, self._sample = self._sample, None
        return None if sample is None or not self._in_use else (sample != torch.cat(self._first_rows)).any()

    def distrust(self) -> None:
        self._lasts_a_window = False
        warnings.warn(
            "Weights were written through .data in the middle of an accumulation window, and the rest of that window "
            "ran on their earlier values. Later windows follow such writes. Write under torch.no_grad() instead.",
            stacklevel=2,
        )
