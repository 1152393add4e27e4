"""torch's private APIs for FSDP2 and its sharded tensors. A plain tensor counts as its own only shard."""

import contextlib
import math
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This process's shard. Unlike `to_local()`, it is the very tensor that FSDP2 writes to."""
    return getattr(tensor, "_local_tensor", tensor)


def whole(tensor: Any) -> Tensor:
    """The whole of a tensor. For a sharded one, every process must call this."""
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def like(model: Any, shard: Tensor) -> Tensor:
    """A tensor that is sharded as `model` is, and has this shard, in any dtype and on any device."""
    if not is_sharded(model):
        return shard
    spec = model._spec
    meta = spec.tensor_meta._replace(dtype=shard.dtype)
    return type(model)(shard, type(spec)(spec.mesh, spec.placements, tensor_meta=meta), requires_grad=False)


def _cuts(tensor: Any) -> list[tuple[int, int, int]]:
    """For each way in which it is sharded: the dimension, the number of shards, and this process's."""
    if not is_sharded(tensor):
        return []
    mesh = tensor.device_mesh
    cuts = ((axis, placement) for axis, placement in enumerate(tensor.placements) if placement.is_shard())
    return [(placement.dim, mesh.size(axis), mesh.get_local_rank(axis)) for axis, placement in cuts]


def shard_count(tensor: Tensor) -> int:
    return math.prod(count for _, count, _ in _cuts(tensor))


def room_for(tensor: Tensor) -> int:
    """The elements of the largest shard. FSDP2 pads every shard to that size."""
    shape = list(tensor.shape)
    for dim, count, _ in _cuts(tensor):
        shape[dim] = -(-shape[dim] // count)
    return math.prod(shape)


def part_of(values: Tensor, model: Tensor) -> Tensor:
    """Whole `values`, sharded as `model` is. Nothing is copied or sent."""
    for dim, count, index in _cuts(model):
        size = -(-values.shape[dim] // count)
        start = min(index * size, values.shape[dim])
        values = values.narrow(dim, start, min(size, values.shape[dim] - start))
    return like(model, values)


def set_data(parameter: Any, values: Any) -> None:
    """`parameter.data = values`, which by itself would leave a sharded parameter with its old shard."""
    parameter.data = values
    if is_sharded(parameter):
        parameter._local_tensor, parameter._spec = values._local_tensor, values._spec


def own_class(module: nn.Module) -> type:
    """The class that a module had before FSDP2 gave it a subclass of its own."""
    kind = type(module)
    return kind.__bases__[-1] if hasattr(kind, "_get_fsdp_state") else kind


def _groups(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            yield from getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])


def gather_from_new_places(models: Iterable[nn.Module], moved: Container[Tensor]) -> None:
    """Tell FSDP2 that these parameters have moved. Each must have `room_for` its shard where it now lies."""
    for kept in (kept for model in models for group in _groups(model) for kept in group.fsdp_params):
        if (parameter := kept.sharded_param) in moved:
            kept._sharded_param_data = local(parameter).as_strided((room_for(parameter),), (1,))


def _unreduced(model: nn.Module) -> Iterator[tuple[Any, str]]:
    """Where FSDP2 keeps gradients in mid-window. `p.grad` does not lead there."""
    for group in dict.fromkeys(_groups(model)):
        yield group, "_partial_reduce_output"
        for kept in group.fsdp_params:
            yield kept, "unsharded_accumulated_grad"
            if hasattr(kept, "_unsharded_param"):
                yield kept._unsharded_param, "grad"


def drop_unreduced_gradients(model: nn.Module) -> None:
    for owner, name in _unreduced(model):
        setattr(owner, name, None)


def _settle(model: nn.Module) -> None:
    for group in _groups(model):
        group.lazy_init()
        group.reshard()


@contextlib.contextmanager
def set_aside(model: nn.Module) -> Iterator[None]:
    """Keep the unreduced gradients out of this block, which may put the modules' attributes back as it found them.

    So it must find them as FSDP2 leaves them after a backward pass: sharded, and with all of its hooks.
    """
    _settle(model)
    saved = [(owner, name, getattr(owner, name)) for owner, name in _unreduced(model)]
    drop_unreduced_gradients(model)
    try:
        yield
    finally:
        _settle(model)
        for owner, name, value in saved:
            setattr(owner, name, value)
