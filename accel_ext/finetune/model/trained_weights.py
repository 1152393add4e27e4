"""The weights that a run has trained, taken from the prepared model and put back into it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from accel_ext import Accelerator
from accel_ext._private import torch_fsdp
from accel_ext.distributed import all_or_none
from accel_ext.finetune.files import tensor_files
from accel_ext.precision import compact
from accel_ext.precision.layers.quantised import is_packed
from accel_ext.precision.unread import Unread

_GATHERED = ".gathered.safetensors"
Weights = dict[str, Tensor]  # by the names of the unwrapped model. Read each through `on_host`.


def live_weights(accelerator: Accelerator, model: nn.Module) -> Weights:
    """The model's own tensors, but for the frozen weights of its base. Nothing is copied."""
    plain = accelerator.unwrap_model(model, keep_torch_compile=False)
    state, named = plain.state_dict(keep_vars=True), dict(plain.named_parameters(remove_duplicate=False))
    # A frozen part of an adapter is kept: it was drawn at random, so it cannot be loaded again.
    frozen = {name for name, weight in named.items() if not weight.requires_grad and ".lora_" not in name}
    # Beside its parameters, a quantised layer has scales and settings in the state dict.
    quantised_layers = tuple(name.removesuffix("weight") for name, weight in named.items() if is_packed(weight))
    return {
        name: named.get(name, tensor)
        for name, tensor in state.items()
        if name not in frozen and (name in named or not name.startswith(quantised_layers))
    }


def _master_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.requires_grad else tensor.dtype


def on_host(tensor: Tensor) -> Tensor:
    """The whole master, which may be the tensor's own memory. For a sharded one, every process must call this."""
    if isinstance(tensor, Unread):
        return tensor.values_now()
    return torch_fsdp.whole(compact.master_of(tensor) if compact.is_compact(tensor) else tensor.detach()).cpu()


def trained_weights(accelerator: Accelerator, model: nn.Module) -> Weights:
    """A copy of `live_weights` on the host. Every process calls this, and the main one gets it."""
    if not (accelerator.is_main_process or accelerator.is_fsdp2):
        return {}
    tensors = ((name, on_host(tensor)) for name, tensor in live_weights(accelerator, model).items())
    return {name: tensor.clone() for name, tensor in tensors if accelerator.is_main_process}


@contextlib.contextmanager
def gathered(accelerator: Accelerator, model: nn.Module, folder: Path) -> Iterator[Weights]:
    """`live_weights` that the main process can read alone. Shards are joined one at a time, in a file in `folder`."""
    weights = live_weights(accelerator, model)
    if not accelerator.is_fsdp2:
        yield weights
        return
    tensors = ((name, on_host(tensor)) for name, tensor in weights.items())
    places = {
        name: tensor_files.Stored(_GATHERED, tensor_files.spec_of(x.shape, _master_dtype(x)))
        for name, x in weights.items()
    }
    with contextlib.ExitStack() as stack:

        def join() -> Weights:
            try:
                if not accelerator.is_main_process:
                    return {}
                stack.callback((folder / _GATHERED).unlink, missing_ok=True)
                tensor_files.write(folder, places, tensors)
                stored = tensor_files.stored_in([folder / _GATHERED])
                return {name: Unread(x.read, x.spec.shape, x.spec.dtype, "cpu") for name, x in stored.items()}
            finally:
                for _ in tensors:  # The other processes wait for this one at each tensor.
                    pass

        yield all_or_none(join, (OSError,), OSError)


@torch.no_grad()
def put_back(accelerator: Accelerator, model: nn.Module, weights: Weights) -> None:
    """Load those of `weights` that are among the model's `live_weights`. Every process calls this with the same."""
    state = {}
    for name, own in live_weights(accelerator, model).items():
        if name in weights:
            state[name] = torch_fsdp.part_of(weights[name].to(_master_dtype(own)), own)
    accelerator.unwrap_model(model, keep_torch_compile=False).load_state_dict(state, strict=False)
