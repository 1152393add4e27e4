"""FSDP2 state as one file of plain tensors per process. torch's own sharded format keeps its index in a pickle."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import torch_ops
from accel_ext.precision.manager import parameters_of


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def local_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: _local(value) for name, value in model.state_dict().items()}


def local_state(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> dict[str, Any]:
    return {
        "models": [local_weights(model) for model in models],
        "optimizers": [torch_ops.tree_map_only(Tensor, _local, optimizer.state_dict()) for optimizer in optimizers],
    }


@torch.no_grad()
def load_local_state(saved: dict[str, Any], models: Sequence[nn.Module], optimizers: Sequence[Any]) -> None:
    for model, weights in zip(models, saved["models"], strict=True):
        for name, shard in local_weights(model).items():
            shard.copy_(weights[name])
    for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
        parameters = parameters_of([optimizer])
        for index, entry in state["state"].items():
            for name, value in entry.items():
                if isinstance(value, Tensor) and name != "step" and value.shape == _local(parameters[index]).shape:
                    entry[name] = torch.empty_like(parameters[index])
                    _local(entry[name]).copy_(value)
                elif isinstance(value, Tensor):
                    entry[name] = value.clone()  # off the mapped file
        optimizer.load_state_dict(state)
