"""What must change in Python for a step to run on a described GPU, where every tensor reads as zero.

Triton's kernels are built for the card, and counted where they would be launched.
"""

import ctypes
import os
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from accel_ext._private import torch_ops
from accel_ext.capture.audit.hazards import tensors_in
from accel_ext.capture.replay_check import Reading
from accel_ext.causal_lm.attention import masks, varlen
from accel_ext.causal_lm.model import probe
from accel_ext.check import checker
from accel_ext.compile import linear_operators
from accel_ext.fast_paths import CannotCheck
from accel_ext.step.guard import trial as step_trial
from accel_ext.trainers.next_token import NextTokenLoss

aten = torch.ops.aten
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm")
_LOOKUPS = ("embedding", "gather", "index", "index_select", "nll_loss_forward")  # they read only what they return
_OVERWRITES = ("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_")
_library = torch.library.Library("aten", "IMPL")


@dataclass
class Counts:
    built: set[str] = field(default_factory=set)  # Triton kernels
    launches: int = 0
    moved: Counter[str] = field(default_factory=Counter)  # bytes, by "products", "attention" and "other"
    attention: set[str] = field(default_factory=set)

    def take(self) -> dict[str, Any]:
        """What has been launched and moved since the last call."""
        native = ctypes.c_long.in_dll(ctypes.CDLL(None), "launches")
        taken = {"launches": self.launches + native.value, **self.moved, "kernel": "+".join(sorted(self.attention))}
        self.launches = native.value = 0
        self.moved.clear()
        self.attention.clear()
        return taken


counts = Counts()


def _size(tensor: Tensor) -> int:
    """An expanded dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.element_size() * tensor.is_cuda


class BytesMoved(torch_ops.TorchDispatchMode):
    """Counts each operator as reading its inputs and writing its outputs once."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is linear_operators.add_to_sink:
            with self:  # the products inside it are what counts
                return linear_operators.add_by_handle(*args)
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__ if torch_ops.is_operator(func) else "empty"
        inputs = tensors_in(args, {key: value for key, value in kwargs.items() if key != "out"})
        if "empty" in name:
            return result
        known = set(map(torch_ops.storage_id, tensors_in(args, kwargs)))
        written = torch_ops.written_arguments(func, args, kwargs)
        outputs = [*written, *(x for x in tensors_in(result) if torch_ops.storage_id(x) not in known)]
        if name in _OVERWRITES or name.endswith("_like"):
            inputs = tensors_in(args[1:])
        if name == "index_add_":  # it reads and writes only the rows that it adds to
            inputs, outputs = [args[3], args[3]], [args[3]]
        if kwargs.get("beta") == 0:
            inputs = inputs[1:]
        if name == "_fused_adamw_":  # it declares the gradients as written, and does so only when it unscales them
            outputs = tensors_in(args[0], args[2], args[3])
        kind = "products" if name in _PRODUCTS else "attention" if "attention" in name else "other"
        if outputs:
            counts.moved[kind] += sum(map(_size, [*(outputs if name in _LOOKUPS else inputs), *outputs]))
        if kind == "attention":
            counts.attention.add(
                name.removeprefix("_scaled_dot_product").lstrip("_").partition("_")[0]
                + " by offsets" * ("scaled" not in name)
            )
        return result


def _build(kernel: Any, *_: Any, **__: Any) -> None:
    """Compile each of the kernel's configurations to a binary. As on a GPU, one of them must fit the card."""
    name, limit = kernel.inductor_meta["kernel_name"], int(os.environ["DESCRIBED_SHARED_BYTES"])
    kernel._precompile_worker()
    binaries = [result.kernel for result in kernel.compile_results]
    if not any(binary.asm["cubin"] and binary.metadata.shared <= limit for binary in binaries):
        raise RuntimeError(f"{name} needs more than the card's {limit} bytes of shared memory")
    counts.built.add(binaries[0].hash)


def _launch(kernel: Any, *args: Any, **_: Any) -> None:
    """Inductor's own estimate of the bytes is for the first sizes that it met, so it is scaled to these."""
    given = sum(_size(x) for x in args if isinstance(x, Tensor))
    first = vars(kernel).setdefault("first_given", given)
    estimate = kernel.inductor_meta.get("kernel_num_gb", first / 1e9) * 1e9
    counts.launches += 1
    counts.moved["other"] += round(estimate * given / max(first, 1))


def _shapes_only(operator: Any) -> None:
    """cuDNN talks to the driver itself, so its operators are answered from their shapes."""

    def answer(*args: Any, **kwargs: Any) -> Any:
        counts.launches += 1
        args, kwargs = torch_ops.tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), (args, kwargs))
        return torch_ops.tree_map_only(Tensor, lambda x: torch.empty_like(x, device="cuda"), operator(*args, **kwargs))

    _library.impl(operator, answer, "CUDA", allow_override=True)


def install() -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    major, minor = torch.cuda.get_device_capability()
    target = GPUTarget("cuda", 10 * major + minor, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    config.use_static_cuda_launcher = False
    config.benchmark_kernel = True  # has Inductor note its estimate of each kernel's bytes
    config.shape_padding = False  # it decides by timing
    _shapes_only(aten._scaled_dot_product_cudnn_attention.default)
    _shapes_only(aten._scaled_dot_product_cudnn_attention_backward.default)
    kernel_trial, real_probe = varlen.disagreement, probe.probe

    def runs_only(*args: Any) -> str | None:
        fault = kernel_trial(*args)
        return None if fault and "differs" in fault else fault

    def assumed(root: Any, model: Any, device: Any) -> probe.Capabilities:
        dtype, rule = real_probe(root, model, device).dtype, probe._candidate_rules(model)[-1]
        with probe.leaving_no_trace(root, device):
            joins = probe._kernel_works(model.config, dtype, device)
        return probe.Capabilities(rule, "", masks.can_serve(model), True, runs_padding_free=joins, dtype=dtype)

    for owner, name, replacement in (
        (triton_helpers, "set_driver_to_gpu", lambda: None),
        (CachingAutotuner, "precompile", _build),
        (CachingAutotuner, "run", _launch),
        # These compare values.
        (probe, "probe", assumed),
        (varlen, "disagreement", runs_only),
        (Reading, "is_conclusive", True),
        (checker.Measurement, "is_finite", True),
        (NextTokenLoss, "_agrees", lambda *_: True),
        (checker, "Inconclusive", CannotCheck),
        (step_trial, "_MOST_LOGITS", None),  # every label reads as 0, so none can be left out
    ):
        mock.patch.object(owner, name, replacement).start()
