"""torch's private APIs for modules, their hooks and DDP."""

import collections
import gc
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

NORM_BASES = (nn.modules.batchnorm._NormBase,)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GRADIENT_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
COMPILED_CALL = "_compiled_call_impl"


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether any hook runs with this module, be it one that is on every module."""
    return any(getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in _HOOKS)


def own_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The live dicts of a module's parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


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


def broadcast_ddp_buffers(ddp: DistributedDataParallel) -> None:
    """Broadcast the buffers as DDP does before each forward, so that BatchNorm's statistics agree on every process."""
    wanted = ddp.forward_sync_buffers if hasattr(ddp, "forward_sync_buffers") else ddp.broadcast_buffers
    if wanted and ddp.modules_buffers:
        ddp._sync_buffers()


def has_hooks_after_accumulation(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)
