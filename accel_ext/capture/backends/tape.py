"""The CPU's stand-in for a CUDA graph: a list of ATen calls on fixed memory, replayed without the Python."""

import functools
import weakref
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_ext._private import torch_ops
from accel_ext._swap import swapped
from accel_ext.capture.audit.hazards import has_subclass, tensors_in
from accel_ext.capture.inputs import map_tensors

from .base import Backend, Function

Memory = dict[int, Tensor]
Fetch = Callable[[Memory], Any]


class _Made(NamedTuple):
    """A tensor that the tape itself makes, and the way to find it in the memory of a replay."""

    fetch: Fetch


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.is_conj(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _window(slot: int, tensor: Tensor, filled_as: tuple[Any, ...] | None) -> Fetch:
    """Return a function that finds `tensor` in a replay's memory.

    `filled_as` is the geometry of the tensor that the slot holds, if it is known.
    """
    dtype, conjugate, offset, shape, strides = geometry = _geometry(tensor)
    if geometry == filled_as:
        return itemgetter(slot)
    if filled_as is not None and geometry[:2] == filled_as[:2]:
        return lambda memory: memory[slot].as_strided(shape, strides, offset)

    def reinterpreted(memory: Memory) -> Tensor:
        view = torch.empty(0, dtype=dtype).set_(memory[slot].untyped_storage(), offset, shape, strides)
        return view.conj() if conjugate else view

    return reinterpreted


def _fetcher(value: Any) -> Fetch:
    """Build `value` anew for each replay, with that replay's tensors in it."""
    if type(value) is _Made:
        return value.fetch
    if isinstance(value, list | tuple):
        kind, parts = type(value), list(map(_fetcher, value))
        return lambda memory: kind([part(memory) for part in parts])
    if isinstance(value, dict):
        fields = {key: _fetcher(item) for key, item in value.items()}
        return lambda memory: {key: part(memory) for key, part in fields.items()}
    return lambda memory: value


class _Call(NamedTuple):
    operator: Any
    args: Fetch
    fills: list[tuple[int, int]]  # position among the output tensors, slot
    draws: tuple[bytes, bytes] | None  # the generator's state before and after
    frees: list[int]  # slots that no later call reads


def _random_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _call(operator: Any, kwargs: dict[str, Any], *args: Any) -> Any:
    return operator(*args, **kwargs)


class _Recorder(torch_ops.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.last_use: dict[int, int] = {}
        self._slot_of = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # weak for the audit's reason
        self._filled_as: list[tuple[Any, ...] | None] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def refer(self, tensor: Tensor) -> Any:
        if (slot := self._slot_of.get(tensor.untyped_storage())) is None:
            return tensor.data  # this memory, even if the tensor is later pointed elsewhere
        self.last_use[slot] = len(self.calls)
        return _Made(_window(slot, tensor, self._filled_as[slot]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if has_subclass(types):
            return NotImplemented
        with torch_ops.no_function_modes():
            if torch_ops.is_compiled_call(func):
                return self._opaque(*args)
            if torch_ops.is_random_state_call(func):  # from a checkpointed block, compiled by aot_eager
                return self._opaque(functools.partial(_call, func), kwargs, *args)
            inputs = tensors_in(args, kwargs)
            if not torch_ops.is_operator(func) or any(x.layout != torch.strided for x in inputs):
                return func(*args, **kwargs)  # the audit rejects this recording
            if func is torch.ops.aten.lift_fresh.default:  # a literal, which later calls may write to
                self._add(torch.clone, (args[0].clone(),), [args[0]], set(), None)
                return func(*args)
            arguments = map_tensors(self.refer, (kwargs, *args) if kwargs else args)
            known = set(map(torch_ops.storage_id, inputs))
            before = _random_state() if torch.Tag.nondeterministic_seeded in func.tags else None
            geometries = list(map(_geometry, inputs))
            result = func(*args, **kwargs)
            outputs = [x for x in tensors_in(result) if x.layout == torch.strided]
            # A view needs no replay: each use of it is recorded as a window on its slot.
            reshapes = torch.Tag.inplace_view in func.tags and func.overloadpacket is not torch.ops.aten.resize_
            writes = torch_ops.written_arguments(func, args, kwargs) and not reshapes
            if writes or not known.issuperset(map(torch_ops.storage_id, outputs)):
                operator = functools.partial(_call, func) if kwargs else func
                self._add(operator, arguments, outputs, known, before and (before, _random_state()))
                for tensor, geometry in zip(inputs, geometries, strict=True):
                    if _geometry(tensor) != geometry and tensor.untyped_storage() in self._slot_of:  # it was resized
                        self._filled_as[self._slot_of[tensor.untyped_storage()]] = None
        return result

    def _opaque(self, function: Callable[..., Any], *args: Any) -> Any:
        """A call that is replayed whole. A compiled graph empties its list of inputs as it runs."""
        arguments = map_tensors(self.refer, args)
        known = set(map(torch_ops.storage_id, tensors_in(args)))
        before = _random_state()
        result = function(*args)
        after = _random_state()
        self._add(function, arguments, tensors_in(result), known, (before, after) if before != after else None)
        return result

    def _add(self, operator: Any, args: Any, outputs: list[Tensor], known: set[int], draws: Any) -> None:
        fills = []
        for position, output in enumerate(outputs):
            if torch_ops.storage_id(output) not in known:
                slot = self._slot_of[output.untyped_storage()] = len(self._filled_as)
                self._filled_as.append(_geometry(output))
                fills.append((position, slot))
        self.calls.append(_Call(operator, _fetcher(args), fills, draws, []))


class Tape(Backend):
    """The backend for a CPU."""

    description = "the CPU tape, which keeps a CUDA graph's rules"

    _calls: list[_Call] | None = None  # of the recording that is under way

    def pause(self, callback: Callable[[], None]) -> None:
        if self._calls is not None:
            self._calls.append(_Call(callback, lambda memory: (), [], None, []))

    def record(self, function: Function) -> tuple[Function, Any]:
        first_state = _random_state()
        with _Recorder() as recorder, swapped([(self, "_calls", recorder.calls)]):
            result = function()
        last_state = _random_state()
        calls = recorder.calls
        with torch_ops.unobserved():
            outputs = _fetcher(map_tensors(recorder.refer, result))
        for slot, index in recorder.last_use.items():
            if index < len(calls):  # the outputs' last use is after the last call
                calls[index].frees.append(slot)
        for call in calls:
            call.fills[:] = [(position, slot) for position, slot in call.fills if slot in recorder.last_use]

        def replay() -> Any:
            memory: Memory = {}
            # Activation checkpointing rewinds the generator to repeat a dropout mask. Like a graph's offsets, the
            # states seen while recording name positions in the stream of this replay.
            states = {first_state: torch.get_rng_state()}
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for operator, args, fills, draws, frees in calls:
                    if draws:
                        torch.set_rng_state(_state_for(draws[0], states))
                    arguments = args(memory)
                    for slot in frees:  # first, so that a compiled graph can free each input once it has read it
                        del memory[slot]
                    made = operator(*arguments)
                    if draws:
                        states[draws[1]] = torch.get_rng_state()
                    if fills:
                        made = [made] if isinstance(made, Tensor) else _tensors_of(made)
                        for position, slot in fills:
                            memory[slot] = made[position]
                    del arguments, made
            torch.set_rng_state(_state_for(last_state, states))
            return outputs(memory)

        return replay, result


def _tensors_of(results: Any) -> list[Tensor]:
    """`tensors_in`, several times faster for the flat sequence that nearly every call returns."""
    tensors = [x for x in results if x is not None]
    return tensors if all(type(x) is Tensor for x in tensors) else tensors_in(results)


def _state_for(recorded: bytes, states: dict[bytes, Tensor]) -> Tensor:
    """A state that no draw led to was set by `manual_seed`, and is a constant."""
    return states[recorded] if recorded in states else torch.frombuffer(bytearray(recorded), dtype=torch.uint8)
