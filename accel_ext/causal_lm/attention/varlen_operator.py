"""Attention over the segments of a padding-free row, as one operator that a compiler does not look into.

On a CPU it loops over the segments. On a GPU it runs the memory-efficient kernel, whose backward torch cannot trace.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from accel_ext._private import torch_attention

from .kernel_rules import refuse_as_a_gpu_would


def visible(tokens: int, window: int | None, device: torch.device) -> Tensor:
    mask = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril()
    return mask if window is None else mask.triu(1 - window)


def _spans(offsets: Tensor) -> Iterator[slice]:
    return (slice(start, end) for start, end in pairwise(offsets.tolist()) if end > start)


def _heads_first(span: slice, *tensors: Tensor) -> list[Tensor]:
    return [x[span].transpose(0, 1)[None] for x in tensors]


def _bias(tokens: int, window: int | None, like: Tensor) -> Tensor:
    return like.new_zeros(tokens, tokens).masked_fill_(~visible(tokens, window, like.device), -torch.inf)


def _kernel_options(query: Tensor, scale: float, window: int | None) -> dict[str, Any]:
    mask = _bias(query.shape[2], window, query) if window is not None and window < query.shape[2] else None
    return {"dropout_p": 0.0, "is_causal": mask is None, "attn_mask": mask, "scale": scale}


def _with_dropout(
    query: Tensor, key: Tensor, value: Tensor, draws: torch.Generator, dropout: float, scale: float, window: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute attention's weights by hand.

    The CPU's fused kernel has no dropout. Returns the weights, their dropout, and the keys and values per head.
    """
    key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    weights = (query.float() @ key.mT * scale + _bias(query.shape[2], window, key)).softmax(dim=-1)
    return weights, (torch.rand(weights.shape, generator=draws) >= dropout) / (1 - dropout), key, value


@torch.library.custom_op("accel_ext::varlen_attention", mutates_args=())
@torch.autocast("cpu", enabled=False)
def attention_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    seed: Tensor | None,
    dropout: float,
    scale: float,
    window: int | None,
    longest: int,
) -> tuple[Tensor, Tensor]:
    """Attend within each segment.

    All are `[tokens, heads, width]`. Returns the output, and for backward each query's log-sum-exp.
    """
    refuse_as_a_gpu_would(query, key, value, offsets, longest)
    output, totals = _shapes_forward(query, key, value, offsets, longest)
    draws = None if seed is None else torch.Generator().manual_seed(int(seed))
    for span in _spans(offsets):
        q, k, v, into, total = _heads_first(span, query, key, value, output, totals)
        if draws is None:
            results = torch_attention.CPU_ATTENTION(q, k, v, **_kernel_options(q, scale, window))
            into.copy_(results[0]), total.copy_(results[1])
        else:
            weights, kept, _, v = _with_dropout(q, k, v, draws, dropout, scale, window)
            into.copy_(weights * kept @ v)
    return output, totals


@torch.library.custom_op("accel_ext::varlen_attention_backward", mutates_args=())
@torch.autocast("cpu", enabled=False)
def _backward_operator(
    upstream: Tensor,
    output: Tensor,
    totals: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    seed: Tensor | None,
    dropout: float,
    scale: float,
    window: int | None,
    longest: int,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _shapes_backward(upstream, output, totals, query, key, value)
    draws = None if seed is None else torch.Generator().manual_seed(int(seed))
    for span in _spans(offsets):
        up, q, k, v, out, total = _heads_first(span, upstream, query, key, value, output, totals)
        if draws is None:
            results = torch_attention.CPU_ATTENTION_BACKWARD(
                up, q, k, v, out, total, **_kernel_options(q, scale, window)
            )
        else:
            weights, kept, k, v = _with_dropout(q, k, v, draws, dropout, scale, window)
            by_weights = up.float() @ v.mT * kept
            by_scores = weights * (by_weights - (by_weights * weights).sum(dim=-1, keepdim=True)) * scale
            per_head = by_scores.mT @ q.float(), (weights * kept).mT @ up.float()
            results = by_scores @ k, *(x.unflatten(1, (key.shape[1], -1)).sum(dim=2) for x in per_head)
        for into, result in zip(_heads_first(span, *gradients), results, strict=True):
            into.copy_(result)
    return gradients


@attention_operator.register_kernel("cuda")
def _on_gpu(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, seed: Tensor | None, *options: Any) -> Any:
    dropout, scale, window, longest = options
    if dropout:
        raise ValueError("Attention dropout over padding-free rows needs fp16 or bf16, and an Ampere GPU or later.")
    return torch_attention.efficient_attention(query, key, value, offsets, longest, scale, window)


@_backward_operator.register_kernel("cuda")
def _on_gpu_backward(*args: Any) -> Any:
    *tensors, _, _, scale, window, longest = args
    return torch_attention.efficient_attention_backward(tensors, longest, scale, window)


def _shapes_forward(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    # The GPU's kernel keeps a row of totals for each segment, as long as the longest.
    shape = (offsets.shape[0] - 1, query.shape[1], (options[-1] + 31) // 32 * 32) if query.is_cuda else query.shape[:2]
    return query.new_empty(query.shape), query.new_zeros(shape, dtype=torch.promote_types(query.dtype, torch.float32))


def _shapes_backward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = args[3:6]
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_operator(upstream, *ctx.saved_tensors, *ctx.options), *[None] * 6


attention_operator.register_fake(_shapes_forward)
_backward_operator.register_fake(_shapes_backward)
attention_operator.register_autograd(_backward, setup_context=_save)
