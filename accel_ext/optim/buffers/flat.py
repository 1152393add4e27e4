"""Many tensors as rows of a few flat buffers, so that an update's cost does not depend on how many there are."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import torch_fsdp, torch_nn, torch_ops

MIN_WIDTH = 16
_WIDTHS = (1024, 512, 256, 128, 64, 32)
_MAX_PADDING = 0.001
_BUCKET_LIMITS = (1 << 20, 1 << 26)  # elements; a larger tensor gets a bucket of its own


@dataclass
class Bucket:
    """The parameters that share one flat buffer."""

    dtype: torch.dtype
    device: torch.device
    rows: int = 0
    members: list[tuple[int, int, int]] = field(default_factory=list)  # parameter index, first row, row count


class FlatLayout:
    """Each parameter fills whole rows of a `[rows, width]` bucket, so a row has one set of hyperparameters.

    `block` fixes the width, for moments that have a scale for each row. Of a sharded parameter, the buffers hold this
    process's shard.
    """

    def __init__(self, parameters: Sequence[Tensor], block: int | None = None) -> None:
        self.parameters = list(parameters)
        sizes = list(map(torch_fsdp.room_for, parameters))
        self.size = sum(sizes)
        widths = (w for w in _WIDTHS if sum(-n % w for n in sizes) <= _MAX_PADDING * self.size)
        self.width, self._has_blocks = block or next(widths, MIN_WIDTH), block is not None
        # Filling a bucket holds its tensors twice for a moment, so no bucket is a large share of the model.
        limit = min(max(self.size // 8, _BUCKET_LIMITS[0]), _BUCKET_LIMITS[1]) // self.width
        self.buckets: list[Bucket] = []
        open_buckets: dict[tuple[torch.dtype, torch.device], Bucket] = {}
        for index, parameter in enumerate(parameters):
            rows = -(-sizes[index] // self.width)
            kind = (parameter.dtype, parameter.device)
            if kind not in open_buckets or open_buckets[kind].rows + rows > limit:
                open_buckets[kind] = Bucket(*kind)
                self.buckets.append(open_buckets[kind])
            bucket = open_buckets[kind]
            bucket.members.append((index, bucket.rows, rows))
            bucket.rows += rows

    def allocate(self, bucket: Bucket, dtype: torch.dtype) -> tuple[Tensor, dict[int, Tensor]]:
        """A zeroed buffer, and by parameter index a view of it with the parameter's shape and memory format."""
        buffer = torch.zeros(bucket.rows, self.width, dtype=dtype, device=bucket.device)
        views = {}
        for index, first_row, _ in bucket.members:
            shard = torch_fsdp.local(parameter := self.parameters[index])
            strides = torch.empty_like(shard, device="meta").stride()
            # `.data` gives each view a version counter of its own, which tells whether backward wrote to it.
            views[index] = torch_fsdp.like(
                parameter, buffer.as_strided(shard.shape, strides, first_row * self.width).data
            )
        return buffer, views

    def owners(self, bucket: Bucket) -> Tensor:
        """For each row, the index of its parameter."""
        indices, _, counts = torch.tensor(bucket.members, dtype=torch.int32, device="cpu").unbind(1)
        return indices.repeat_interleave(counts).to(bucket.device)

    def pieces(self, *buffers: Any) -> Iterator[tuple[Any, ...]]:
        """Matching slices of one bucket's buffers, small enough that uncompiled temporaries stay in cache."""
        elements = 1 << (18 if buffers[0].device.type == "cpu" else 24)
        if buffers[0].element_size() == 2 or self._has_blocks:  # either was chosen for want of memory
            elements = min(elements, max(self.size // 128, 1 << 14))
        rows = elements // self.width
        for start in range(0, len(buffers[0]), rows):
            yield tuple(None if buffer is None else buffer[start : start + rows] for buffer in buffers)


def is_followed_by(first: Tensor, second: Tensor) -> bool:
    """Whether the second matrix goes on in memory where the first ends, with rows of the same kind."""
    return (
        first.data_ptr() + first.nbytes == second.data_ptr()
        and torch_ops.storage_id(first) == torch_ops.storage_id(second)
        and (first.shape[1], first.dtype) == (second.shape[1], second.dtype)
        and first.is_contiguous()
        and second.is_contiguous()
    )


def as_one_matrix(matrices: Sequence[Tensor]) -> Tensor | None:
    """A view of them stacked, if they lie so in memory."""
    if len(matrices) == 1:
        return matrices[0]
    if not all(map(is_followed_by, matrices, matrices[1:])):
        return None
    width = matrices[0].shape[1]
    return matrices[0].data.as_strided((sum(matrix.shape[0] for matrix in matrices), width), (width, 1))


def standalone(tensor: Tensor) -> Tensor:
    """The same memory under a storage object of its own. Savers drop or refuse tensors that share a storage."""
    if torch_fsdp.is_sharded(tensor) and not isinstance(tensor, nn.Parameter):
        return torch_fsdp.like(tensor, standalone(torch_fsdp.local(tensor)))
    if type(tensor) is not Tensor or tensor.is_sparse or tensor.is_quantized or not torch_ops.has_values(tensor):
        return tensor
    if tensor.numel() == 0 or tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return torch.from_dlpack(tensor.detach())


def hide_shared_storage(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A `state_dict` hook for modules whose weights live in a bucket."""
    for name, _parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if prefix + name in state:
            state[prefix + name] = standalone(state[prefix + name])


def hide_shared_storage_of(weights: set[Tensor], modules: Iterable[nn.Module]) -> None:
    """Give that hook to each module that owns one of these weights."""
    for module in modules:
        owns_one = not weights.isdisjoint(module.parameters(recurse=False))
        if owns_one and not torch_nn.has_state_dict_hook(module, hide_shared_storage):
            module.register_state_dict_post_hook(hide_shared_storage)


def shared_addresses(tensors: Iterable[Tensor], models: Iterable[nn.Module]) -> set[int]:
    """Where two or more of these tensors and the models' own begin. Moving one of those would separate them."""
    tensors = {*tensors, *(tensor for model in models for tensor in (*model.parameters(), *model.buffers()))}
    counts = Counter(tensor.data_ptr() for tensor in tensors if tensor.numel() and not tensor.is_sparse)
    return {address for address, count in counts.items() if count > 1}
