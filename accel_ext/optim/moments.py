"""The formats in which an optimizer's moments are stored. A kernel loads them as fp32, and stores them back."""

import torch
from torch import Tensor

from .flat import MIN_WIDTH


class Fp32Moments:
    """Kernels work on the buffer itself."""

    dtype = torch.float32  # as `optimizer.state` shows it

    def for_kernel(self, buffer: Tensor) -> Tensor:
        return buffer

    def load(self, stored: Tensor) -> Tensor:
        return stored

    def store(self, stored: Tensor, value: Tensor, dither: Tensor) -> None:
        pass


class Bf16Moments(Fp32Moments):
    """Kernels get their bits as int16, because Inductor compiles nothing that has bf16 in it before Ampere."""

    dtype = torch.bfloat16

    def for_kernel(self, buffer: Tensor) -> Tensor:
        return buffer.view(torch.int16).data

    def load(self, stored: Tensor) -> Tensor:
        return (stored.to(torch.int32) << 16).view(torch.float32)

    def store(self, stored: Tensor, value: Tensor, dither: Tensor) -> None:
        """Round up or down, so that the mean over steps is exact. Rounded to nearest, `0.999 * v` would stay `v`.

        The noise is a function of the step count and the column, so every rank and every resumed run draws the same.
        """
        columns = torch.arange(value.shape[1], dtype=torch.int32, device=value.device) % MIN_WIDTH
        noise = (dither.to(torch.int32) + columns * (0x10000 // MIN_WIDTH)) & 0xFFFF
        stored.copy_(((value.view(torch.int32) + noise) >> 16).to(torch.int16))


Moments = Fp32Moments | Bf16Moments
