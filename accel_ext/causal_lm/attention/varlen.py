"""Causal attention inside each segment of one padding-free row, with no mask and no padding.

A GPU has kernels for that, which take the segments' offsets as a tensor: flash attention in half precision from Ampere
on, and the memory-efficient kernel otherwise. On a CPU one operator loops over the segments. So the shapes that a
compiler or a graph sees never depend on the examples' lengths.
"""

import functools
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_ext._private import torch_attention
from accel_ext.errors import in_one_line

from .varlen_operator import attention_operator, visible


class Segments(NamedTuple):
    """What a model's layers are given in place of a mask."""

    offsets: Tensor  # int32: 0, then the end of each segment. Surplus entries repeat the last.
    longest: Tensor  # no segment is longer than this tensor. As a number it would be baked into compiled code.
    fully_masked: Tensor | None  # [1, tokens]: padding that attends to nothing
    window: int | None
    # With shared prefixes the model runs on distinct tokens, and the offsets are among all tokens.
    to_all: Tensor | None = None  # for each token, the index of its distinct one
    to_distinct: Tensor | None = None  # for each distinct token, the index of one that it stands for

    def documents(self, tokens: int) -> Tensor:
        """`[1, tokens]`: the number of each token's segment."""
        places = torch.arange(tokens, dtype=self.offsets.dtype, device=self.offsets.device)
        return torch.searchsorted(self.offsets, places, right=True).unsqueeze(0)

    def dense_mask(self, tokens: int) -> Tensor:
        if self.to_all is not None and self.to_distinct is not None:
            among_all = self._replace(to_all=None).dense_mask(len(self.to_all))[0, 0, self.to_distinct].float()
            return (among_all.new_zeros(tokens, tokens).index_add_(1, self.to_all, among_all) > 0)[None, None]
        documents, device = self.documents(tokens), self.offsets.device
        mask = visible(tokens, self.window, device) & (documents == documents.T)
        return (mask if self.fully_masked is None else mask & ~self.fully_masked)[None, None]


@torch.compiler.assume_constant_result
def pays_for_the_longest(device: torch.device, in_half: bool) -> bool:
    """Whether the memory-efficient kernel runs. Its buffers grow with the longest segment, and it has no dropout."""
    if device.type != "cuda":
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()  # it is not on Windows
    return not (in_half and is_built and torch.cuda.get_device_capability(device) >= (8, 0))


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, dropout: float
) -> Tensor:
    """Attend within each segment, from `[rows, heads, tokens, width]` to `[rows, tokens, heads, width]`."""
    device, rows = query.device, query.shape[0]
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    query, key, value = (x.transpose(1, 2).flatten(0, 1).to(dtype) for x in (query, key, value))
    if segments.to_all is not None:
        query, key, value = (x.index_select(0, segments.to_all) for x in (query, key, value))
    offsets, longest, window = segments.offsets, segments.longest.shape[0], segments.window
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if device.type == "cpu" or pays_for_the_longest(device, dtype != torch.float32):
        seed = torch.randint(2**62, (), device=device) if dropout else None
        if device.type != "cpu":
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        output = attention_operator(query, key, value, offsets, seed, dropout, scale, window, longest)[0]
    else:
        output = torch_attention.flash_attention(query, key, value, offsets, longest, scale, window, dropout)
    if segments.to_distinct is not None:
        output = output.index_select(0, segments.to_distinct)
    output = output.unflatten(0, (rows, -1))
    return output if segments.fully_masked is None else output.masked_fill(segments.fully_masked[..., None, None], 0)


def disagreement(heads: int, key_heads: int, width: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Run the kernel forward and backward beside a dense mask: with a window, a lone token and surplus offsets."""
    generator, tokens = torch.Generator(device).manual_seed(0), 384
    upstream, *inputs = (
        torch.randn(1, tokens, count, width, generator=generator, dtype=dtype, device=device)
        .transpose(1, 2)
        .requires_grad_()
        for count in (heads, heads, key_heads, key_heads)
    )
    offsets = torch.tensor([0, 1, 70, 301, tokens, tokens, tokens], dtype=torch.int32, device=device)
    for window in (None, 40):
        segments = Segments(offsets, torch.empty(256), None, window)
        query, key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in inputs)
        expected = F.scaled_dot_product_attention(query, key, value, segments.dense_mask(tokens))
        try:
            output = attend(inputs[0], inputs[1], inputs[2], segments, None, 0.0).transpose(1, 2)
            results = [output, *torch.autograd.grad(output, inputs, upstream)]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # a head of a width that the kernel does not take, for one
            return in_one_line(error)
        pairs = zip(results, [expected, *torch.autograd.grad(expected, inputs, upstream)], strict=True)
        if not all((ours - theirs).float().norm() <= 0.02 * theirs.float().norm() for ours, theirs in pairs):
            return "its result differs from a dense mask's"
    return None


@functools.cache
def works(heads: int, key_heads: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the kernel can be trusted. A GPU's is tried once for each shape of head."""
    if torch.version.hip and pays_for_the_longest(device, dtype != torch.float32):
        return False  # ROCm's log-sum-exps have another shape than torch declares to the compiler
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        fault = None if device.type == "cpu" else disagreement(heads, key_heads, width, dtype, device)
    if fault is not None:
        warnings.warn(
            f"Batches keep their padding, as attention over padding-free rows cannot be used ({fault}).", stacklevel=2
        )
    return fault is None
