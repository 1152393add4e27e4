"""Laying the weights of neighbouring linear layers side by side in memory, so that one product can use them all."""

from collections.abc import Callable, Container, Iterator, Sequence

import torch
from torch import Tensor, nn

from accel_ext._private import torch_ops
from accel_ext.optim.buffers.flat import as_one_matrix, hide_shared_storage_of, shared_addresses

from .regions import has_repeated_blocks


def _linear(module: nn.Module) -> nn.Linear | None:
    layer = getattr(module, "base_layer", module)  # peft wraps it
    return layer if type(layer) is nn.Linear else None


def _siblings(modules: Sequence[nn.Module], chosen: Callable[[Tensor], Tensor | None]) -> Iterator[list[Tensor]]:
    """Of the linear layers in one module that take inputs of one width: what `chosen` gives for their weights."""
    seen: set[Tensor] = set()
    for module in modules:
        groups: dict[tuple[object, ...], list[Tensor]] = {}
        for layer in filter(None, map(_linear, module.children())) if _linear(module) is None else ():
            if (weight := chosen(layer.weight)) is not None and weight not in seen and weight.is_contiguous():
                seen.add(weight)
                groups.setdefault((layer.in_features, weight.dtype, weight.device), []).append(weight)
        yield from (group for group in groups.values() if len(group) > 1)


@torch.no_grad()
def _move_side_by_side(weights: list[Tensor]) -> None:
    if as_one_matrix(weights) is None:
        for weight, place in zip(weights, torch.cat(weights).split(list(map(len, weights))), strict=True):
            weight.data = place


def move_frozen_weights(model: nn.Module, held: Container[Tensor]) -> None:
    """Those under an adapter, for one. An optimizer lays out the weights that it holds itself."""
    shared = shared_addresses([], [model])

    def if_free(weight: Tensor) -> Tensor | None:
        is_plain = isinstance(weight, nn.Parameter) and type(weight.detach()) is Tensor and torch_ops.has_values(weight)
        is_free = is_plain and not weight.requires_grad and weight not in held and weight.data_ptr() not in shared
        return weight if is_free else None

    modules, moved = list(model.modules()), set()
    for weights in _siblings(modules, if_free) if has_repeated_blocks(model) else ():
        _move_side_by_side(weights)
        moved.update(weights)
    hide_shared_storage_of(moved, modules)
