"""Compact masters: a half weight and an int16 remainder that together are an fp32 number."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import cpython, torch_fsdp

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
        self.last_given: Callable[[], Any] = type(None)  # a weak reference to the master in a state dict

    def move_to(self, buffer: Tensor) -> None:
        torch_fsdp.local(buffer).copy_(torch_fsdp.local(self.bits))
        self.bits = buffer

    def restore(self, bits: Tensor) -> "Remainder":
        torch_fsdp.local(self.bits).copy_(torch_fsdp.local(bits))
        self.is_restored = True
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """For a subclass of the user's, which pickles its attributes. `torch.load` allows this class by default."""
        return OrderedDict, ()


class CompactParameter(nn.Parameter):
    """The half weight of a compact master. A copy of it, or a pickle, is the whole master in fp32."""

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        copy = MasterCopy.of(master_of(self, self.device), self.requires_grad, weakref.ref(self))
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(master_of(self), self.requires_grad).__reduce_ex__(protocol)

    def detach(self) -> Tensor:
        """Return the master.

        `AveragedModel` reads a weight in this way, and has no hook through which it could be given the master.
        """
        if not torch.compiler.is_compiling() and cpython.calling_module() == "torch.optim.swa_utils":
            return master_of(self, self.device)
        return Tensor.detach(self)


def _reading_the_master(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(self: "MasterCopy", other: Any, *args: Any, **kwargs: Any) -> Tensor:
        source = self.source()
        if source is not None and is_compact(source) and isinstance(other, Tensor) and other.device == source.device:
            other = master_of(source, source.device) if other.is_set_to(source) else other
        return method(self, other, *args, **kwargs)

    return call


class MasterCopy(nn.Parameter):
    """A copy of a compact master. A moving average that is kept in it reads the master, and not the half weight."""

    source: Callable[[], Tensor | None] = type(None)  # a weak reference to the half weight
    add_, copy_, lerp_ = (_reading_the_master(getattr(Tensor, name)) for name in ("add_", "copy_", "lerp_"))

    @classmethod
    def of(cls, values: Tensor, requires_grad: bool, source: Callable[[], Tensor | None]) -> "MasterCopy":
        result = cls(values, requires_grad)
        result.source = source
        return result

    @property
    def data(self) -> Tensor:
        return _MasterCopyData.of(Tensor.detach(self), False, self.source)

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(Tensor.detach(self), self.requires_grad).__reduce_ex__(protocol)


class _MasterCopyData(MasterCopy):
    def detach(self) -> Tensor:
        """`nn.Parameter(x)` asks that `x.detach()` have the type of `x`."""
        return self.data


def forget(parameter: Tensor) -> None:
    """Make it a parameter like any other, with the values that it shows."""
    if type(parameter) in (CompactParameter, MasterCopy, _MasterCopyData):
        parameter.__class__ = nn.Parameter
        vars(parameter).pop("source", None)
    vars(parameter).pop(_ATTRIBUTE, None)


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
    tensors = tuple(map(torch_fsdp.local, tensors))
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
    if type(parameter) is nn.Parameter:
        parameter.__class__ = CompactParameter
    setattr(parameter, _ATTRIBUTE, Remainder(torch.zeros_like(master, dtype=torch.int16)))
    if master.dtype != dtype:
        torch_fsdp.set_data(parameter, torch.empty_like(master, dtype=dtype))
        _store(master, parameter.data, remainder_of(parameter).bits)


def master_of(parameter: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """The fp32 master, by default on the host: the device has no room for a second copy of the model."""
    master = torch_fsdp.like(
        parameter, torch.empty(torch_fsdp.local(parameter).shape, dtype=torch.float32, device=device)
    )
    for target, weight, remainder in _pieces(master, parameter.data, remainder_of(parameter).bits):
        target.copy_(join(weight, remainder.to(weight.device)))
    return master


def widen(parameter: Tensor) -> None:
    """Make it a plain fp32 parameter again."""
    parameter.data, parameter.grad = master_of(parameter).to(parameter.device), None
    forget(parameter)


def _address(tensor: Tensor) -> int:
    return torch_fsdp.local(tensor).data_ptr()


def load_masters(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook that keeps the low bits of incoming fp32 weights."""
    for name, parameter in module.named_parameters(recurse=False):
        incoming = state.get(prefix + name)
        if not is_compact(parameter) or incoming is None or incoming.shape != parameter.shape:
            continue
        if incoming.dtype != parameter.dtype:
            _store(incoming.detach(), parameter.data, remainder_of(parameter).bits)
            state[prefix + name] = parameter.data
        elif not remainder_of(parameter).is_restored and _address(incoming) != _address(parameter):
            remainder_of(parameter).bits.zero_()
