"""Keeping the plain model's temporaries small in a check, since the step that it checks has none of that size.

Autocast keeps a half copy of every weight for backward, and autograd makes each gradient whole before it adds it. These
change where that work is kept, and leave the arithmetic to torch.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_ext._private import torch_nn, torch_ops
from accel_ext._swap import Swap

_SLICE = 1 << 21  # elements of a weight
_MUCH_LARGER = 4  # than the next matrix, as a vocabulary's is

BufferOf = Callable[[Tensor], Tensor | None]


def _in_slices(layer: nn.Linear, buffer_of: BufferOf, input: Tensor) -> Tensor:
    """Run a linear layer in slices. Each slice of the weight is a leaf, whose gradient is that part of the buffer."""
    rows, buffer = max(1, _SLICE // layer.in_features), buffer_of(layer.weight)
    assert buffer is not None
    slices = layer.weight.detach().split(rows)
    for weight, gradient in zip(slices, buffer.split(rows), strict=True):
        weight.requires_grad_().grad = gradient
    biases = [None] * len(slices) if layer.bias is None else layer.bias.split(rows)
    return torch.cat([F.linear(input, *pair) for pair in zip(slices, biases, strict=True)], dim=-1)


def small_gradients(modules: Sequence[nn.Module], buffer_of: BufferOf) -> Iterator[Swap]:
    """Swaps under which an embedding and a head never have a second gradient of their own size."""
    layers: list[Any] = [m for m in modules if type(m) in (nn.Linear, nn.Embedding) and "forward" not in vars(m)]
    layers = [m for m in layers if buffer_of(m.weight) is not None and not torch_nn.has_gradient_hooks(m.weight)]
    sizes = sorted({layer.weight.numel() for layer in layers})
    if len(sizes) < 2 or sizes[-1] < _MUCH_LARGER * sizes[-2]:
        return
    for layer in (layer for layer in layers if layer.weight.numel() == sizes[-1]):
        if isinstance(layer, nn.Linear):
            yield layer, "forward", functools.partial(_in_slices, layer, buffer_of)
        elif not layer.scale_grad_by_freq:
            yield layer, "sparse", True


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    if (weight := torch_ops.leaf_cast_to(tensor)) is None or not weight.is_contiguous():
        return functools.partial(Tensor.detach, tensor.detach())
    dtype, geometry = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: weight.detach().to(dtype).as_strided(*geometry)


def casts_made_again() -> torch.autograd.graph.saved_tensors_hooks:
    """Inside this, backward casts a weight again, and the forward pass does not keep the cast."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack())
