"""Wrappers that let modules of different dtypes call each other, set on single module instances.

Autocast reconciles dtypes inside a prepared `forward`. These cover what it does not: `keep_fp32` modules, methods
such as `encode()`, calls outside autocast, and fp32 validation.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel_ext._private import hf_accelerate, torch_ops
from accel_ext.precision import saving, writes
from accel_ext.precision.policy import HALF_DTYPES, is_norm

from . import experts, four_bit, quantised

Wrapper = Callable[..., Any]

# Functions that refuse mixed dtypes and change no argument in place, so that widening a copy is safe.
_WIDENED = {
    *(F.linear, F.bilinear, F.prelu, F.layer_norm, F.group_norm, F.rms_norm, F.grid_sample),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.scaled_dot_product_attention, F.multi_head_attention_forward),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum, torch.cdist),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, torch.lstm_cell, torch.gru_cell),
}


class AutocastControl:
    """What the innermost wrapper of a prepared `forward` does about the autocast that Accelerate put round it.

    The models of one accelerator share one, and so do copies of them.
    """

    def __init__(self) -> None:
        self.disabled = False  # inside `full_precision()`
        self.uncached = False  # inside a step: a cached cast made under no_grad, or outside a graph, would be reused

    def __deepcopy__(self, memo: object) -> "AutocastControl":
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # pickling drops the wrapper too


def autocast_controls(modules: Iterable[nn.Module]) -> set[AutocastControl]:
    return {control for module in modules if (control := vars(module).get("_accel_ext_autocast"))}


def _map(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply it to each tensor.

    Compiled code must not use torch's own tree functions. It would be guarded on their registry of types, to which
    Inductor writes whenever it compiles, so that any two such graphs would keep each other recompiling.
    """
    if not torch.compiler.is_compiling():
        return torch_ops.tree_map_only(Tensor, function, tree)
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, list | tuple):
        items = [_map(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return {key: _map(function, item) for key, item in tree.items()} if type(tree) is dict else tree


def _leaves(tree: Any) -> list[Any]:
    if not torch.compiler.is_compiling():
        return torch_ops.tree_leaves(tree)
    if isinstance(tree, dict):
        return _leaves(list(tree.values()))
    return [leaf for item in tree for leaf in _leaves(item)] if isinstance(tree, list | tuple) else [tree]


def _float_dtypes(*trees: Any) -> set[torch.dtype]:
    return {x.dtype for x in _leaves(trees) if isinstance(x, Tensor) and x.is_floating_point()}


def _widen(tree: Any) -> Any:
    return _map(lambda x: x.float() if x.dtype in HALF_DTYPES else x, tree)


class _PromoteMixedDtypes(TorchFunctionMode):
    """Type promotion for the operators that lack it. It turns errors into results, and changes no other result."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _WIDENED and len(_float_dtypes(args, kwargs)) > 1:
            args, kwargs = _widen((args, kwargs))
        elif func in (F.batch_norm, F.instance_norm) and len(_float_dtypes(args, kwargs)) > 1:
            # Running statistics are written in place, so everything else adapts to them.
            statistics = args[1] if len(args) > 1 else kwargs.get("running_mean")
            dtype = torch.float32 if statistics is None else statistics.dtype
            result_dtype = args[0].dtype
            args, kwargs = _map(lambda x: x.to(dtype), (args, kwargs))
            return func(*args, **kwargs).to(result_dtype)
        return func(*args, **kwargs)


def _device_type(args: Any, kwargs: Any) -> str:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            return value.device.type
    return "cuda" if torch.is_autocast_enabled("cuda") else "cpu"


def _in_fp32(call: Wrapper, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not _float_dtypes(args, kwargs).isdisjoint(HALF_DTYPES):
        args, kwargs = _widen((args, kwargs))
    with torch.autocast(_device_type(args, kwargs), enabled=False):
        return call(module, *args, **kwargs)


def _promoting(call: Wrapper, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if torch.is_autocast_enabled(_device_type(args, kwargs)):
        return call(module, *args, **kwargs)
    return _promoting_norm(call, module, *args, **kwargs)


def _promoting_norm(call: Wrapper, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a norm in the wider of its dtypes. CPU autocast leaves norms alone, so theirs applies under autocast too."""
    inputs = _float_dtypes(args, kwargs)
    if not inputs or len(inputs | module._accel_ext_dtypes) == 1:  # type: ignore[operator]
        return call(module, *args, **kwargs)
    with _PromoteMixedDtypes():
        return call(module, *args, **kwargs)


def _fp32_lookup(call: Wrapper, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Look up embeddings, in fp32 outside autocast.

    An embedding has no floating-point input to follow. Outside autocast the rest of the model expects fp32.
    """
    output = call(module, *args, **kwargs)
    return output if torch.is_autocast_enabled(output.device.type) else output.float()


def _fp32_inputs(call: Wrapper, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A script written for a half model may feed it half inputs."""
    if not torch.is_autocast_enabled(_device_type(args, kwargs)) and _float_dtypes(args, kwargs) & {*HALF_DTYPES}:
        args, kwargs = _widen((args, kwargs))
    return call(module, *args, **kwargs)


def _controlled(call: Wrapper, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    control: Any = module._accel_ext_autocast
    if not (control.disabled or control.uncached):
        return call(module, *args, **kwargs)
    device = _device_type(args, kwargs)
    enabled = torch.is_autocast_enabled(device) and not control.disabled
    with torch.autocast(device, torch.get_autocast_dtype(device), enabled=enabled, cache_enabled=False):
        return call(module, *args, **kwargs)


def _kernel_if_it_fits(call: Wrapper, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel if the dtypes agree.

    Neither autocast nor type promotion reaches inside a kernel, so mixed dtypes go to the layer's own code.
    """
    device, compiles = module._accel_ext_kernel
    fits = _device_type(args, kwargs) == device and len(_float_dtypes(args, kwargs, list(module.parameters()))) <= 1
    if fits and (compiles or not torch.compiler.is_compiling()):
        return call(module, *args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


@functools.cache
def _wrapped(wrapper: Wrapper, function: Wrapper) -> Wrapper:
    """One function per class and method, so that compiled blocks share their guards."""

    @functools.wraps(function)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(function, self, *args, **kwargs)

    method.bridges = (*getattr(function, "bridges", ()), wrapper)  # type: ignore[attr-defined]
    return method


def _wrap(module: nn.Module, name: str, wrapper: Wrapper) -> None:
    current = getattr(module, name)
    if wrapper in getattr(current, "bridges", ()):
        return
    if isinstance(current, MethodType) and current.__self__ is module:
        # A bound method follows the module through `copy.deepcopy`, and is dropped by `pickle`.
        shared = name not in vars(module) or hasattr(current, "bridges")
        vars(module)[name] = MethodType(
            (_wrapped if shared else _wrapped.__wrapped__)(wrapper, current.__func__), module
        )
    else:
        bridged = functools.partial(wrapper, functools.partial(_call_unbound, current), module)
        vars(module)[name] = functools.update_wrapper(bridged, current)


def _call_unbound(function: Wrapper, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _entry_points(module: nn.Module) -> Iterator[str]:
    """`forward`, and the public methods of the module's own class, such as `encode`."""
    yield "forward"
    if not type(module).__module__.startswith("torch."):
        for name, value in vars(type(module)).items():
            if inspect.isfunction(value) and not name.startswith("_") and not hasattr(nn.Module, name):
                yield name


def is_kept_in_fp32(module: nn.Module) -> bool:
    return _in_fp32 in getattr(module.forward, "bridges", ())


def calls_a_kernel(function: Any) -> bool:
    """Whether this is the bridge that `use_kernel` made."""
    return getattr(function, "bridges", ()) == (_kernel_if_it_fits,)


def use_kernel(module: nn.Module, name: str, kernel: Wrapper, device: str, compiles: bool) -> None:
    """Make a kernel from the Hub the layer's method `name`, for the calls that it can take."""
    vars(module)["_accel_ext_kernel"] = device, compiles
    vars(module)[name] = MethodType(_wrapped(_kernel_if_it_fits, kernel), module)


def keep_in_fp32(module: nn.Module) -> None:
    for name in _entry_points(module):
        _wrap(module, name, _in_fp32)
    for child in module.modules():
        _wrap(child, "forward", _in_fp32)
        if quantised.is_4bit(child):
            vars(child)["_accel_ext_in_fp32"] = True


def control_autocast(model: nn.Module, control: AutocastControl) -> None:
    vars(model)["_accel_ext_autocast"] = control
    _wrap(model, "forward", _controlled)
    for module in filter(experts.are_fused, model.modules()):
        if not is_kept_in_fp32(module) and isinstance(module.forward, MethodType):
            _wrap(module, "forward", experts.autocast_weights)


def run_4bit_layers(model: nn.Module, control: AutocastControl) -> None:
    """Run 4-bit layers on our operator. This comes before any other bridge, as it replaces all that is inside it."""
    for module, name, value in quantised.without_repacking(model):
        setattr(module, name, value)
    for module in filter(quantised.is_4bit, model.modules()):
        # A model that is spread over several devices has Accelerate's hook around each `forward`.
        name = hf_accelerate.HOOKED_FORWARD if hf_accelerate.HOOKED_FORWARD in vars(module) else "forward"
        if getattr(getattr(module, name), "__qualname__", None) == "Linear4bit.forward":
            vars(module).setdefault("_accel_ext_in_fp32", False)
            vars(module)["_accel_ext_autocast"] = control
            _wrap(module, name, four_bit.forward)


def run_4bit_experts(outermost: nn.Module) -> None:
    _wrap(outermost, "forward", experts.with_4bit_weights)


def save_masters_whole(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and hasattr(vars(module).get("config"), "sub_configs"):
            _wrap(module, "save_pretrained", saving.declaring_masters)


def merge_reversibly(adapted: nn.Module) -> None:
    """Let a layer of peft's be merged and unmerged without loss, though its frozen weights were cast to half."""
    _wrap(adapted, "merge", writes.merging)
    _wrap(adapted, "unmerge", writes.unmerging)


def unbridge(model: nn.Module) -> None:
    """Remove the bridges of a model whose weights are as loaded again.

    Those inside Accelerate's autocast do nothing.
    """
    wrappers = (_in_fp32, _promoting, _promoting_norm, _fp32_lookup, _fp32_inputs, saving.declaring_masters)
    for module in model.modules():
        for name, method in list(vars(module).items()):
            function = method.__func__ if isinstance(method, MethodType) else None
            while getattr(function, "__globals__", None) is globals() and function.bridges[-1] in wrappers:  # type: ignore[union-attr]
                function = function.__wrapped__  # type: ignore[union-attr]
                vars(module)[name] = MethodType(function, module)
            if function is not None and function is getattr(type(module), name, None):
                del vars(module)[name]


def _weight_dtypes(module: nn.Module) -> set[torch.dtype]:
    return _float_dtypes([p for p in module.parameters() if not quantised.is_packed(p)])


def bridge(model: nn.Module, changed: bool) -> None:
    """Bridge the dtypes of `model`. `changed` says whether the policy cast any of its weights."""
    dtypes = _weight_dtypes(model)
    if dtypes.isdisjoint(HALF_DTYPES):
        if changed:
            for name in _entry_points(model):
                _wrap(model, name, _fp32_inputs)
        return

    def visit(module: nn.Module, inside_frozen: bool) -> None:
        frozen = not any(p.requires_grad for p in module.parameters())
        owns_weights = next(module.parameters(recurse=False), None) is not None
        own_dtypes = _weight_dtypes(module)
        top_of_frozen = frozen and not inside_frozen and not own_dtypes.isdisjoint(HALF_DTYPES)
        if quantised.is_4bit(module):  # it casts its inputs itself
            return
        if isinstance(module, nn.Embedding):
            if changed and module.weight.dtype in HALF_DTYPES:
                _wrap(module, "forward", _fp32_lookup)
        elif top_of_frozen or (owns_weights and (changed or frozen)):
            vars(module)["_accel_ext_dtypes"] = frozenset(own_dtypes)
            wrapper = _promoting_norm if is_norm(module) and torch.float32 not in own_dtypes else _promoting
            for name in _entry_points(module) if top_of_frozen else ("forward",):
                _wrap(module, name, wrapper)
        for child in module.children():
            visit(child, frozen and not isinstance(module, nn.ModuleList | nn.ModuleDict) and module is not model)

    visit(model, False)
