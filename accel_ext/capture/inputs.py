"""Taking a batch apart into its tensors and a hashable signature, and putting it together again."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, range)


class Unrepeatable(Exception):
    """The batch holds something whose changes a graph could not follow."""


class Ragged(dict[str, Any]):
    """A batch whose `length`, in tokens, is one of a few, and all else about which stays the same.

    A step compiles once for every length. Once one length has warmed up, another is recorded as soon as it comes.
    """

    def __init__(self, length: int, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self.length = length

    def to(self, *args: Any, **kwargs: Any) -> "Ragged":
        """Accelerate moves a batch with this, and otherwise calls its type with the entries alone."""
        return Ragged(self.length, map_tensors(lambda tensor: tensor.to(*args, **kwargs), dict(self)))

    def kind(self) -> Hashable:
        """What it shares with its other lengths."""
        return tuple((key, x.dtype if isinstance(x, Tensor) else signature(x, [])) for key, x in self.items())


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A copy of `tree` with `function` applied to each tensor. Containers keep their types (`BatchEncoding` too)."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_tensors(function, value) for value in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, MutableMapping):
        result = copy.copy(tree)
        for key, value in tree.items():
            result[key] = map_tensors(function, value)
        return result
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        instance = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(instance, field.name, map_tensors(function, getattr(tree, field.name)))
        return instance
    return tree


def shallow_copy(tree: Any) -> Any:
    """New containers around the same tensors, for a function that may take keys out of its batch."""
    return map_tensors(lambda tensor: tensor, tree)


def signature(tree: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Everything about `tree` that a graph bakes in. Its tensors are appended to `tensors`, in `map_tensors` order."""
    if isinstance(tree, Tensor):
        if tree.requires_grad or tree.layout != torch.strided or tree.is_nested:
            raise Unrepeatable("the batch holds a tensor that is sparse, nested or requires grad")
        tensors.append(tree)
        # The stride of a dimension of size 1 means nothing.
        return tree.shape, tree.dtype, tree.device, None if tree.is_contiguous() else tree.stride()
    if isinstance(tree, _IMMUTABLE):
        return type(tree), tree
    if isinstance(tree, MutableMapping):
        return type(tree), *((key, signature(value, tensors)) for key, value in tree.items())
    if isinstance(tree, list | tuple):
        return type(tree), *(signature(value, tensors) for value in tree)
    if dataclasses.is_dataclass(tree):
        return type(tree), *(signature(getattr(tree, field.name), tensors) for field in dataclasses.fields(tree))
    if getattr(tree, "shape", None) == () and hasattr(tree, "item"):  # a NumPy scalar
        return type(tree), tree.item()
    raise Unrepeatable(f"the batch holds a {type(tree).__name__}, which a graph cannot follow; pass it as a tensor")
