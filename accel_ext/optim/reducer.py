"""How the processes agree on an update. With one process it is an object that has nothing to send."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accel_ext._private import torch_fsdp, torch_nn
from accel_ext._transfer import upload
from accel_ext.fast_paths import FastPath
from accel_ext.precision import layout

from .buffers.gradients import FlatGradients, ShardedGradients, flags_of, mask_of
from .store import Store

_VOTES = len(FastPath)


class GradientBucket(NamedTuple):
    """What one all-reduce sums."""

    gradients: FlatGradients
    buffer: Tensor
    indices: list[int]  # of its parameters


class Reducer:
    """For one process."""

    processes = 1
    averaged_over = 1  # the number of processes by which the reduced gradients have already been divided
    is_sharded = False
    host_group: Any = None
    description = ""
    may_start_early = False  # set while a micro-batch runs that an update follows at once

    def __init__(self, device: torch.device) -> None:
        # The window's weight, whether each parameter has a gradient, and the votes. One all-reduce serves all.
        self._tally = torch.zeros(1, dtype=torch.float32, device=device)
        self._uploaded: tuple[list[int], list[int]] | None = None
        # Flags that travel with each update, and those of them that any process had set at the last one that was read.
        self.votes: list[bool] = []
        self.agreed: list[bool] = []

    def before_micro_batch(self, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """Run the micro-batch inside what this returns."""
        return contextlib.nullcontext()

    def maximum(self, value: Tensor) -> None:
        """Replace it by the largest on any process."""

    def buckets(self, stores: Sequence[Store]) -> list[GradientBucket]:
        """Those that `start` can start, in the order in which every process does."""
        return []

    def start(self, stores: Sequence[Store], count: int) -> None:
        """The first `count` buckets hold this micro-batch's gradients."""

    def finish_started(self) -> list[Tensor]:
        """Wait for the all-reduces that have begun, and return their buffers."""
        return []

    def abandon(self) -> None:
        """Forget the window, which is being discarded."""

    def restart(self) -> None:
        """Drop the gradients that wait outside the buffers."""

    def set_aside(self) -> contextlib.AbstractContextManager[None]:
        """Keep those gradients out of a backward pass that runs inside what this returns."""
        return contextlib.nullcontext()

    def first_to_want_a_check(self, wants: bool) -> int | None:
        """Of the processes that must check together, the first that wants to. All of them call this."""
        return 0 if wants else None

    def measured_together(self, values: Tensor) -> Tensor:
        """The mean of what those processes have measured."""
        return values

    def reduce(self, stores: Sequence[Store], total: Tensor, touched: list[int]) -> tuple[Tensor, Tensor]:
        """Sum the gradients. Returns the sum of the weights, and for each parameter whether it has a gradient."""
        counts = [len(store.parameters) for store in stores]
        if self._uploaded != (touched, counts):
            flags = [flag for mask, count in zip(touched, counts, strict=True) for flag in flags_of(mask, count)]
            flags += [*self.votes, *[False] * (_VOTES - len(self.votes))]
            if len(self._tally) != 1 + len(flags):
                self._tally = self._tally.new_zeros(1 + len(flags))
            self._has_gradient = self._tally[1:-_VOTES]
            upload(self._tally[1:], torch.tensor(flags, dtype=torch.float32, device="cpu"))
            self._uploaded = touched, counts
        return total, self._has_gradient

    def with_flags(self, status: Tensor) -> Tensor:
        """`status`, followed by what the host must read to know who has a gradient."""
        return status

    def touched_anywhere(self, stores: Sequence[Store], touched: list[int], flags: list[float]) -> list[int]:
        return touched

    def count_votes(self, flags: list[float]) -> None:
        """Find which votes any process has set. `flags` are what `with_flags` added."""

    def after_update(self) -> None:
        pass


class AllReducer(Reducer):
    """Every process has the whole model. The step runs it without its DDP wrapper, and sums the buffers itself."""

    def __init__(self, accelerator: Accelerator, model: nn.Module, ddp: DistributedDataParallel | None) -> None:
        super().__init__(accelerator.device)
        self._model, self._started = model, list[Any]()
        self._buckets: tuple[list[int], list[GradientBucket]] = [], []
        self._is_out_of_step = False
        self._accelerator, self._ddp, self.processes = accelerator, ddp, accelerator.num_processes
        self.description = "one all-reduce of the gradients per update, begun in backward, without DDP's hooks"

    def before_micro_batch(self, is_last: bool) -> contextlib.AbstractContextManager[None]:
        if self._is_out_of_step:
            raise RuntimeError(
                "An earlier error came in the middle of backward, after some gradients had been sent to the other "
                "processes. They cannot be taken back, so resume from a checkpoint."
            )
        if self._ddp is not None:
            torch_nn.release_ddp_reducer(self._ddp, self._accelerator.ddp_handler)
        return contextlib.nullcontext()

    def maximum(self, value: Tensor) -> None:
        dist.all_reduce(value, dist.ReduceOp.MAX)

    def buckets(self, stores: Sequence[Store]) -> list[GradientBucket]:
        """List the buckets in the order of backward.

        Backward goes through a model from its end, so a bucket is finished when its first parameter is.
        """
        if (builds := [store.builds for store in stores]) != self._buckets[0]:
            places: dict[Tensor, int] = {parameter: place for place, parameter in enumerate(self._model.parameters())}
            buckets = [
                GradientBucket(gradients, buffer, [index for index, _, _ in bucket.members])
                for gradients in (store.gradients for store in stores)
                for bucket, buffer in zip(gradients.layout.buckets, gradients.buffers, strict=True)
            ]
            buckets.sort(key=lambda b: -min(places.get(b.gradients.parameters[index], -1) for index in b.indices))
            self._buckets = builds, buckets
        return self._buckets[1]

    def start(self, stores: Sequence[Store], count: int) -> None:
        if self.may_start_early:
            self._start(self.buckets(stores)[:count])

    def _start(self, buckets: list[GradientBucket]) -> None:
        for bucket in buckets[len(self._started) :]:
            self._started.append(dist.all_reduce(bucket.buffer, async_op=True))

    def finish_started(self) -> list[Tensor]:
        for work in self._started:
            work.wait()
        return [bucket.buffer for bucket in self._buckets[1][: len(self._started)]]

    def abandon(self) -> None:
        self._is_out_of_step |= bool(self._started)

    def reduce(self, stores: Sequence[Store], total: Tensor, touched: list[int]) -> tuple[Tensor, Tensor]:
        self._start(self.buckets(stores))
        _, has_gradient = super().reduce(stores, total, touched)
        self._tally[0], self._uploaded = total, None
        dist.all_reduce(self._tally)
        while self._started:
            self._started.pop().wait()
        for store in stores:
            if isinstance(store.gradients, ShardedGradients):
                store.gradients.average_the_rest()
        return self._tally[0], has_gradient

    def with_flags(self, status: Tensor) -> Tensor:
        return torch.cat([status, self._tally[1:]])

    def count_votes(self, flags: list[float]) -> None:
        self.agreed = [count > 0 for count in flags[len(self._has_gradient) :][: len(self.votes)]]

    def touched_anywhere(self, stores: Sequence[Store], touched: list[int], flags: list[float]) -> list[int]:
        remaining = iter(flags)
        return [mask_of(list(islice(remaining, len(store.parameters)))) for store in stores]

    def after_update(self) -> None:
        if self._ddp is not None:
            torch_nn.broadcast_ddp_buffers(self._ddp)


class ShardedReducer(AllReducer):
    """FSDP2 averages the gradients itself, during backward."""

    is_sharded = True

    def __init__(self, accelerator: Accelerator, model: nn.Module) -> None:
        super().__init__(accelerator, model, None)
        self.host_group = dist.new_group(backend="gloo")  # so that asking the others never waits for a GPU
        self._turn = 0
        capacity = torch.tensor(layout.card_memory(accelerator.device) or psutil.virtual_memory().total)
        dist.all_reduce(capacity, dist.ReduceOp.MIN, self.host_group)
        weights = list(model.parameters())
        trained = sum(p.numel() for p in weights if p.requires_grad)
        state = sum(torch_fsdp.room_for(p) * p.element_size() * (4 if p.requires_grad else 1) for p in weights)
        self._reduces_once = layout.has_room_for_whole_gradients(trained, state, int(capacity))
        when = "once in each window" if self._reduces_once else "after each micro-batch, to save memory"
        self.averaged_over, self.description = self.processes, f"FSDP2 reduces the gradients {when}"

    @contextlib.contextmanager
    def before_micro_batch(self, is_last: bool) -> Iterator[None]:
        model: Any = self._model
        if is_last or self._accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False):
            yield
            return
        # With hybrid sharding, what goes between the machines waits for the window's end in any case.
        (model.set_requires_gradient_sync if self._reduces_once else model.set_requires_all_reduce)(False)
        try:
            yield
        finally:
            model.set_requires_gradient_sync(True)

    def buckets(self, stores: Sequence[Store]) -> list[GradientBucket]:
        return []

    def first_to_want_a_check(self, wants: bool) -> int | None:
        """They take turns, as one process's batches may show nothing."""
        first = torch.tensor((dist.get_rank() - self._turn) % self.processes if wants else self.processes)
        dist.all_reduce(first, dist.ReduceOp.MIN, self.host_group)
        if first == self.processes:
            return None
        self._turn += int(first) + 1
        return (self._turn - 1) % self.processes

    def measured_together(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self.host_group)
        return values / self.processes

    def set_aside(self) -> contextlib.AbstractContextManager[None]:
        return torch_fsdp.set_aside(self._model)

    def restart(self) -> None:
        torch_fsdp.drop_unreduced_gradients(self._model)


def reducer_for(accelerator: Accelerator, model: nn.Module, ddp: DistributedDataParallel | None) -> Reducer:
    if accelerator.is_fsdp2:
        return ShardedReducer(accelerator, model)
    has_peers = accelerator.num_processes > 1 or ddp is not None
    return AllReducer(accelerator, model, ddp) if has_peers else Reducer(accelerator.device)
