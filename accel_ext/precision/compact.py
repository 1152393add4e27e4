"""Compact masters: a half weight and an int16 remainder that together are an fp32 number."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_PIECE = 1 << 22  # elements converted at a time, which bounds the fp32 temporaries
_EXPONENT_BITS = 0x7F800000
_SMALLEST_FP16_NORMAL = 2.0**-14
_FP16_GRID = 2.0**-39  # the remainder's unit below that number

# Keyed by parameter and kept outside it, so that a copied or pickled model is a plain half model.
remainders: WeakIdKeyDictionary = WeakIdKeyDictionary()
# Parameters whose remainder came from an optimizer's state dict and must outlive loading their half weight.
restored_remainders: WeakIdKeyDictionary = WeakIdKeyDictionary()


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
    remainders[parameter] = torch.zeros_like(master, dtype=torch.int16)
    if master.dtype != dtype:
        parameter.data = torch.empty_like(master, dtype=dtype)
        _store(master, parameter.data, remainders[parameter])


def master_of(parameter: Tensor) -> Tensor:
    """The fp32 master, on the host: the device has no room for a second copy of the model."""
    master = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
    for target, weight, remainder in _pieces(master, parameter.data, remainders[parameter]):
        target.copy_(join(weight, remainder.to(weight.device)))
    return master


def load_masters(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook that keeps the low bits of incoming fp32 weights."""
    for name, parameter in module.named_parameters(recurse=False):
        incoming = state.get(prefix + name)
        if parameter not in remainders or incoming is None or incoming.shape != parameter.shape:
            continue
        if incoming.dtype != parameter.dtype:
            _store(incoming.detach(), parameter.data, remainders[parameter])
            state[prefix + name] = parameter.data
        elif parameter not in restored_remainders and incoming.data_ptr() != parameter.data_ptr():
            remainders[parameter].zero_()
