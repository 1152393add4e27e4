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
from .._swap import Swap
from ..fast_paths import FastPath, allows, use
from ..precision import bridges
from .side_by_side import move_side_by_side, siblings
from .window import Window


def _on_copies(call: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    twin = module._accel_ext_twin
    device = twin.weight.device.type
    in_half = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == twin.weight.dtype
    return call(twin if in_half else module, *args, **kwargs)


def _add_gradient(buffer: Callable[[], Any], half: Tensor) -> None:
    if half.grad is not None:
        buffer().add_(half.grad)
        half.grad = None


class HalfCopies:
    """The copies of one step. They are made on first use, and not at all while something turns them off."""

    def __init__(self, window: Window, dtype: torch.dtype | None) -> None:
        self._window = window
        self._dtype = dtype
        self._lasts_a_window = True
        self.survey([], [])

    def survey(self, modules: Sequence[nn.Module], layers: Sequence[nn.Module]) -> None:
        """`modules` are all that the loss runs, beginning with the model. `layers` are those that may use copies."""
        # Accelerate wraps the model's own `forward`. Any other replacement may write to a weight.
        usable = self._dtype is not None and allows(FastPath.HALF_COPIES)
        usable = usable and all(map(bridges.has_own_forward, modules[1:]))
        self._modules, self._layers = modules, list(filter(self._suits, layers)) if usable else []
        self._make([])
        self._is_up_to_date = False

    def _make(self, layers: Sequence[nn.Module]) -> None:
        self._copy_of: dict[Tensor, Tensor] = {}
        self._twins: dict[nn.Module, nn.Module] = {}
        for layer in layers:
            twin = self._twins[layer] = copy.copy(layer)
            copies = {name: self._copy(master) for name, master in layer.named_parameters(recurse=False)}
            vars(twin)[_compat.PARAMETERS] = {"bias": None, **copies}
        self._masters, self._copies = list(self._copy_of), list(self._copy_of.values())
        self.master_of = dict(zip(self._copies, self._masters, strict=True))
        for weights in siblings(self._modules, self.get) if layers else ():
            move_side_by_side(weights)
        self._first_rows = [master.detach()[0] for master in self._masters if master.ndim == 2]
        self._versions: list[int] | None = None
        self._sample: Tensor | None = None

    def _follow_hooks(self) -> None:
        """A forward hook may write to a master, and a gradient hook wants the master's own gradient."""
        hooked = bool(self._layers) and any(map(_compat.has_forward_hooks, self._modules))
        layers = [m for m in self._layers if not (hooked or any(map(_compat.has_gradient_hooks, m.parameters())))]
        if layers != list(self._twins):
            try:
                self._make(layers)
            except BaseException:  # such as running out of memory: no layer may keep a copy that is never filled
                self._make([])
                raise
        self._is_up_to_date = True

    def _suits(self, module: nn.Module) -> bool:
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
            buffer = functools.partial(self._window.buffer_of, master)
            half.register_post_accumulate_grad_hook(functools.partial(_add_gradient, buffer))
        return self._copy_of[master]

    def get(self, master: Tensor) -> Tensor | None:
        return self._copy_of.get(master) if allows(FastPath.HALF_COPIES) else None

    def swaps(self) -> Iterator[Swap]:
        """What makes the layers run on their copies."""
        for layer, twin in self._twins.items() if self._twins and use(FastPath.HALF_COPIES) else ():
            yield layer, "_accel_ext_twin", twin
            yield layer, "forward", bridges.wrapped_forward(layer, _on_copies)

    @torch.no_grad()
    def _cast(self) -> None:
        if self._masters:
            _compat.copy_all(self._copies, self._masters)

    # The update could write the copies in its own pass, but they would miss what the user writes after it.

    def inside_micro_batch(self) -> None:
        """With no accumulation, the cast is part of the graph."""
        if not self._window.accumulates and allows(FastPath.HALF_COPIES):
            self._cast()

    def before_micro_batch(self) -> None:
        if not (self._is_up_to_date and self._window.is_captured):  # a captured step surveys when a hook changes
            self._follow_hooks()
        if self._masters and self._window.accumulates:
            versions = list(map(_compat.version_of, self._masters))
            if self._window.calls == 0 or versions != self._versions or not self._lasts_a_window:
                self._cast()
                self._versions, self._sample = versions, torch.cat(self._first_rows)

    def went_stale(self) -> Tensor | None:
        """As a window closes: whether a sample of the masters shows a write that torch did not count."""
        sample, self._sample = self._sample, None
        return None if sample is None else (sample != torch.cat(self._first_rows)).any()

    def distrust(self) -> None:
        self._lasts_a_window = False
        warnings.warn(
            "Weights were written through .data in the middle of an accumulation window, and the rest of that window "
            "ran on their earlier values. Later windows follow such writes. Write under torch.no_grad() instead.",
            stacklevel=2,
        )
