"""Where gradients accumulate. A set of parameters is a bit mask over their indices."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from accel_ext._private import torch_dynamo, torch_fsdp, torch_ops

from . import kernels
from .flat import FlatLayout

Compile = Callable[[Callable[..., Any]], Callable[..., Any]] | None
_grad_of = attrgetter("grad")
_SKETCH_WIDTH = 16


def compiled(function: Callable[..., Any], compile: Compile) -> Callable[..., Any]:
    return function if compile is None else compile(function)


def mask_of(flags: Sequence[Any]) -> int:
    return int("0" + "".join("1" if flag else "0" for flag in reversed(flags)), 2)


def flags_of(mask: int, count: int) -> list[bool]:
    return [bit == "1" for bit in reversed(format(mask, f"0{count}b"))][:count]


class FlatGradients:
    """Gradients at fixed addresses. `p.grad` shows them only while a window is open, as in a plain loop.

    The buffers need not be cleared between windows. A gradient that a product wrote last time is marked `stale`
    instead, and is then overwritten by its first product, or cleared when anything else wants it.
    """

    def __init__(self, parameters: Sequence[Tensor], block: int | None = None) -> None:
        self.layout = FlatLayout(parameters, block)
        self.parameters = self.layout.parameters
        self.buffers: list[Tensor] = []
        self._padding: list[Tensor] = []  # what is left of each parameter's last row
        views: dict[int, Tensor] = {}
        for bucket in self.layout.buckets:
            buffer, bucket_views = self.layout.allocate(bucket, bucket.dtype)
            self.buffers.append(buffer)
            views |= bucket_views
            for index, first_row, rows in bucket.members:
                own = buffer[first_row : first_row + rows].view(-1)
                if len(unused := own[torch_fsdp.local(self.parameters[index]).numel() :]):
                    self._padding.append(unused)
        self.views = [views[index] for index in range(len(views))]
        self._shards_of_views = list(map(torch_fsdp.local, self.views))
        self.index_of = {parameter: index for index, parameter in enumerate(self.parameters)}
        # A tensor, so that the CPU tape replays each change to it. NumPy reads it faster.
        self._stale_flags = torch.zeros(len(self.views), dtype=torch.bool, device="cpu")
        self._stale = self._stale_flags.numpy()
        self._from_products = np.zeros_like(self._stale)  # in the last micro-batch that ran its Python
        self._has_marks = False
        self.shown = 0
        self._expected: list[Tensor | None] = [None] * len(self.views)
        self._versions: list[int] = []

    def show(self, mask: int) -> None:
        """Make `p.grad` the buffer for these parameters and `None` for the others."""
        flags = flags_of(mask, len(self.views))
        self._expected = [view if flag else None for view, flag in zip(self.views, flags, strict=True)]
        for parameter, gradient in zip(self.parameters, self._expected, strict=True):
            parameter.grad = gradient
        self.shown = mask

    def ready_buffer(self, index: int) -> Tensor:
        """One parameter's gradient, ready to be added to."""
        if self._stale[index]:
            self._stale[index] = False
            self.views[index].data.zero_()
        return self.views[index]

    def take_for_product(self, indices: list[int]) -> bool:
        """Claim these gradients for a product. Returns whether it must overwrite them."""
        all_stale = all(self._stale[index] for index in indices)
        for index in indices:
            if self._stale[index] and not all_stale:
                self.views[index].zero_()
            self._stale[index], self._from_products[index] = False, True
        return all_stale

    def before_forward(self, holds_old: bool = False) -> None:
        """Get ready for a micro-batch. `holds_old` says that the buffers still have the last window's gradients."""
        self._stale[:] = False  # a forward pass that raised has left its marks
        self._has_marks = holds_old and self.were_products
        if holds_old and not self._has_marks:
            self.zero()
        elif holds_old:
            self._stale_flags.copy_(torch.from_numpy(self._from_products.copy()))
            torch_ops.zero_all([view for view, stale in zip(self.views, self._stale, strict=True) if not stale])
        self._from_products[:] = False
        self._versions = list(map(torch_ops.version_of, self._shards_of_views))

    def before_backward(self) -> None:
        self.show(mask_of((~self._stale).tolist()))

    def complete(self, indices: Iterable[int]) -> None:
        """Once backward has finished with these parameters, see that their gradients are in the buffers."""
        for index in indices:
            parameter, view = self.parameters[index], self.views[index]
            if self._expected[index] is None:  # it was stale, so autograd could not add to it
                self.ready_buffer(index)
                if parameter.grad is not None:
                    view.add_(parameter.grad)
            elif parameter.grad is not view:  # a hook replaced it, or the loss function cleared it
                view.zero_() if parameter.grad is None else view.copy_(parameter.grad)
            if parameter.grad is not view:
                parameter.grad = self._expected[index] = view

    def after_backward(self) -> int:
        """The parameters that received a gradient."""
        self.complete(range(len(self.views)))
        self.shown = (1 << len(self.views)) - 1
        if self._has_marks:
            self._stale_flags.zero_()
        versions = map(torch_ops.version_of, self._shards_of_views)
        changes = zip(versions, self._versions, self._from_products.tolist(), strict=True)
        return mask_of([from_product or now != before for now, before, from_product in changes])

    def adopt(self) -> int:
        """Take over whatever the user or a checkpoint left in `p.grad`. Returns the parameters that have one."""
        if not all(map(is_, map(_grad_of, self.parameters), self._expected)):
            self.collect()
        return self.shown

    @torch.no_grad()
    def collect(self) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is None:
                view.zero_()
            elif parameter.grad is not view:
                view.copy_(parameter.grad)
        self.show(mask_of([parameter.grad is not None for parameter in self.parameters]))

    @property
    def were_products(self) -> bool:
        """Whether a product wrote any of them, in the last micro-batch that ran its Python."""
        return bool(self._from_products.any())

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Put back `p.grad`, and all that is known about the buffers apart from their values."""
        saved = self.shown, list(self._expected), self._from_products.copy(), list(map(_grad_of, self.parameters))
        try:
            yield
        finally:
            self.shown, self._expected, self._from_products[:], gradients = saved
            self._stale[:] = False
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient

    @torch.no_grad()
    def sketch(self) -> Tensor:
        """A few fixed random projections of each parameter's gradient, in a row of a matrix on the host.

        They are linear and roughly keep lengths, so the distance between two sketches is that of their gradients.
        """
        sketch = torch.zeros(len(self.views), _SKETCH_WIDTH, dtype=torch.float64, device="cpu")
        for bucket, buffer in zip(self.layout.buckets, self.buffers, strict=True):
            draws = torch.Generator(buffer.device).manual_seed(0)
            signs = torch.empty(sum(buffer.shape), _SKETCH_WIDTH, dtype=torch.int8, device=buffer.device)
            of_rows, of_columns = signs.random_(2, generator=draws).mul_(2).sub_(1).split(list(buffer.shape))
            wide = torch.promote_types(buffer.dtype, torch.float32)
            sums, columns = buffer.new_zeros(sketch.shape, dtype=wide), of_columns.to(wide) / _SKETCH_WIDTH**0.5
            with torch.autocast(buffer.device.type, enabled=False):
                for piece, rows, owners in self.layout.pieces(buffer, of_rows, self.layout.owners(bucket)):
                    sums.index_add_(0, owners, (piece.to(wide) @ columns).mul_(rows))
            sketch += sums.cpu()
        return sketch

    def squares(self, compile: Compile) -> list[Tensor]:
        """Terms that sum to the squared norm."""
        if compile is None:
            return [kernels.squares(*piece) for buffer in self.buffers for piece in self.layout.pieces(buffer)]
        torch_dynamo.mark_rows_dynamic(*self.buffers)
        return [compile(kernels.squares)(buffer) for buffer in self.buffers]

    def multiply(self, factor: Tensor) -> None:
        for buffer in self.buffers:
            buffer.mul_(factor.to(buffer.device))
        torch_ops.zero_all(self._padding)  # no gradient would overwrite a NaN there

    def zero(self) -> None:
        self._stale[:] = False
        for buffer in self.buffers:
            buffer.zero_()


class ShardedGradients(FlatGradients):
    """This process's shards of the gradients, to which FSDP2 adds what it has averaged.

    Parameters that FSDP2 was told to ignore are whole on every process.
    """

    def __init__(self, parameters: Sequence[Tensor], block: int | None = None) -> None:
        super().__init__(parameters, block)
        self.index_of = {}  # The model computes with gathered copies, so nothing may write to these directly.
        self._whole = [view for view in self.views if not torch_fsdp.is_sharded(view)]
        self._shards = max(map(torch_fsdp.shard_count, parameters), default=1)

    def average_the_rest(self) -> None:
        for view in self._whole:
            dist.all_reduce(view)
            view.div_(dist.get_world_size())

    def squares(self, compile: Compile) -> list[Tensor]:
        """The squared norm of the whole gradient. Every process calls this."""
        counted_too_often = [view.float().square().sum() * (1 / self._shards - 1) for view in self._whole]
        if not (terms := super().squares(compile)):
            return []
        device = PartialState().device  # FSDP2 may keep the shards on the host.
        dist.all_reduce(total := torch.stack([term.to(device) for term in (*terms, *counted_too_often)]).sum())
        return [total * (self._shards / dist.get_world_size())]
