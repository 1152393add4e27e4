"""A model's state dict as a checkpoint wants it."""

from typing import Any

from torch import Tensor, nn

from accel_ext.optim.buffers.flat import standalone


def master_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the state dict with fp32 masters. Tied weights stay one tensor, and nothing else shares a storage."""
    state = model.state_dict()
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = standalone(value)
    return state


def unshare_storage(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A `state_dict` hook for loading: safetensors refuses a model whose weights are slices of one tensor."""
    state.update({name: standalone(value) for name, value in state.items() if isinstance(value, Tensor)})
