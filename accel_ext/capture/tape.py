"""The CPU's stand-in for a CUDA graph: a list of ATen calls on fixed memory, replayed without the Python."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .audit import has_subclass, tensors_in
from .backend import Backend, Function
from .inputs import map_tensors


class _View:
    """A tensor that the tape itself makes: a window on the memory in one slot."""

    def __init__(self, slot: int, tensor: Tensor) -> None:
        self.slot = slot
        self._dtype = tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._conjugate = tensor.is_conj()

    def resolve(self, memory: dict[int, Tensor]) -> Tensor:
        base = memory[self.slot]
        if base.dtype != self._dtype or (base.storage_offset(), base.shape, base.stride()) != self._geometry:
            base = torch.empty(0, dtype=self._dtype).set_(base.untyped_storage(), *self._geometry)
        return base.conj() if self._conjugate else base


class _Call(NamedTuple):
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    fills: list[tuple[int, int]]  # position among the output tensors, slot
    draws: tuple[bytes, bytes] | None  # the generator's state before and after
    frees: list[int]


def _resolve(value: Any, memory: dict[int, Tensor]) -> Any:
    if type(value) is _View:
        return value.resolve(memory)
    if isinstance(value, list | tuple):
        return type(value)([_resolve(item, memory) for item in value])
    if isinstance(value, dict):
        return {key: _resolve(item, memory) for key, item in value.items()}
    return value


def _random_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


class _Recorder(_compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.last_use: dict[int, int] = {}
        self._slots: set[int] = set()  # a slot is named after the storage that filled it while recording
        self._pins: list[Any] = []

    def refer(self, tensor: Tensor) -> Any:
        slot = _compat.storage_id(tensor)
        if slot not in self._slots:
            return tensor.data  # this memory, even if the tensor is later pointed elsewhere
        self.last_use[slot] = len(self.calls)
        return _View(slot, tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if has_subclass(types):
            return NotImplemented
        with _compat.no_function_modes():
            inputs = tensors_in(args, kwargs)
            if any(x.layout != torch.strided for x in inputs):
                return func(*args, **kwargs)  # the audit rejects this recording
            if func is torch.ops.aten.lift_fresh.default:  # a literal, which later calls may write to
                self._add(torch.clone, (args[0].clone(),), {}, [args[0]], set(), None)
                return func(*args)
            arguments, keywords = map_tensors(self.refer, (args, kwargs))
            known = set(map(_compat.storage_id, inputs))
            before = _random_state() if torch.Tag.nondeterministic_seeded in func.tags else None
            result = func(*args, **kwargs)
            outputs = [x for x in tensors_in(result) if x.layout == torch.strided]
            # A view needs no replay: each use of it is recorded as a window on its slot.
            reshapes = torch.Tag.inplace_view in func.tags and func.overloadpacket is not torch.ops.aten.resize_
            writes = _compat.written_arguments(func, args, kwargs) and not reshapes
            if writes or not known.issuperset(map(_compat.storage_id, outputs)):
                self._add(func, arguments, keywords, outputs, known, before and (before, _random_state()))
        return result

    def _add(self, operator: Any, args: Any, kwargs: Any, outputs: list[Tensor], known: set[int], draws: Any) -> None:
        fills = []
        for position, output in enumerate(outputs):
            if (slot := _compat.storage_id(output)) not in known:
                self._slots.add(slot)
                self._pins.append(_compat.pin_storage_id(output))
                self.last_use[slot] = len(self.calls)
                fills.append((position, slot))
        self.calls.append(_Call(operator, args, kwargs, fills, draws, []))


class Tape(Backend):
    description = "the CPU tape, which rehearses a CUDA graph's rules and is no faster than eager"
    audits_recording = True

    def record(self, function: Function) -> tuple[Function, Any]:
        first_state = _random_state()
        with _Recorder() as recorder:
            result = function()
        last_state = _random_state()
        calls = recorder.calls
        with _compat.unobserved():
            outputs = map_tensors(recorder.refer, result)
        for slot, index in recorder.last_use.items():
            if index < len(calls):  # the outputs' last use is after the last call
                calls[index].frees.append(slot)

        def replay() -> Any:
            memory: dict[int, Tensor] = {}
            # Activation checkpointing rewinds the generator to repeat a dropout mask. Like a graph's offsets, the
            # states seen while recording name positions in the stream of this replay.
            states = {first_state: torch.get_rng_state()}
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for operator, args, kwargs, fills, draws, frees in calls:
                    if draws:
                        torch.set_rng_state(_state_for(draws[0], states))
                    made = operator(*_resolve(args, memory), **_resolve(kwargs, memory))
                    if draws:
                        states[draws[1]] = torch.get_rng_state()
                    if fills:
                        tensors = [made] if isinstance(made, Tensor) else tensors_in(made)
                        memory.update((slot, tensors[position]) for position, slot in fills)
                    for slot in frees:
                        del memory[slot]
            torch.set_rng_state(_state_for(last_state, states))
            return _resolve(outputs, memory)

        return replay, result


def _state_for(recorded: bytes, states: dict[bytes, Tensor]) -> Tensor:
    """A state that no draw led to was set by `manual_seed`, and is a constant."""
    return states[recorded] if recorded in states else torch.frombuffer(bytearray(recorded), dtype=torch.uint8)
