"""What the GPU's varlen kernels refuse. The CPU's operator refuses the same, so that a test on CPU shows it.

In half precision the kernel is flash attention (`mha_varlen_fwd` in torch's `flash_api.cpp`). In fp32, and on a T4, it
is the memory-efficient one (`attention.cu` and `attention_backward.cu`).
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

_WIDEST_FOR_FLASH = 256
_ALIGNMENT = 16  # bytes, for the width of a head


def _broken_rules(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int) -> Iterator[str]:
    (tokens, heads, width), is_half = query.shape, query.element_size() == 2
    rules = {
        "queries, keys and values must have one dtype": query.dtype == key.dtype == value.dtype,
        "keys and values must have the queries' length and width": key.shape
        == value.shape
        == (tokens, key.shape[1], width),
        "the number of key heads must divide that of query heads": heads % key.shape[1] == 0,
        f"a head must be a multiple of {_ALIGNMENT} bytes wide": width * query.element_size() % _ALIGNMENT == 0,
        f"a head must be at most {_WIDEST_FOR_FLASH} wide": not is_half or width <= _WIDEST_FOR_FLASH,
        "the last dimension must be contiguous": not is_half or all(x.stride(-1) == 1 for x in (query, key, value)),
        "offsets must be a contiguous vector of int32": (offsets.dtype, offsets.stride()) == (torch.int32, (1,)),
        "there must be at least one segment": offsets.numel() > 1,
        "`longest` must be positive, and at most the row's length": 0 < longest <= tokens,
    }
    yield from (rule for rule, holds in rules.items() if not holds)
    # The kernels do not look at these. They leave part of the output unwritten, or read outside the row.
    ends = offsets.tolist()
    if (ends[0], ends[-1]) != (0, tokens):
        yield "offsets must run from 0 to the row's length"
    if not all(0 <= end - start <= longest for start, end in pairwise(ends)):
        yield "offsets must not fall, and no segment may be longer than `longest`"


def refuse_as_a_gpu_would(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int) -> None:
    """Raise what a GPU's kernel would. The tensors are `[tokens, heads, width]`."""
    if rule := next(_broken_rules(query, key, value, offsets, longest), None):
        raise RuntimeError(f"Attention over a padding-free row: {rule}.")
