"""torch's private attention kernels. The two for a GPU take `[tokens, heads, width]`, and int32 offsets of segments.

`torch.nn.attention.varlen` would not serve: it has no dropout, and no kernel for fp32 or for a T4.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_CAUSAL_FROM_TOP_LEFT = 1


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    scale: float,
    window: int | None,
    dropout: float,
) -> Tensor:
    left, right = (None, None) if window is None else (window - 1, 0)
    arguments = query, key, value, offsets, offsets, longest, longest, dropout, True, False
    return torch.ops.aten._flash_attention_forward(
        *arguments, scale=scale, window_size_left=left, window_size_right=right
    )[0]


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exps for backward."""
    inputs = [x.contiguous()[None] for x in (query, key, value)]
    arguments = *inputs, None, offsets, offsets, longest, longest, 0.0, _CAUSAL_FROM_TOP_LEFT, True
    output, totals, *_ = torch.ops.aten._efficient_attention_forward(*arguments, scale=scale, window_size=window)
    return output[0], totals


def efficient_attention_backward(
    tensors: Sequence[Tensor], longest: int, scale: float, window: int | None
) -> tuple[Tensor, ...]:
    upstream, output, totals, query, key, value, offsets = (x.contiguous() for x in tensors)
    unused = torch.empty((), dtype=torch.long)  # the seed and the offset of dropout
    arguments = (
        upstream[None],
        query[None],
        key[None],
        value[None],
        None,
        output[None],
        offsets,
        offsets,
        longest,
        longest,
    )
    options = 0.0, unused, unused, _CAUSAL_FROM_TOP_LEFT, False
    results = torch.ops.aten._efficient_attention_backward(
        *arguments, totals, *options, scale=scale, window_size=window
    )
    return tuple(gradient[0].contiguous() for gradient in results[:3])
