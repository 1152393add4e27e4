"""torch's private APIs for tensors, operators and dispatch modes."""

import contextlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only"]
version_of = attrgetter("_version")
INDEX_PUT, LINALG_CHECK = torch.ops.aten._index_put_impl_, torch.ops.aten._linalg_check_errors
TO_COPY, COLLECTIVES = torch.ops.aten._to_copy, ("c10d", "_c10d_functional")
VISIBLE_TO_DISPATCH = {"wrap_inductor_compiled_regions": True}
no_function_modes = torch._C.DisableTorchFunction
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def tensor_without_data(kind: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass whose `__torch_dispatch__` provides the values."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def zero_all(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))


def python_function_of(node: Any) -> type | None:
    """The `torch.autograd.Function` that made this node of an autograd graph, if one did."""
    return getattr(node, "_forward_cls", None)


def leaf_cast_to(tensor: Tensor) -> Tensor | None:
    """The trainable leaf that this tensor is a cast of, or a view of a cast of."""
    cast = tensor if tensor._base is None else tensor._base
    if cast.grad_fn is None or cast.grad_fn.name() != "ToCopyBackward0" or cast._version:
        return None
    leaf = getattr(cast.grad_fn.next_functions[0][0], "variable", None)
    return leaf if leaf is not None and leaf.device == cast.device and leaf.dtype != cast.dtype else None


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def pin_storage_id(tensor: Tensor) -> Any:
    """An object that keeps `storage_id(tensor)` from being reused, without keeping the memory."""
    return StorageWeakRef(tensor.untyped_storage())


def is_operator(function: Any) -> bool:
    """Whether this is an ATen or custom operator, and not a higher-order one that takes Python functions."""
    return isinstance(function, torch._ops.OpOverload)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an ATen call changes in place."""
    schema = operator._schema
    is_batch_norm = "batch_norm" in schema.name and "backward" not in schema.name  # it does not declare its writes
    if not (schema.is_mutable or is_batch_norm):
        return []
    values = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (is_batch_norm and argument.name.startswith("running_"))
    ]
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def is_compiled_call(function: Any) -> bool:
    """How a dispatch mode sees a graph that was compiled with `VISIBLE_TO_DISPATCH`: `function(graph, inputs)`."""
    return function is torch.ops.higher_order.inductor_compiled_code


def is_random_state_call(function: Any) -> bool:
    """How a traced graph saves the random state in forward, and draws the same again in backward."""
    return getattr(function, "__name__", None) in ("run_and_save_rng_state", "run_with_rng_state")


def is_grouped_product(operator: Any) -> bool:
    return operator.overloadpacket.__name__ in ("_grouped_mm", "grouped_mm_fallback")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide one-off set-up work from the audit and the tape."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
