"""Telling from the operators of a loss whether padding on the right of its rows could change its result."""

from typing import Any

import torch

from accel_ext._private import torch_ops
from accel_ext.capture.audit.hazards import Audit

# They take the width as an argument, or copy it.
_VIEWS = {"view", "_unsafe_view", "reshape", "expand"}
_KEEP_EACH_VALUE = {
    *("alias", "detach", "clone", "_to_copy", "unsqueeze", "squeeze", "t", "transpose", "permute"),
    *("zeros_like", "ones_like", "empty_like", "index_put", "where", "masked_fill", "log_sigmoid_forward"),
}
_UNMOVED_BY_ZEROS = {"sum", "any", "count_nonzero", "cumsum", "mv", "mm", "dot"}
_COUNT_FROM_THE_LEFT = {"slice", "select", "split", "unbind"}  # unless they are given a negative index


def _is_harmless(operator: Any, narrow: Any, wide: Any) -> bool:
    """Whether padding cannot change this call's result.

    `narrow` and `wide` describe the arguments of one call, as `Audit.trace` does.
    """
    name = operator.overloadpacket.__name__
    if name in _VIEWS or narrow == wide:
        return True
    numbers = [[x for x in arguments if not isinstance(x, tuple)] for arguments in (narrow, wide)]
    shapes = [[x[1] for x in arguments if isinstance(x, tuple)] for arguments in (narrow, wide)]
    if numbers[0] != numbers[1]:
        return False
    if name in _COUNT_FROM_THE_LEFT:
        return shapes[0] == shapes[1] or not any(str(index).startswith("-") for index in numbers[0][1:2])
    is_known = name in _KEEP_EACH_VALUE or name in _UNMOVED_BY_ZEROS or torch.Tag.pointwise in operator.tags
    return is_known or shapes[0] == shapes[1]


def only_sums_along_the_width(narrow: Audit, wide: Audit) -> bool:
    """Whether two audits of one loss, on two widths, show only sums along the rows. A mean fails, even one of zeros."""
    return len(narrow.trace) == len(wide.trace) and all(
        ours[0] is theirs[0] and torch_ops.is_operator(ours[0]) and _is_harmless(ours[0], ours[1], theirs[1])
        for ours, theirs in zip(narrow.trace, wide.trace, strict=True)
    )
