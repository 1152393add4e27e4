"""Weights that stay in their files until something needs their values.

FSDP2 reads each of them once, keeps its shard and drops the rest, so no process ever holds the whole model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import torch_ops

_aten = torch.ops.aten


class Unread(Tensor):
    """A read-only tensor. Each operator reads it anew, apart from a cast, which is put off until then."""

    __torch_function__ = torch_ops.NO_TORCH_FUNCTION
    read: Callable[[], Tensor]

    @staticmethod
    def __new__(cls: Any, read: Callable[[], Tensor], shape: torch.Size, dtype: torch.dtype, device: Any) -> "Unread":
        result = torch_ops.tensor_without_data(cls, shape, dtype, device)
        result.read = read
        return result

    def __init__(self, read: Callable[[], Tensor], shape: torch.Size, dtype: torch.dtype, device: Any) -> None:
        pass

    def values_now(self) -> Tensor:
        """They may be a view of the file."""
        return self.read().to(self.device, self.dtype).contiguous()

    def data_ptr(self) -> int:
        """Accelerate finds each of an optimizer's weights again by its address, which must not be the same for all."""
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Unread({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.values_now().clone(), self.requires_grad))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        is_cast = func.overloadpacket is torch_ops.TO_COPY and kwargs.get("device") in (None, first.device)
        if func is _aten.detach.default or is_cast:
            return Unread(first.read, first.shape, kwargs.get("dtype") or first.dtype, first.device)
        if func is _aten.new_zeros.default:
            return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        if any(isinstance(tensor, Unread) for tensor in torch_ops.written_arguments(func, args, kwargs)):
            raise RuntimeError("This weight is still in its file, and cannot be changed before prepare().")
        args, kwargs = torch_ops.tree_map_only(Unread, Unread.values_now, (args, kwargs))
        return func(*args, **kwargs)
