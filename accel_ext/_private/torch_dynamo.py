"""torch's private APIs for Dynamo and Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor


def dynamo_compile(
    function: Callable[..., Any], backend: Callable[..., Any], dynamic: bool | None, on_recompile: Callable[..., None]
) -> Callable[..., Any]:
    return torch._dynamo.optimize(backend, dynamic=dynamic, guard_fail_fn=on_recompile)(function)


def compile_graph(graph: Any, inputs: Any, backend: str, mode: str | None, options: dict[str, Any]) -> Any:
    from torch._functorch import config as functorch_config

    if backend != "inductor":
        return torch._dynamo.lookup_backend(backend)(graph, inputs)
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    # fallback_random draws the dropout masks that eager would. Inductor's own CUDA graphs must not nest in ours.
    # Mix-order reduction can leave part of a norm's weight gradient unwritten (pytorch/pytorch#193061).
    defaults = {"fallback_random": True, "triton.mix_order_reduction": False}
    patches = {**defaults, **list_mode_options(mode or "default"), **options, "triton.cudagraphs": False}
    # A backward compiled on first use would fail too late to fall back.
    with functorch_config.patch(force_non_lazy_backward_lowering=True):
        return compile_fx(graph, inputs, config_patches=patches)


def traced_value(node: Any) -> Any:
    """The fake tensor that a node of Dynamo's graph gave, as it stood at the end of the trace."""
    return node.meta.get("example_value")


def is_checkpoint_call(node: Any) -> bool:
    """Whether this node calls a checkpointed block. Its arguments are a graph, and then that graph's inputs."""
    return node.op == "call_function" and getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def is_plain_in_trace(node: Any) -> bool:
    value = traced_value(node)
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def with_fixed_shapes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return fake tensors for the inputs that a backend adds to its graph. Call it inside the backend."""
    mode = torch._guards.TracingContext.get().fake_mode
    return [mode.from_tensor(tensor, static_shapes=True) for tensor in tensors]  # type: ignore[union-attr]


def compiler_settings() -> Any:
    """Room for one graph per block shape (a UNet has dozens), for the length of a `with` block."""
    return torch._dynamo.config.patch(
        recompile_limit=128,
        accumulated_recompile_limit=4096,
        # Otherwise a checkpointed block that fills any Python cache is left uncompiled.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        # Otherwise a block with a hook inside it reuses the graph of one without, and the hook never runs.
        skip_nnmodule_hook_guards=False,
    )


def graph_breaks() -> list[Any]:
    return torch._dynamo.utils.graph_break_reasons


def dynamo_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def is_dynamo_signal(error: Exception) -> bool:
    """Whether this is an exception by which Dynamo steers itself, and which a backend must let through."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def mark_rows_dynamic(*tensors: Tensor) -> None:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def mark_length_dynamic(tensor: Tensor, length: int) -> None:
    """Mark the dimension of a batch's tokens: the first of this size after the rows, and both of a square mask's."""
    sizes = tensor.shape
    dims = [dim for dim in range(tensor.ndim > 1, tensor.ndim) if sizes[dim] == length]
    for dim in dims[-2:] if tensor.ndim == 4 and sizes[-1] == sizes[-2] else dims[:1]:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
