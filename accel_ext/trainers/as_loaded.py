"""Giving a model back in the dtypes that it was loaded in, as the stock trainer does."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import torch_ops
from accel_ext.precision import compact, writes
from accel_ext.precision.layers import bridges, quantised
from accel_ext.precision.policy import HALF_DTYPES

_DTYPES = (torch.float32, *HALF_DTYPES)


def _is_plain(tensor: Tensor) -> bool:
    is_a_number = tensor.dtype in _DTYPES and not quantised.is_packed(tensor)
    return is_a_number and type(tensor.data) is Tensor and torch_ops.has_values(tensor)


def _rounds_to(exact: Tensor, tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the tensor is still the rounded original. It is not if it has been loaded or written to since."""
    return torch.equal(exact.to(dtype).to(tensor), tensor)


def _on_disk(tensors: list[Tensor]) -> list[Tensor]:
    """Copies that take no memory until they are read."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        torch.save(tensors, path := Path(folder, "frozen.pt"))
        return torch.load(path, map_location="cpu", mmap=True)


class _Hook(functools.partial[None]):
    """A copy of the model gets one that does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_nothing,)


def _nothing(*_: Any) -> None:
    pass


class AsLoaded:
    """What a run's casts would lose: each tensor's dtype, the bits of frozen weights, and afterwards the masters."""

    def __init__(self, restores_frozen: bool) -> None:
        self._restores_frozen = restores_frozen
        self._model: nn.Module | None = None
        self._dtypes: dict[Tensor, torch.dtype] = {}
        self._originals: dict[Tensor, Tensor] = {}  # of frozen weights that a cast would round
        self._masters: dict[Tensor, Tensor] = {}  # of the last run, for another to go on from
        self._versions: dict[Tensor, int] = {}  # of their half weights, which tell whether those were written to
        self._hooks = contextlib.ExitStack()

    def note(self, model: nn.Module) -> None:
        """Note the model's dtypes before anything casts it, as loading a checkpoint may."""
        if model is not self._model:
            self._model, self._masters = model, {}
        self._masters = {
            x: master for x, master in self._masters.items() if torch_ops.version_of(x) == self._versions[x]
        }
        tensors = filter(_is_plain, (*model.parameters(), *model.buffers()))
        self._dtypes = {x: torch.float32 if compact.is_compact(x) else x.dtype for x in tensors}

    def keep_frozen_weights(self, model: Any, half: torch.dtype | None) -> None:
        """Keep the frozen weights of an unprepared model. Until `restore`, its state dict has them as they are now."""
        if half is None or not self._restores_frozen:
            return
        frozen = (p for p in model.parameters() if not p.requires_grad and self._dtypes.get(p) == p.dtype != half)
        if lossy := [p for p in frozen if p not in self._originals and not _rounds_to(p, p, half)]:
            self._originals.update(zip(lossy, _on_disk([p.detach() for p in lossy]), strict=True))
        self._hooks.close()
        # peft saves none of its base's weights but these, and the others would be read for nothing.
        getters = (getattr(model, f"get_{end}_embeddings", None) for end in ("input", "output"))
        saved = model.modules()
        with contextlib.suppress(NotImplementedError):
            saved = [getter() for getter in getters if getter] if hasattr(model, "peft_config") else saved
        made: dict[Tensor, Tensor] = {}
        for module in (module for module in saved if module is not None):
            self._hooks.enter_context(module.register_state_dict_post_hook(_Hook(self._give_frozen, made)))
        self._hooks.enter_context(model.register_state_dict_post_hook(_Hook(lambda *_: made.clear())))

    def _is_rounded(self, parameter: Tensor) -> bool:
        is_cast = self._dtypes.get(parameter, parameter.dtype) != parameter.dtype
        return is_cast and parameter.dtype in HALF_DTYPES and not compact.is_compact(parameter)

    def _original(self, parameter: Tensor) -> Tensor:
        """Return the weight as it was loaded, on the host."""
        now, then = parameter.detach().cpu(), self._originals.get(parameter)
        return then if then is not None and _rounds_to(then, now, now.dtype) else now.to(self._dtypes[parameter])

    def _give_frozen(self, made: dict[Tensor, Tensor], module: nn.Module, state: Any, prefix: str, _: Any) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if self._is_rounded(parameter) and state.get(prefix + name, parameter) is not parameter:
                if parameter not in made:  # tied weights stay one tensor
                    made[parameter] = self._original(parameter).clone()
                state[prefix + name] = made[parameter]

    def _unround(self, parameter: Tensor) -> None:
        writes.unwatch(parameter)
        parameter.data = self._original(parameter).to(parameter.device, copy=True)

    def unround_thawed(self) -> None:
        """Start the master of each weight that has been unfrozen from all its bits."""
        for parameter in self._dtypes:
            if parameter.requires_grad and self._is_rounded(parameter):
                self._unround(parameter)

    def forget_masters(self) -> None:
        self._masters = {}

    def resume_masters(self, model: nn.Module) -> None:
        """Give back the masters, once the model is prepared for another run."""
        masters, self._masters = self._masters, {}
        named = ((name, p) for name, p in model.named_parameters() if p in masters and p.requires_grad)
        if kept := {name: masters[p] for name, p in named if _rounds_to(masters[p], p, self._dtypes[p])}:
            model.load_state_dict(kept, strict=False)

    def restore(self) -> None:
        """Restore the dtypes, however the run ended. Weights loaded in fp32 keep their lossless compact masters."""
        self._hooks.close()
        was_narrowed = False
        for tensor, dtype in self._dtypes.items():
            if self._is_rounded(tensor):
                self._unround(tensor) if self._restores_frozen else None
            elif dtype in HALF_DTYPES and (tensor.dtype == torch.float32 or compact.is_compact(tensor)):
                self._masters[tensor] = master = (
                    compact.master_of(tensor) if compact.is_compact(tensor) else tensor.data
                )
                compact.forget(tensor)
                tensor.grad, tensor.data, was_narrowed = None, master.to(dtype).to(tensor.device), True
        if self._model is not None and was_narrowed:
            bridges.unbridge(self._model)
        self._versions |= {x: torch_ops.version_of(x) for x in self._dtypes}
        self._dtypes, self._originals = {}, {}
