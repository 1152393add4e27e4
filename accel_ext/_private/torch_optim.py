"""torch's private APIs for optimizers and `GradScaler`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState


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


def step_hooks(optimizer: Any) -> list[Callable[..., Any]]:
    return [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]


def mark_optimizer_stepped(optimizer: Any) -> None:
    """Mark the optimizer as stepped, or its schedulers would warn that they were stepped first."""
    optimizer._opt_called = True
