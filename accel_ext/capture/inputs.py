"""Taking a batch apart into its tensors and a hashable signature, and putting it together again."""

import contextlib
import copy
import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_ext._private import torch_ops

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_SMALLEST_SIZE = 16
_ALIGNMENT = 8
_LAYOUT = "_accel_ext_layout"
_may_be_recorded = ContextVar("may_be_recorded", default=True)


class Unrepeatable(Exception):
    """The batch holds something whose changes a graph could not follow."""


def bucket_size(tokens: int) -> int:
    """The next of a few sizes: four to each doubling, so that about 9% of a row is filler."""
    rung = max(8, (1 << (tokens - 1).bit_length()) // 8)
    return max(_SMALLEST_SIZE, -(-tokens // rung) * rung)


@contextlib.contextmanager
def sized_for(graphs: bool) -> Iterator[None]:
    """Say whether the batches that are unpadded inside this may become graphs, each size of which needs its own."""
    token = _may_be_recorded.set(graphs)
    try:
        yield
    finally:
        _may_be_recorded.reset(token)


def size_for(count: int, bucket: int) -> int:
    """The room for `count` items: `bucket` in a graph, and elsewhere no more filler than aligns a product."""
    return bucket if _may_be_recorded.get() else min(bucket, max(_SMALLEST_SIZE, -(-count // _ALIGNMENT) * _ALIGNMENT))


def row_size(tokens: int) -> int:
    return size_for(tokens, bucket_size(tokens))


class Ragged(dict[str, Any]):
    """A batch whose `length`, in tokens, varies, and all else about which stays the same.

    A step compiles once for every length. Once one length has warmed up, another is recorded as soon as it comes.
    """

    def __init__(self, length: int, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self.length = length


@dataclasses.dataclass(frozen=True)
class Layout:
    """What `unpad` made of a batch."""

    inner: dict[str, Any]  # the batch that the model runs on
    made_for: str  # models with another `unpad_key` need another
    basis: frozenset[str]  # it holds while the batch's entries of these names stay as they are
    restated: tuple[str, ...] = ()  # entries that it has no need of, and that differ from batch to batch
    widest: float = math.inf  # row that the model could take

    @property
    def length(self) -> int | None:
        return self.inner.length if isinstance(self.inner, Ragged) else None


class _Seal:
    """It is kept on `input_ids`, so it follows the batch into a new dict, and is lost if that tensor is replaced."""

    def __init__(self, batch: Mapping[str, Any], layout: Layout) -> None:
        self.layout = layout
        self._values, self._versions = self._read(batch)

    def _read(self, batch: Mapping[str, Any]) -> tuple[dict[str, Any], list[int]]:
        values = {name: x for name, x in batch.items() if name in self.layout.basis and x is not None}
        tensors = (x for _, x in sorted(values.items()) if isinstance(x, Tensor) and not x.is_inference())
        versions = list(map(torch_ops.version_of, tensors))
        del values["input_ids"]  # which would then keep itself alive
        return values, versions

    def holds_for(self, batch: Mapping[str, Any]) -> bool:
        values, versions = self._read(batch)
        is_same = values.keys() == self._values.keys() and all(x is self._values[name] for name, x in values.items())
        return is_same and versions == self._versions

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def layout_of(batch: Any) -> Layout | None:
    """Return what `unpad` made of the batch, unless something that the model reads has been replaced or written to."""
    seal = getattr(batch.get("input_ids"), _LAYOUT, None) if isinstance(batch, Mapping) else None
    return seal.layout if seal is not None and seal.holds_for(batch) else None


class Unpadded(dict[str, Any]):
    """The entries of a batch as they came, with a `Layout` that only our functions look for."""

    def __init__(self, entries: Mapping[str, Any], layout: Layout) -> None:
        super().__init__(entries)
        for name in layout.basis.intersection(self):
            if isinstance(self[name], Tensor) and self[name].is_inference():  # torch counts no write to those
                with torch.inference_mode(False):
                    self[name] = self[name].clone()
        self["input_ids"] = ids = self["input_ids"][:]  # the user's own tensor gets no attribute
        vars(ids)[_LAYOUT] = _Seal(self, layout)

    def __getattr__(self, name: str) -> Any:
        """As a tokenizer's batch allows."""
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return (dict, (dict(self),)) if (layout := layout_of(self)) is None else (Unpadded, (dict(self), layout))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Move the tensors. Accelerate moves a batch with this, and otherwise calls its type with the entries alone."""
        return map_tensors(lambda tensor: tensor.to(*args, **kwargs), self)

    @property
    def width(self) -> int:
        return self["input_ids"].shape[1]

    def along_the_tokens(self) -> list[str]:
        """The names of the entries that have a value for each token."""
        shape, tensors = self["input_ids"].shape, ((name, x) for name, x in self.items() if isinstance(x, Tensor))
        return [name for name, x in tensors if x.shape[:2] == shape or name == "position_ids"]

    def widened(self, width: int) -> "Unpadded":
        """Return the batch with padding on the right."""
        layout = layout_of(self)
        assert layout is not None
        entries = dict(self)
        for name in self.along_the_tokens():
            padding = (0, 0) * (self[name].ndim - 2) + (0, width - self.width)
            entries[name] = F.pad(self[name], padding, value=-100 if name == "labels" else 0)
        return Unpadded({name: x for name, x in entries.items() if name not in layout.restated}, layout)


def with_its_layout(batch: Any) -> Any:
    """A dict that was made from an unpadded batch, such as `{**batch, "more": x}`, as one again."""
    return Unpadded(batch, layout) if type(batch) is dict and (layout := layout_of(batch)) else batch


def ragged_length(batch: Any) -> int | None:
    """The number of tokens that the model runs on, if that is one of a few."""
    if isinstance(batch, Unpadded) and (layout := layout_of(batch)):
        return layout.length
    return batch.length if isinstance(batch, Ragged) else None


def kind_of(batch: Mapping[str, Any]) -> Hashable:
    """What a ragged batch shares with its other lengths."""
    entries = tuple((key, x.dtype if isinstance(x, Tensor) else signature(x, [])) for key, x in batch.items())
    return entries, (layout := layout_of(batch)) and kind_of(layout.inner)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A copy of `tree` with `function` applied to each tensor. Containers keep their types (`BatchEncoding` too)."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if isinstance(tree, Unpadded):
        layout, entries = layout_of(tree), map_tensors(function, dict(tree))
        if layout is None:
            return entries
        return Unpadded(entries, dataclasses.replace(layout, inner=map_tensors(function, layout.inner)))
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
    if isinstance(tree, Unpadded):
        entries, layout = signature(dict(tree), tensors), layout_of(tree)
        return entries if layout is None else (entries, signature(layout.inner, tensors), layout.made_for)
    if isinstance(tree, MutableMapping):
        return type(tree), *((key, signature(value, tensors)) for key, value in tree.items())
    if isinstance(tree, list | tuple):
        return type(tree), *(signature(value, tensors) for value in tree)
    if dataclasses.is_dataclass(tree):
        return type(tree), *(signature(getattr(tree, field.name), tensors) for field in dataclasses.fields(tree))
    if getattr(tree, "shape", None) == () and hasattr(tree, "item"):  # a NumPy scalar
        return type(tree), tree.item()
    raise Unrepeatable(f"the batch holds a {type(tree).__name__}, which a graph cannot follow; pass it as a tensor")
