"""Checking the arguments of `make_step`, and unwrapping what `prepare` wrapped."""

import inspect
from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.utils import extract_model_from_parallel
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS
from torch.optim.lr_scheduler import ReduceLROnPlateau

from accel_ext._private import hf_accelerate
from accel_ext.optim.prepared import PreparedOptimizer

_OWN_THE_UPDATE = {
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.XLA: "XLA",
}


def foreign_engine(accelerator: Accelerator) -> str | None:
    """The name of the engine in use, if it owns the masters and the update itself."""
    if accelerator.distributed_type == DistributedType.FSDP and not accelerator.is_fsdp2:
        return "FSDP1"
    return _OWN_THE_UPDATE.get(accelerator.distributed_type)


def unsupported_engine(accelerator: Accelerator) -> str | None:
    """The name of what is in use, if a step cannot work with it."""
    if accelerator.parallelism_config and accelerator.parallelism_config.non_data_parallel_size > 1:
        return "tensor, context or sequence parallelism"
    return foreign_engine(accelerator) or ("fp8" if accelerator.mixed_precision == "fp8" else None)


def refuse_unsupported(accelerator: Accelerator, max_grad_norm: float | None) -> None:
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive, or None for no clipping, not {max_grad_norm}.")
    if name := unsupported_engine(accelerator):
        raise NotImplementedError(
            f"make_step is not available with {name}, which runs backward and the update in its own way. A stock loop "
            "(accelerator.backward, optimizer.step) works as it does with stock Accelerate."
        )


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def unwrap(model: object) -> tuple[nn.Module, DistributedDataParallel | None]:
    """The plain module, and the DDP wrapper that it was in."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"make_step takes one nn.Module, not {type(model).__name__}. Put several in an nn.ModuleDict.")
    plain = extract_model_from_parallel(model, keep_torch_compile=False)
    wrappers = (m for m in model.modules() if isinstance(m, DistributedDataParallel) and m.module is plain)
    return plain, next(wrappers, None)


def prepared_optimizers(accelerator: Accelerator, optimizer: Any) -> list[PreparedOptimizer]:
    known = [o for o in hf_accelerate.prepared(accelerator, "optimizers") if isinstance(o, PreparedOptimizer)]
    result = []
    for given in _as_list(optimizer):
        match = next((o for o in known if given is o or given is o.optimizer), None)
        if match is None:
            raise ValueError(
                f"{type(given).__name__} was not prepared. Pass it to accelerator.prepare() with its model."
            )
        if isinstance(match.optimizer, LBFGS):
            raise ValueError(
                "LBFGS evaluates the loss several times per update, which make_step cannot do. Use a stock loop."
            )
        result.append(match)
    if not result:
        raise ValueError("make_step needs an optimizer.")
    held = [p for o in result for p in {p for group in o.param_groups for p in group["params"]}]
    if len(held) != len(set(held)):
        raise ValueError("Two optimizers of one step hold the same parameter, which would be updated twice.")
    return result


def checked_schedulers(scheduler: Any, optimizers: Sequence[PreparedOptimizer]) -> list[Any]:
    schedulers = _as_list(scheduler)
    for given in schedulers:
        plain = getattr(given, "scheduler", given)
        needed = [
            name
            for name, parameter in inspect.signature(plain.step).parameters.items()
            if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        if isinstance(plain, ReduceLROnPlateau) or needed:
            raise ValueError(
                f"{type(plain).__name__} needs an argument, such as a metric. Leave it out of make_step and "
                "step it yourself: the step follows any change to the learning rate."
            )
        target = getattr(plain, "optimizer", None)
        if target is not None and not any(target is o or target is o.optimizer for o in optimizers):
            raise ValueError(f"{type(plain).__name__} was built on an optimizer that this step does not update.")
    return schedulers
