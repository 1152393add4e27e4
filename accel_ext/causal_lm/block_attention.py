"""Attention over packed documents and sliding windows with no dense mask, through torch's flex attention.

Either mask lets a query see one run of keys, which ends at the query. So `first_keys`, `[batch, tokens]`, describes
it whole, and the kernel skips the blocks of keys outside those runs. Flash's kernel for variable lengths would need the
number of documents on the host.
"""

import warnings
import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .. import _compat
from ..errors import in_one_line
from ..step.context import current_step

BLOCK = 128
_LISTS = [f"{side}_{part}" for side in ("kv", "full_kv", "q", "full_q") for part in ("num_blocks", "indices")]
_DEVICES = ("cuda",)  # flex attention has no backward on CPU
_BACKENDS = ("inductor",)  # any other would hold every score


class _Geometry(NamedTuple):
    rows: int
    tokens: int
    heads: int
    key_heads: int
    width: int
    dtype: torch.dtype
    device: torch.device


_chosen: weakref.WeakKeyDictionary[Any, tuple[_Geometry, bool]] = weakref.WeakKeyDictionary()


def first_keys(documents: Tensor, window: int | None) -> Tensor:
    """`documents` numbers the document of each token, and never falls along a row."""
    first = torch.searchsorted(documents, documents, out_int32=True)
    if window is not None:
        first = first.maximum(torch.arange(documents.shape[1], dtype=torch.int32, device=first.device) - (window - 1))
    return first


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a boolean matrix: how many are set, and their indices first."""
    flags = blocks.to(torch.int32).unsqueeze(1).contiguous()  # one mask for all heads
    return flags.sum(dim=-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).to(torch.int32)


def _assembled(first: Tensor, *lists: Tensor) -> BlockMask:
    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[row, query])

    fields: dict[str, Any] = dict(zip(_LISTS, lists, strict=True))
    mask = BlockMask(seq_lengths=(first.shape[1],) * 2, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=visible, **fields)
    vars(mask)["tensors"] = first, *lists
    return mask


def block_mask(first: Tensor) -> BlockMask:
    """`create_block_mask` would evaluate every pair of tokens. The first and last query of a block are enough."""
    starts = torch.arange(0, first.shape[1], BLOCK, dtype=torch.int32, device=first.device)
    earliest, latest = first[:, ::BLOCK, None], first[:, BLOCK - 1 :: BLOCK, None]
    whole = (starts < starts[:, None]) & (starts >= latest)
    partial = (starts <= starts[:, None]) & (starts + BLOCK > earliest) & ~whole
    return _assembled(first, *(x for blocks in (partial, whole, partial.mT, whole.mT) for x in _listed(blocks)))


def dense_mask(mask: BlockMask) -> Tensor:
    rows, _, tokens, _ = mask.shape
    row, token = (torch.arange(count, device=mask.kv_indices.device) for count in (rows, tokens))
    return mask.mask_mod(row[:, None, None, None], row[:1], token[:, None], token)


# Dynamo must not look inside: in torch 2.13 and 2.14 it loses attribute writes that follow a call of flex attention.
@torch.compiler.allow_in_graph
def _flex(query: Tensor, key: Tensor, value: Tensor, scale: float | None, *mask: Tensor) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without")  # it is compiled, one stage later
        return flex_attention(query, key, value, None, _assembled(*mask), scale, query.shape[1] != key.shape[1])


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None) -> Tensor:
    """All are `[batch, heads, tokens, width]`. RoPE may have left queries and keys in fp32."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    _compat.fix_sizes(query, key, value)  # the trial does not cover symbolic sizes
    return _flex(query.to(dtype), key.to(dtype), value.to(dtype), scale, *mask.tensors)


def _disagreement(geometry: _Geometry, backend: str) -> str | None:
    """Run the kernel forward and backward at this size, beside a dense mask."""
    rows, tokens, heads, key_heads, width, dtype, device = geometry
    generator = torch.Generator(device).manual_seed(0)
    upstream, query, key, value = (
        torch.randn(min(rows, 2), tokens, count, width, generator=generator, dtype=dtype, device=device).transpose(1, 2)
        for count in (heads, heads, key_heads, key_heads)
    )
    inputs = [x.requires_grad_() for x in (query, key, value)]
    documents = torch.arange(tokens, device=device).add(BLOCK // 3).div(3 * BLOCK, rounding_mode="floor")
    mask = block_mask(first_keys(documents.repeat(len(query), 1), None))
    repeated = [x.repeat_interleave(heads // key_heads, dim=1) for x in (key, value)]
    expected = F.scaled_dot_product_attention(query, repeated[0], repeated[1], dense_mask(mask))
    try:
        output = torch.compile(attend, backend=backend, fullgraph=True, dynamic=False)(query, key, value, mask, None)
        results = [output, *torch.autograd.grad(output, inputs, upstream)]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a head too wide for the card's shared memory, for one
        return in_one_line(error)
    pairs = zip(results, [expected, *torch.autograd.grad(expected, inputs, upstream)], strict=True)
    close = all((ours - theirs).float().norm() <= 0.02 * theirs.float().norm() for ours, theirs in pairs)
    return None if close else "its result differs from a dense mask's"


def _is_fast_on(device: torch.device) -> bool:
    """Before Ampere, Triton's products use no tensor cores, and a dense mask is faster."""
    return device.type in _DEVICES and (device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0))


def suits(model: Any, rows: int, tokens: int, device: torch.device) -> bool:
    """Whether the running step can use the kernel for this batch. The first time, it is tried out."""
    step, config = current_step.get(), model.config
    if step is None or step.static_backend not in _BACKENDS:
        return False
    if not _is_fast_on(device) or not torch.is_autocast_enabled(device.type) or tokens % BLOCK or tokens == BLOCK:
        return False
    has_dropout = model.training and any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop"))
    if has_dropout or not _compat.takes_block_masks(model) or getattr(config, "attention_chunk_size", None):
        return False
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    geometry = _Geometry(rows, tokens, heads, key_heads, width, torch.get_autocast_dtype(device.type), device)
    # One shape per step, since each costs a trial and another compile of the blocks.
    if step.compile not in _chosen:
        fault = _disagreement(geometry, str(step.static_backend))
        _chosen[step.compile] = geometry, fault is None
        if fault is not None:
            warnings.warn(f"Attention uses a dense mask, as flex attention cannot be used ({fault}).", stacklevel=2)
    return _chosen[step.compile] == (geometry, True)
