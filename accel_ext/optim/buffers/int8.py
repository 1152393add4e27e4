"""The 8-bit code of Adam's moments. A value is `scale * (code / top) ** power`, where a block shares one scale.

The first moment has signed codes and a power of 2. The second has unsigned codes and a power of 4, so that its square
root has the same spacing. With a power of 1, most of a block would round to zero.

A block's largest value has the top code, and its scale is a bf16 number. Neighbouring codes differ by four times the
most that bf16 rounds away. So the values, written out in bf16, give back the very same codes and scales.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from accel_ext._private import torch_fsdp

BLOCK = 64
CODE_DTYPES = {"exp_avg": torch.int8, "exp_avg_sq": torch.uint8}
CODES, SCALES = "_codes", "_scales"  # after a moment's name, they make its keys in `optimizer.state`

_SMALLEST_SCALE = 2.0**-90  # with it, every code still stands for a normal number
_PIECE = BLOCK << 12  # values converted at a time, which bounds the fp32 temporaries


@dataclass(frozen=True)
class Blocks:
    """One moment of a bucket: `[rows, BLOCK]` codes, and `[rows, 1]` bf16 scales as int16."""

    codes: Tensor
    scales: Tensor

    def __getitem__(self, rows: slice) -> "Blocks":
        return Blocks(self.codes[rows], self.scales[rows])


def _top(dtype: torch.dtype) -> float:
    return 127.0 if dtype == torch.int8 else 255.0


def _top_power(dtype: torch.dtype) -> float:
    return _top(dtype) ** (2 if dtype == torch.int8 else 4)


def _power(code: Tensor, dtype: torch.dtype) -> Tensor:
    return code.abs().mul_(code) if dtype == torch.int8 else code.square().square_()


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    return _power(codes.float(), codes.dtype).mul_(scales * (1 / _top_power(codes.dtype)))


def encode(value: Tensor, dtype: torch.dtype, threshold: Tensor | float) -> tuple[Tensor, Tensor]:
    """Codes, and fp32 scales. A value is rounded up if it is over `threshold` of the way to the next code's."""
    size = value.abs()
    scales = size.amax(dim=1, keepdim=True).clamp_(min=_SMALLEST_SCALE)
    wanted = size * (_top_power(dtype) / scales)
    code = (wanted.sqrt() if dtype == torch.int8 else wanted.sqrt().sqrt_()).floor_()
    code += wanted > _power(code, dtype).lerp_(_power(code + 1, dtype), threshold)
    code = code.clamp_(max=_top(dtype)).masked_fill_(size >= scales, _top(dtype))
    # A second moment is a divisor, so only zero becomes zero.
    code = code.copysign_(value) if dtype == torch.int8 else torch.maximum(code, (size > 0).float())
    return code.to(dtype), scales


def _pieces(value: Tensor, codes: Tensor, scales: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield matching pieces of the three. Blocks follow the order of the codes in memory, which is the parameter's."""
    value, codes = torch_fsdp.local(value), torch_fsdp.local(codes)
    scales = scales[: -(-codes.numel() // BLOCK)]  # A short shard leaves some unused.
    order = sorted(range(codes.ndim), key=codes.stride, reverse=True)
    flat = (tensor.permute(order).reshape(-1).split(_PIECE) for tensor in (value, codes))
    return zip(*flat, scales.split(_PIECE // BLOCK), strict=True) if len(scales) else iter(())


def _as_blocks(flat: Tensor) -> Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def narrow(value: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Write the nearest codes for one parameter's moment."""
    if value.shape != codes.shape:
        raise ValueError(f"A moment of shape {tuple(value.shape)} is given for a parameter of {tuple(codes.shape)}.")
    for source, codes_piece, scales_piece in _pieces(value, codes, scales):
        new_codes, new_scales = encode(_as_blocks(source.to(codes.device).float()), codes.dtype, 0.5)
        codes_piece.copy_(new_codes.view(-1)[: len(source)])
        scales_piece.copy_(new_scales)


def widen(state: Mapping[str, Tensor], name: str) -> Tensor:
    """One parameter's moment in bf16, on the host: the device has no room for it."""
    codes, scales = state[name + CODES].to(CODE_DTYPES[name]), state[name + SCALES]  # torch may have made them floats
    value = torch_fsdp.like(codes, torch.empty_like(torch_fsdp.local(codes), dtype=torch.bfloat16, device="cpu"))
    for target, codes_piece, scales_piece in _pieces(value, codes, scales):
        target.copy_(decode(_as_blocks(codes_piece), scales_piece.float()).view(-1)[: len(target)])
    return value


def widened(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One parameter's `optimizer.state` as torch's Adam has it. A moment that was set by its own name is the newer."""
    coded = [name for name in CODE_DTYPES if name + CODES in state]
    keys = {name + suffix for name in coded for suffix in (CODES, SCALES)}
    moments = {name: widen(state, name) for name in coded if name not in state}
    return {key: value for key, value in state.items() if key not in keys} | moments
