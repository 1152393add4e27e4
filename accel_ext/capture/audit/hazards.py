"""Watching one real step for what a CUDA graph would refuse or silently bake in."""

import contextlib
import random
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accel_ext._private import torch_ops
from accel_ext.errors import CaptureError

from . import location

aten = torch.ops.aten
PASS_IT_IN = "pass the value in the batch as a tensor, or keep it in a device tensor that you change in place"
_STAY_ON_DEVICE = "return the tensor in WeightedLoss.metrics and read it after the step; branch with torch.where"
_MASK_INSTEAD = "keep the shape fixed: multiply by the mask, or use torch.where or ignore_index"
_MAKE_ON_DEVICE = "make the tensor on the device (torch.full), or once, outside the loss"
_IN_4_BITS = "load the model with load_in_4bit, or with llm_int8_threshold=0"
_IN_A_LIBRARY = "none in your own code, as the model's library does this; the step can still be compiled"
_SILENT_READS = {
    Tensor.tolist: ".tolist()",
    Tensor.numpy: ".numpy()",
    Tensor.__array__: "converting a tensor to NumPy",
    Tensor.cpu: ".cpu()",
    Tensor.__repr__: "printing a tensor",
    Tensor.__format__: "printing a tensor",
}
_INDEX_PUT = (aten.index_put_, aten.index_put, torch_ops.INDEX_PUT)


@dataclass(frozen=True)
class Hazard:
    """Something that stands in the way of capture, with its line and its fix."""

    where: str
    what: str
    fix: str

    def __str__(self) -> str:
        return f"{self.where}: {self.what}. Fix: {self.fix}."


def tensors_in(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in torch_ops.tree_leaves(trees) if isinstance(leaf, Tensor)]


def has_subclass(types: Any) -> bool:
    """Whether a tensor subclass handles this call. It then comes back as calls on plain tensors."""
    return any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)


def _masks(indices: Any) -> int:
    return sum(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _loops_on_the_host(rows: Tensor) -> bool:
    """Whether torch has no kernel for this grouped product. It has one in bf16, on compute capability 9 and 10."""
    return rows.is_cuda and (
        rows.dtype != torch.bfloat16 or torch.cuda.get_device_capability(rows.device)[0] not in (9, 10)
    )


def _host_read(func: Any, args: Any, kwargs: Any) -> tuple[str, str] | None:
    packet = func.overloadpacket
    if torch.Tag.data_dependent_output in func.tags or packet is torch_ops.LINALG_CHECK:
        return "a value is read from the device (.item(), float() or `if tensor:`)", _STAY_ON_DEVICE
    if packet is aten.index or packet in _INDEX_PUT:
        accumulates = len(args) > 3 and args[3]
        fills = packet in _INDEX_PUT and args[2].numel() == 1 and len(tensors_in(args[1])) == 1 and not accumulates
        return (
            ("boolean indexing reads the mask from the device", _MASK_INSTEAD)
            if _masks(args[1]) and not fills
            else None
        )
    if torch_ops.is_grouped_product(func) and _loops_on_the_host(args[0]):
        return "the experts' product reads its group sizes from the device", "train in bf16 on an H100 or later"
    if packet.__name__ == "int8_vectorwise_quant" and (args[1] if len(args) > 1 else kwargs.get("threshold")):
        return "load_in_8bit reads each input's outliers from the device", _IN_4_BITS
    if torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None:
        return f"{packet.__name__} reads the size of its result from the device", _MASK_INSTEAD
    return None


def _has_host_data(args: Any) -> bool:
    return bool(args) and not isinstance(args[0], Tensor) and not (isinstance(args[0], list) and not args[0])


class _Functions(TorchFunctionMode):
    """Sees the calls that make no telling ATen call."""

    def __init__(self, audit: "Audit") -> None:
        super().__init__()
        self._audit = audit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        audit = self._audit
        if func in _SILENT_READS and args[0].device.type == audit.device.type:
            audit.report(f"{_SILENT_READS[func]} reads from the device", _STAY_ON_DEVICE)
        elif func in (torch.tensor, torch.as_tensor) and _has_host_data(args):
            if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == audit.device.type:
                audit.report("torch.tensor(..., device=...) copies from the host", _MAKE_ON_DEVICE)
        elif func is Tensor.new_tensor and args[0].device.type == audit.device.type:
            audit.report("new_tensor copies from the host", _MAKE_ON_DEVICE)
        elif func is F.one_hot and kwargs.get("num_classes", args[1] if len(args) > 1 else -1) > 0:
            audit.muted = True  # it checks its range on the host, but only on CPU
        try:
            return func(*args, **kwargs)
        finally:
            audit.muted = False


class Audit(torch_ops.TorchDispatchMode):
    """Collects hazards, and a trace of the operators with every constant that a graph would keep."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, strict: bool) -> None:
        super().__init__()
        self.device = device
        self.hazards: list[Hazard] = []
        self.trace: list[tuple[Any, ...]] = []
        self.muted = False
        self._strict = strict
        self._places: list[str] = []
        # Weak, because anything that outlived each temporary would keep `malloc` from using its memory again.
        self._made_here = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._pins: list[Any] = []
        self._literals = weakref.WeakSet[torch.UntypedStorage]()

    def report(self, what: str, fix: str, where: str | None = None) -> None:
        hazard = Hazard(where or location.here(), what, fix)
        if where is None and fix != _IN_4_BITS and location.is_in_a_model_library():
            hazard = Hazard(hazard.where, what, _IN_A_LIBRARY)
        if not self.muted and all(known.where != hazard.where for known in self.hazards):
            self.hazards.append(hazard)
            if self._strict:
                raise CaptureError(f"The step cannot be captured. {hazard} Or pass capture=False.")

    @contextlib.contextmanager
    def watching(self, where: str) -> Iterator[None]:
        """Audit the code inside. `where` is blamed for what cannot be traced to a line."""
        before = random.getstate(), str(np.random.get_state()[1:3])  # type: ignore[index]
        with torch.compiler.set_stance("force_eager"), _Functions(self), self:
            yield
        if before != (random.getstate(), str(np.random.get_state()[1:3])):  # type: ignore[index]
            self.report(
                "the loss draws from Python's or NumPy's random generator", "draw with torch on the device", where
            )

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, bool | int | float | complex | str | torch.dtype) else None
        if value.layout != torch.strided:
            return None
        if (identity := self._made_here.get(value.untyped_storage())) is None:
            identity = torch_ops.storage_id(value)
            self._pins.append(torch_ops.pin_storage_id(value))
        return identity, tuple(value.shape), value.storage_offset()

    def _inspect(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> None:
        on_device = [x for x in inputs if x.device.type == self.device.type]
        if on_device and (read := _host_read(func, args, kwargs)):
            self.report(*read)
        if func.namespace in torch_ops.COLLECTIVES:
            self.report(
                "the loss communicates with other processes", "return local values and gather them after the step"
            )
        if kwargs.get("generator") is not None:
            self.report("a torch.Generator of your own is used", "draw from the default generator")

    def _inspect_result(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if any(x.layout != torch.strided for x in outputs):
            self.report("a sparse tensor's size depends on its values", "use dense tensors (sparse=False)")
        elif self.device.type != "cpu" and func.overloadpacket.__name__.find("attention") < 0:  # they keep seeds there
            on_host = [x for x in inputs + outputs if x.is_cpu and x.numel()]
            mixed = any(not x.is_cpu for x in inputs + outputs)
            baked = [x for x in on_host if x.ndim or x.untyped_storage() not in self._literals]
            copies = func.overloadpacket in (torch_ops.TO_COPY, aten.copy_)
            if (mixed and (baked or (on_host and copies))) or (
                on_host and torch.Tag.nondeterministic_seeded in func.tags
            ):
                self.report(f"{func.overloadpacket.__name__} uses a tensor on the host", _MAKE_ON_DEVICE)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch_ops.is_operator(func):
            self.report(f"{func} cannot be audited", "compile the step without capture")
            return func(*args, **kwargs)
        if has_subclass(types):
            return NotImplemented
        with torch_ops.no_function_modes():
            inputs = tensors_in(args, kwargs)
            self._inspect(func, args, kwargs, inputs)
            if func is aten.lift_fresh.default:  # a literal such as torch.tensor(0.5)
                constants: Any = repr(args[0].tolist()) if args[0].is_cpu else None
                self._literals.add(args[0].untyped_storage())
                known: set[int] = set()
            else:
                constants = tuple(map(self._describe, torch_ops.tree_leaves((args, kwargs))))
                known = {torch_ops.storage_id(x) for x in inputs if x.layout == torch.strided}
            result = func(*args, **kwargs)
            outputs = tensors_in(result)
            self._inspect_result(func, inputs, outputs)
            for output in outputs:
                if output.layout == torch.strided and torch_ops.storage_id(output) not in known:
                    self._made_here[output.untyped_storage()] = len(self.trace)
        self.trace.append((func, constants))
        self._places.append(location.here())
        return result

    def difference(self, earlier: "Audit") -> Hazard | None:
        """Where this step first departs from an earlier one on inputs of the same signature."""
        if self.trace == earlier.trace:
            return None
        pairs = enumerate(zip(self.trace, earlier.trace, strict=False))
        index = next((i for i, (now, then) in pairs if now != then), min(len(self.trace), len(earlier.trace)) - 1)
        what = f"the loss depends on Python state that changes between steps (seen at {self.trace[index][0]})"
        return Hazard(self._places[index], what, PASS_IT_IN)


class CompiledAudit(Audit):
    """Lets compiled graphs run, and watches only the operators between them."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def watching(self, where: str) -> Iterator[None]:
        with self:  # a function mode would have every graph compiled again
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_ops.is_compiled_call(func) or torch_ops.is_random_state_call(func):
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)
