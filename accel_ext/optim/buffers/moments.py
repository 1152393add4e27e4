"""The formats in which an optimizer's moments are stored. A kernel loads them as fp32, and stores them back."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from accel_ext._private import torch_fsdp

from . import int8
from .flat import MIN_WIDTH, Bucket, FlatLayout

Stored = TypeVar("Stored", Tensor, int8.Blocks)
Entry = dict[str, Tensor]  # some of one parameter's `optimizer.state`


class Moments(ABC, Generic[Stored]):
    """A format. `Stored` is one moment of one bucket, as a kernel gets it."""

    bytes_per_element: ClassVar[float]  # of one moment; Adam has two

    @abstractmethod
    def allocate(self, layout: FlatLayout, bucket: Bucket, name: str) -> tuple[Stored, dict[int, Entry]]:
        """The moment called `name`, zeroed, and by parameter index the views of it that `optimizer.state` shows."""

    @abstractmethod
    def load(self, stored: Stored) -> Tensor:
        """Its values in fp32."""

    @abstractmethod
    def store(self, stored: Stored, value: Tensor, dither: Tensor, live: Tensor) -> None:
        """Keep `value`, which `load` returned and the kernel has changed in place, in the rows that are `live`."""

    def assign(self, entry: Entry, name: str, value: Tensor) -> None:
        """Set one parameter's moment from a floating-point tensor of its shape, on any device."""
        torch_fsdp.local(entry[name]).copy_(torch_fsdp.local(value))

    def at_least(self, second: Tensor, first: Tensor, ratio: Tensor) -> Tensor:
        """The second moment to divide by. Without rounding, it is never below `ratio` times the first's square."""
        return second

    def compiles_to_one_pass(self, device: torch.device) -> bool:
        """Whether a compiled kernel needs no temporary, and so can take a whole bucket at once."""
        return True


class Fp32Moments(Moments[Tensor]):
    """Kernels work on the buffer itself."""

    dtype = torch.float32  # as `optimizer.state` shows it
    bytes_per_element = 4

    def allocate(self, layout: FlatLayout, bucket: Bucket, name: str) -> tuple[Tensor, dict[int, Entry]]:
        buffer, views = layout.allocate(bucket, self.dtype)
        return self.for_kernel(buffer), {index: {name: view} for index, view in views.items()}

    def for_kernel(self, buffer: Tensor) -> Tensor:
        return buffer

    def load(self, stored: Tensor) -> Tensor:
        return stored

    def store(self, stored: Tensor, value: Tensor, dither: Tensor, live: Tensor) -> None:
        pass


class Bf16Moments(Fp32Moments):
    """Kernels get their bits as int16, because Inductor compiles nothing that has bf16 in it before Ampere."""

    dtype = torch.bfloat16
    bytes_per_element = 2

    def for_kernel(self, buffer: Tensor) -> Tensor:
        return buffer.view(torch.int16).data

    def load(self, stored: Tensor) -> Tensor:
        return _from_bf16_bits(stored)

    def store(self, stored: Tensor, value: Tensor, dither: Tensor, live: Tensor) -> None:
        stored.copy_(_to_bf16_bits(value, _noise(dither, value.shape[1], MIN_WIDTH)))


class Int8Moments(Moments[int8.Blocks]):
    """A byte for each value, and a scale for each row. It needs rows of `int8.BLOCK` values."""

    bytes_per_element = 1 + 2 / int8.BLOCK

    def allocate(self, layout: FlatLayout, bucket: Bucket, name: str) -> tuple[int8.Blocks, dict[int, Entry]]:
        codes, views = layout.allocate(bucket, int8.CODE_DTYPES[name])
        scales = torch.zeros(bucket.rows, 1, dtype=torch.bfloat16, device=bucket.device)
        entries = {
            index: {name + int8.CODES: views[index], name + int8.SCALES: scales[first : first + rows].data}
            for index, first, rows in bucket.members
        }
        return int8.Blocks(codes, scales.view(torch.int16).data), entries

    def load(self, stored: int8.Blocks) -> Tensor:
        return int8.decode(stored.codes, _from_bf16_bits(stored.scales))

    def store(self, stored: int8.Blocks, value: Tensor, dither: Tensor, live: Tensor) -> None:
        threshold = (_noise(dither, int8.BLOCK, int8.BLOCK).float() + 0.5) * 2.0**-16
        codes, scales = int8.encode(value, stored.codes.dtype, threshold)
        is_live = live != 0
        stored.codes.copy_(torch.where(is_live, codes, stored.codes))
        stored.scales.copy_(torch.where(is_live, _to_bf16_bits(scales, dither.to(torch.int32)), stored.scales))

    def assign(self, entry: Entry, name: str, value: Tensor) -> None:
        int8.narrow(value, entry[name + int8.CODES], entry[name + int8.SCALES])

    def at_least(self, second: Tensor, first: Tensor, ratio: Tensor) -> Tensor:
        """Bound the second moment from below.

        Small values are coarse, so the first moment may have been rounded far up and the second far down.
        """
        # Never 0: with `eps=0`, a NaN in a row's padding would reach the row's scale.
        return torch.maximum(second, first.square().mul_(ratio)).clamp_(min=torch.finfo(torch.float32).tiny)

    def compiles_to_one_pass(self, device: torch.device) -> bool:
        """Whether this is a GPU.

        Until a row's scale is known, Triton holds its values in registers. The code for a CPU writes them out.
        """
        return device.type == "cuda"


def moments_for(choice: str, is_compact: bool) -> Moments:
    """The format that `PrecisionPolicy.moments` gives to weights with compact masters, or with fp32 ones."""
    if choice == "int8":
        return Int8Moments()
    return Bf16Moments() if is_compact else Fp32Moments()


def _noise(dither: Tensor, width: int, period: int) -> Tensor:
    """16 bits by which to round up or down, so that the mean over steps is exact.

    Rounded to nearest, `0.999 * v` would stay `v`. The noise is a function of the step count and the column, so every
    rank and every resumed run draws the same.
    """
    columns = torch.arange(width, dtype=torch.int32, device=dither.device) % period
    return (dither.to(torch.int32) + columns * (0x10000 // period)) & 0xFFFF


def _from_bf16_bits(bits: Tensor) -> Tensor:
    return (bits.to(torch.int32) << 16).view(torch.float32)


def _to_bf16_bits(value: Tensor, noise: Tensor) -> Tensor:
    return ((value.view(torch.int32) + noise) >> 16).to(torch.int16)
