"""Noticing writes to frozen weights that the policy cast to half, where a moving average would never move."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import torch_ops


class DowncastParameter(nn.Parameter):
    """A frozen parameter that was cast to half. Writes through `.data`, which torch does not count, are counted."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        current = self.detach()
        moved_or_cast = (
            not torch_ops.has_values(value)
            or value.shape != current.shape
            or torch.equal(value, current.to(value.device, value.dtype))
        )
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        if not moved_or_cast:
            torch.autograd.graph.increment_version(self)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Registering a parametrization, as peft does in each forward pass of an expert layer, sets it to itself."""
        if len(args) == 1 and isinstance(args[0], Tensor) and args[0].is_set_to(self):
            return self
        return super().set_(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))


def watch(parameter: Tensor) -> None:
    if type(parameter) is nn.Parameter:
        parameter.__class__ = DowncastParameter
    accept(parameter)


def unwatch(parameter: Tensor) -> None:
    if type(parameter) is DowncastParameter:
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]
    vars(parameter).pop("_accel_ext_version", None)


def accept(parameter: Tensor, pending_writes: int = 0) -> None:
    vars(parameter)["_accel_ext_version"] = torch_ops.version_of(parameter) + pending_writes


def was_written(parameter: Tensor) -> bool:
    version = torch_ops.version_of(parameter)
    return vars(parameter).get("_accel_ext_version", version) != version


def accept_lossless_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook: loading what the half dtype holds exactly, or holds already, loses nothing."""
    for name, parameter in module.named_parameters(recurse=False):
        incoming = state.get(prefix + name)
        if incoming is None or "_accel_ext_version" not in vars(parameter) or was_written(parameter):
            continue
        lossless = torch.equal(incoming.to(parameter.dtype).to(incoming.dtype), incoming)
        if incoming.shape == parameter.shape and (lossless or torch.equal(incoming.to(parameter), parameter)):
            accept(parameter, pending_writes=1)


def _watched(module: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in module.named_parameters() if "_accel_ext_version" in vars(p)}


def merging(call: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep the weight's bits during a merge.

    Taking an adapter out of a half weight would not give the weight back, so it waits on the host meanwhile.
    """
    if not layer.merged:
        vars(layer)["_accel_ext_unmerged"] = {name: p.to("cpu", copy=True) for name, p in _watched(layer).items()}
    return call(layer, *args, **kwargs)


def unmerging(call: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    result, before = call(layer, *args, **kwargs), vars(layer).pop("_accel_ext_unmerged", {})
    for name, parameter in _watched(layer).items():
        if name in before:
            parameter.data.copy_(before[name])
            accept(parameter)
    return result
