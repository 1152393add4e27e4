"""Compact masters: a half weight and an int16 remainder that together are an fp32 number."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_PIECE = 1 << 22  # elements converted at a time, which bounds the fp32 temporaries
_EXPONENT_BITS = 0x7F800000
_SMALLEST_FP16_NORMAL = 2.0**-14
_FP16_GRID = 2.0**-39  # the remainder's unit below that number

_ATTRIBUTE = "_accel_ext_remainder"


class Remainder:
    """The low bits of one compact master. The parameter points to this, and an optimizer's store holds the memory."""

    def __init__(self, bits: Tensor) -> None:
        self.bits = bits
        self.is_restored = False  # it came from an optimizer's state dict, and must outlive loading its half weight

    def move_to(self, buffer: Tensor) -> None:
        self.bits = buffer.copy_(self.bits)

    def restore(self, bits: Tensor) -> "Remainder":
        self.bits.copy_(bits)
        self.is_restored = True
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickled model is a plain half model, as a copied one is. `torch.load` allows this class by default."""
        return OrderedDict, ()


def is_compact(parameter: Tensor) -> bool:
    return isinstance(getattr(parameter, _ATTRIBUTE, None), Remainder)


def remainder_of(parameter: Tensor) -> Remainder:
    return getattr(parameter, _ATTRIBUTE)


def _fp16_binade(value: Tensor) -> Tensor:
    return (value.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp(min=_SMALLEST_FP16_NORMAL)


def split(master: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest `dtype` weight, and the remainder. Exact, but for fp16 below 1.5e-5, where the error is 1e-12.

    It rounds by arithmetic because Inductor drops a cast to half and back.
    """
    if dtype == torch.bfloat16:
        bits = master.view(torch.int32)
        rounded = (bits + 0x8000) & -0x10000
        return rounded.view(torch.float32).to(dtype), (bits - rounded).to(torch.int16)
    master = torch.round(master * (1 / _FP16_GRID)) * _FP16_GRID
    spacing = _fp16_binade(master) * 2.0**-10
    weight = torch.round(master / spacing) * spacing
    return weight.to(dtype), ((master - weight) / (_fp16_binade(weight) * 2.0**-25)).to(torch.int16)


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    wide = weight.float()
    if weight.dtype == torch.float16:
        return wide + remainder.float() * (_fp16_binade(wide) * 2.0**-25)
    # A weight that the user zeroed may keep a negative remainder, which would wrap round to a NaN.
    offset = torch.where(wide == 0, remainder.clamp(min=0), remainder)
    return (wide.view(torch.int32) + offset.to(torch.int32)).view(torch.float32)


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if tensors[0].numel() <= _PIECE:
        yield tensors
    else:
        rows = max(1, _PIECE * len(tensors[0]) // tensors[0].numel())
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _store(master: Tensor, weight: Tensor, remainder: Tensor) -> None:
    for source, weight_piece, remainder_piece in _pieces(master, weight, remainder):
        high, low = split(source.float(), weight.dtype)
        weight_piece.copy_(high)
        remainder_piece.copy_(low)


def make_compact(parameter: Tensor, dtype: torch.dtype) -> None:
    master = parameter.data
    setattr(parameter, _ATTRIBUTE, Remainder(torch.zeros_like(master, dtype=torch.int16)))
    if master.dtype != dtype:
        parameter.data = torch.empty_like(master, dtype=dtype)
        _store(master, parameter.data, remainder_of(parameter).bits)


def master_of(parameter: Tensor) -> Tensor:
    """The fp32 master, on the host: the device has no room for a second copy of the model."""
    master = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
    for target, weight, remainder in _pieces(master, parameter.data, remainder_of(parameter).bits):
        target.copy_(join(weight, remainder.to(weight.device)))
    return master


def widen(parameter: Tensor) -> None:
    """Make it a plain fp32 parameter again."""
    parameter.data, parameter.grad = master_of(parameter).to(parameter.device), None
    delattr(parameter, _ATTRIBUTE)


def load_masters(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook that keeps the low bits of incoming fp32 weights."""
    for name, parameter in module.named_parameters(recurse=False):
        incoming = state.get(prefix + name)
        if not is_compact(parameter) or incoming is None or incoming.shape != parameter.shape:
            continue
        if incoming.dtype != parameter.dtype:
            _store(incoming.detach(), parameter.data, remainder_of(parameter).bits)
            state[prefix + name] = parameter.data
        elif not remainder_of(parameter).is_restored and incoming.data_ptr() != parameter.data_ptr():
            remainder_of(parameter).bits.zero_()
