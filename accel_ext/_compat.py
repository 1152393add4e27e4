"""Every use of a private API of torch, Accelerate or transformers. `tests/test_compat.py` pins each one."""

import collections
import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.amp.grad_scaler import OptState
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only"]
_MISSES_CLEAR = sys.version_info >= (3, 12)


def dict_versions(dicts: Sequence[dict[Any, Any]]) -> list[int]:
    """A number for each that a write changes. From Python 3.12 on they miss `clear()`, so a last one counts items."""
    return [*map(torch._C._dynamo.guards.dict_version, dicts), sum(map(len, dicts)) if _MISSES_CLEAR else 0]


def calling_module() -> str | None:
    """The name of the module that called the function which asks."""
    return sys._getframe(2).f_globals.get("__name__")


# Tensors and operators

version_of = attrgetter("_version")


def zero_all(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


NORM_BASES = (nn.modules.batchnorm._NormBase,)


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def python_function_of(node: Any) -> type | None:
    """The `torch.autograd.Function` that made this node of an autograd graph, if one did."""
    return getattr(node, "_forward_cls", None)


def leaf_cast_to(tensor: Tensor) -> Tensor | None:
    """The trainable leaf that this tensor is a cast of, or a view of a cast of."""
    cast = tensor if tensor._base is None else tensor._base
    if cast.grad_fn is None or cast.grad_fn.name() != "ToCopyBackward0" or cast._version:
        return None
    leaf = getattr(cast.grad_fn.next_functions[0][0], "variable", None)
    return leaf if leaf is not None and leaf.device == cast.device and leaf.dtype != cast.dtype else None


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def pin_storage_id(tensor: Tensor) -> Any:
    """An object that keeps `storage_id(tensor)` from being reused, without keeping the memory."""
    return StorageWeakRef(tensor.untyped_storage())


def is_operator(function: Any) -> bool:
    """False for a higher-order operator, which takes Python functions."""
    return isinstance(function, torch._ops.OpOverload)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an ATen call changes in place."""
    schema = operator._schema
    is_batch_norm = "batch_norm" in schema.name and "backward" not in schema.name  # it does not declare its writes
    if not (schema.is_mutable or is_batch_norm):
        return []
    values = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (is_batch_norm and argument.name.startswith("running_"))
    ]
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def is_compiled_call(function: Any) -> bool:
    """How a dispatch mode sees a graph that was compiled with `VISIBLE_TO_DISPATCH`: `function(graph, inputs)`."""
    return function is torch.ops.higher_order.inductor_compiled_code


def is_random_state_call(function: Any) -> bool:
    """How a traced graph saves the random state in forward, and draws the same again in backward."""
    return getattr(function, "__name__", None) in ("run_and_save_rng_state", "run_with_rng_state")


def is_grouped_product(operator: Any) -> bool:
    return operator.overloadpacket.__name__ in ("_grouped_mm", "grouped_mm_fallback")


INDEX_PUT, LINALG_CHECK = torch.ops.aten._index_put_impl_, torch.ops.aten._linalg_check_errors
TO_COPY, COLLECTIVES = torch.ops.aten._to_copy, ("c10d", "_c10d_functional")
VISIBLE_TO_DISPATCH = {"wrap_inductor_compiled_regions": True}
no_function_modes = torch._C.DisableTorchFunction


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide one-off set-up work from the audit and the tape."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


# The CUDA allocator


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


@contextlib.contextmanager
def allocating_in(pool: Any, device: torch.device) -> Iterator[None]:
    """Take new tensors from the pool of a graph that is still alive. Only this thread does."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def release_failed_capture(graph: Any, pool: Any, device: torch.device) -> None:
    """Before torch 2.14, a capture that could not be ended never gives back its pool (pytorch/pytorch#190348)."""
    with contextlib.suppress(RuntimeError):
        graph.pool()  # it raises unless the capture was ended
        return
    if torch.__version__ < "2.14":
        with contextlib.suppress(RuntimeError):  # torch 2.13 has done this much itself
            torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def _segments_of(pool: Any) -> list[dict[str, Any]]:
    return [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == pool]


def pool_bytes(pool: Any) -> int:
    return sum(segment["total_size"] for segment in _segments_of(pool))


def live_blocks(pool: Any) -> set[int]:
    """The addresses of the tensors that are alive in a graph's pool."""
    return {
        block["address"] for s in _segments_of(pool) for block in s["blocks"] if block["state"] == "active_allocated"
    }


# GradScaler


def scaler_tensors(scaler: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The scale and the growth counter. They are made here, because a graph that made them would reset them."""
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(device)
    return scaler._scale, scaler._growth_tracker


def scaler_rule(scaler: Any) -> tuple[float, float, int]:
    return scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()


def update_scale(scaler: Any, found_inf: Tensor) -> None:
    scale, growth_counter = scaler_tensors(scaler, found_inf.device)
    torch._amp_update_scale_(scale, growth_counter, found_inf, *scaler_rule(scaler))


def scaler_stage(scaler: Any, optimizer: Any) -> str:
    """`READY`, `UNSCALED` or `STEPPED`, since the last `scaler.update()`."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return "READY" if state is None else state["stage"].name


def scaler_found_inf(scaler: Any, optimizer: Any) -> list[Tensor]:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return [] if state is None else list(state["found_inf_per_device"].values())


def scaler_record(scaler: Any, optimizer: Any, stage: str, found_inf: Tensor | None = None) -> None:
    per_device = {} if found_inf is None else {found_inf.device: found_inf}
    scaler._per_optimizer_states[id(optimizer)] = {"stage": OptState[stage], "found_inf_per_device": per_device}


# Optimizers


def step_hooks(optimizer: Any) -> list[Callable[..., Any]]:
    return [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]


def mark_optimizer_stepped(optimizer: Any) -> None:
    """Schedulers warn when they are stepped before `optimizer.step()` has been called."""
    optimizer._opt_called = True


# Modules


def own_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The live dicts of a module's parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GRADIENT_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


class Hook(NamedTuple):
    """`owner` is its module, the id of its parameter, or `None` if it is on every module."""

    owner: Any
    comes_first: bool  # it runs before `forward`, and sees no output
    function: Callable[..., Any]


class HookTables:
    """The hooks that run when some modules and their parameters do."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._tables = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        self._tables += [getattr(module, name) for module in modules for name in _HOOKS]
        self._weights = [p for module in modules for p in module._parameters.values() if p is not None]
        self._owners: list[Any] = [(owner, name == _HOOKS[0]) for owner in (None, *modules) for name in _HOOKS]
        self._owners += 2 * [(id(weight), False) for weight in self._weights]
        self._registered = -1

    def read(self) -> list[Hook]:
        if self._registered != (registered := torch.utils.hooks.RemovableHandle.next_id):
            tables = [*self._tables, *map(_GRADIENT_HOOKS[0], self._weights), *map(_GRADIENT_HOOKS[1], self._weights)]
            self._filled = list(zip(compress(self._owners, tables), filter(None, tables), strict=True))
            self._registered = registered
        return [Hook(owner, first, hook) for (owner, first), table in self._filled for hook in table.values()]


def last_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> tuple[Any, str, Any]:
    """A swap that adds a hook. Registering it would have every `HookTables` read all its tables again."""
    return module, "_forward_hooks", collections.OrderedDict([*module._forward_hooks.items(), (-id(hook), hook)])


def hooks_kept(modules: Sequence[nn.Module], keeps: Callable[[Any], bool]) -> Iterator[tuple[Any, str, Any]]:
    """Swaps under which the modules have only these of their hooks."""
    for module in modules:
        for name in _HOOKS:
            if not all(map(keeps, (table := getattr(module, name)).values())):
                yield module, name, collections.OrderedDict(item for item in table.items() if keeps(item[1]))


def has_state_dict_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._state_dict_hooks.values()


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def without_compile_wrapper(module: nn.Module) -> Any:
    return module._modules.get("_orig_mod", module)


COMPILED_CALL = "_compiled_call_impl"


def release_ddp_reducer(ddp: DistributedDataParallel, ddp_handler: Any) -> None:
    """Free DDP's reducer until the wrapper itself is next used for training.

    The reducer holds a second copy of the gradients, and autograd nodes tied to the default stream, which would
    break a CUDA graph capture.
    """
    if "reducer" not in vars(ddp):
        return
    state = ddp.__getstate__()
    del ddp.reducer, ddp.logger
    gc.collect()

    def rebuild(module: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled():
            handle.remove()
            ddp.__setstate__({**state, **vars(ddp)})
            if ddp_handler is not None:
                ddp_handler.register_comm_hook(ddp)

    handle = ddp.register_forward_pre_hook(rebuild)


def drop_unreduced_gradients(model: nn.Module) -> None:
    """In the middle of a window FSDP2 keeps the gradients on its gathered parameters, where `p.grad` does not lead."""
    states = (module._get_fsdp_state() for module in model.modules() if hasattr(module, "_get_fsdp_state"))  # type: ignore[operator]
    for state in states:
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            group._partial_reduce_output = None
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None


def broadcast_ddp_buffers(ddp: DistributedDataParallel) -> None:
    """What DDP does before each forward, so that BatchNorm's statistics are the same on every process."""
    wanted = ddp.forward_sync_buffers if hasattr(ddp, "forward_sync_buffers") else ddp.broadcast_buffers
    if wanted and ddp.modules_buffers:
        ddp._sync_buffers()


# Compiler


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
    """Its arguments are a graph, and then that graph's inputs."""
    return node.op == "call_function" and getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def is_plain_in_trace(node: Any) -> bool:
    value = traced_value(node)
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def with_fixed_shapes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Inside a backend: example values for inputs that it adds to the graph."""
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
    """Dynamo steers itself by exceptions, which a backend must let through."""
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


# Attention kernels. The two for a GPU take `[tokens, heads, width]`, and the int32 offsets of the segments.

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    scale: float,
    window: int | None,
    dropout: float,
) -> Tensor:
    left, right = (None, None) if window is None else (window - 1, 0)
    arguments = query, key, value, offsets, offsets, longest, longest, dropout, True, False
    return torch.ops.aten._flash_attention_forward(
        *arguments, scale=scale, window_size_left=left, window_size_right=right
    )[0]


_CAUSAL_FROM_TOP_LEFT = 1


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exps for backward."""
    inputs = [x.contiguous()[None] for x in (query, key, value)]
    arguments = *inputs, None, offsets, offsets, longest, longest, 0.0, _CAUSAL_FROM_TOP_LEFT, True
    output, totals, *_ = torch.ops.aten._efficient_attention_forward(*arguments, scale=scale, window_size=window)
    return output[0], totals


def efficient_attention_backward(
    tensors: Sequence[Tensor], longest: int, scale: float, window: int | None
) -> tuple[Tensor, ...]:
    upstream, output, totals, query, key, value, offsets = (x.contiguous() for x in tensors)
    unused = torch.empty((), dtype=torch.long)  # the seed and the offset of dropout
    arguments = (
        upstream[None],
        query[None],
        key[None],
        value[None],
        None,
        output[None],
        offsets,
        offsets,
        longest,
        longest,
    )
    options = 0.0, unused, unused, _CAUSAL_FROM_TOP_LEFT, False
    results = torch.ops.aten._efficient_attention_backward(
        *arguments, totals, *options, scale=scale, window_size=window
    )
    return tuple(gradient[0].contiguous() for gradient in results[:3])


# Accelerate

HOOKED_FORWARD = "_old_forward"  # where a module that has one of Accelerate's hooks keeps its own `forward`


def prepared(accelerator: Any, kind: str) -> list[Any]:
    """The live list of prepared `models`, `optimizers`, `schedulers`, `dataloaders` or `custom_objects`."""
    return getattr(accelerator, f"_{kind}")


def is_prepared(item: Any) -> bool:
    return getattr(item, "_is_accelerate_prepared", False)


def set_step_was_skipped(optimizer: Any, skipped: Any) -> None:
    optimizer._is_overflow = skipped


def has_load_hooks(accelerator: Any) -> bool:
    return bool(accelerator._load_model_state_pre_hook)


def retype_loader(loader: Any, subclass: type) -> None:
    """A prepared loader hides `__class__` behind a property, so the plain assignment is refused."""
    object.__dict__["__class__"].__set__(loader, subclass)


# transformers

ATTENTION_NAME = "_attn_implementation_internal"
LOSS_FUNCTION = "_loss_function"
GPT_NEO_ATTENTION = "_attn"
KERNEL_SOURCE = "_kernel_repo"
NO_WEIGHT_DECAY = "_no_weight_decay"


def modules_kept_in_fp32(module: nn.Module, dtype: torch.dtype) -> list[str]:
    """Names that a transformers or diffusers model asks to keep in fp32 when the rest is `dtype`."""
    names = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16 or hasattr(module, "_internal_dict"):  # diffusers asks it of bf16 as well
        names += getattr(module, "_keep_in_fp32_modules", None) or ()
    return names


def swaps_kernels(module: nn.Module) -> bool:
    """Whether this is a transformers model that chooses its kernels again in `train()` and `eval()`."""
    return vars(module).get("_use_kernels", False)


def stop_swapping_kernels(model: nn.Module) -> None:
    """Setting `use_kernels` would also reset each layer's `forward`."""
    for module in filter(swaps_kernels, model.modules()):
        vars(module).update(_use_kernels=False, _kernels_mode=None)


def kernel_functions(module: nn.Module) -> list[nn.Module]:
    """The hidden modules through which a layer calls functions that could have a kernel."""
    return list(vars(module).get("_kernel_funcs", {}).values())


def loaded_kernels() -> list[Any]:
    """The layer classes that the `kernels` package has loaded."""
    import kernels

    return list(sys.modules[kernels.LayerRepository.__module__]._CACHED_LAYER.values())


def before_trainer_resumes(accelerator: Any, action: Callable[[nn.Module], None]) -> None:
    """Have the `Trainer` that owns this accelerator call `action(model)` before it loads a checkpoint's weights.

    An accelerator has no reference to its trainer, and the trainer does not call it before that load.
    """
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    trainers = [item for item in gc.get_objects() if issubclass(type(item), kind)] if kind else []
    for trainer in (item for item in trainers if getattr(item, "accelerator", None) is accelerator):

        def load(*args: Any, trainer: Any = trainer, stock: Any = trainer._load_from_checkpoint, **kwargs: Any) -> Any:
            action(trainer.model)
            return stock(*args, **kwargs)

        trainer._load_from_checkpoint = load


def record_trl_metrics(trainer: Any, tokens: int, **means: float) -> None:
    """Note one training micro-batch, as the `compute_loss` of TRL's `SFTTrainer` does."""
    metrics = trainer._metrics["train"]
    for name, value in means.items():
        metrics[name].append(value)
    trainer._total_train_tokens += tokens
    metrics["num_tokens"] = [trainer._total_train_tokens]


def trl_metrics_set_aside(trainer: Any) -> list[tuple[Any, str, Any]]:
    """Swaps under which a TRL trainer's `compute_loss` adds nothing to its logs."""
    if "_metrics" not in vars(trainer) or not any(c.__module__.startswith("trl.") for c in type(trainer).__mro__):
        return []
    return [(trainer, "_metrics", collections.defaultdict(lambda: collections.defaultdict(list)))]


def reads_images(trl_trainer: Any) -> bool:
    return trl_trainer._is_vision_dataset


def has_hooks_after_accumulation(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def experts_implementation(module: nn.Module) -> str | None:
    return getattr(getattr(module, "config", None), "_experts_implementation", None)


def file_if_present(source: str, name: str) -> str | None:
    """A file of a model's folder or Hub repository."""
    from transformers.utils import cached_file

    return cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def is_recomputed(module: nn.Module) -> bool:
    """Whether activation checkpointing, transformers' or FSDP2's, runs this module again in backward."""
    return bool(getattr(module, "gradient_checkpointing", False)) or "_checkpoint_wrapped_module" in module._modules


def checkpointing_switch(model: Any) -> Callable[..., None]:
    """`gradient_checkpointing_enable` is deprecated in transformers 5.27, and its successor is missing in 5.17."""
    return getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
