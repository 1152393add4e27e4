"""Leaving the frozen base of a quantised model out of a checkpoint, and recognising that base when it resumes.

A few values of each tensor that is left out are saved in its place. A checksum would not do: quantising the same
weights on another device or in another dtype changes their last bits.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_ext._private import torch_fsdp
from accel_ext.errors import CheckpointError
from accel_ext.precision.layers import quantised
from accel_ext.precision.policy import name_some

from . import preflight

_FILE = "quantised_base.pt"
_VALUES = 64  # of each tensor
_CODES_THAT_MAY_DIFFER = 0.25
# bitsandbytes' settings as text, and a layer that peft has replaced, which may be a head with random weights.
_NOT_COMPARED = (".quant_state.", ".original_module.")

Sample = dict[str, Tensor]  # by key of the state dict


def _adapter_weights(model: nn.Module) -> set[Tensor]:
    """Return the weights of adapters. Even a frozen adapter is saved: it may have been trained earlier in the run."""
    parts = (getattr(m, name, None) for m in model.modules() for name in getattr(type(m), "adapter_layer_names", ()))
    return {p for part in parts if isinstance(part, nn.Module) for p in part.parameters()}


def _few_values(tensor: Tensor) -> Tensor:
    """Sample a tensor at even spaces, and at its end, where an embedding has the rows of added tokens."""
    flat = torch_fsdp.whole(tensor).detach().reshape(-1)
    flat = flat.view(torch.uint8) if quantised.is_packed(tensor) else flat
    count = min(_VALUES, len(flat))
    return flat[torch.arange(count, device=flat.device) * (len(flat) - 1) // max(count - 1, 1)].cpu()


def sample_of(model: nn.Module, optimizers: Sequence[Optimizer]) -> Sample:
    """Sample the model's frozen weights. The result is empty unless bitsandbytes has quantised the model."""
    packed = {name: p for name, p in model.named_parameters(remove_duplicate=False) if quantised.is_packed(p)}
    if not packed:
        return {}
    bases = [base for base in quantised.quantised_models(model) if any(map(quantised.is_packed, base.parameters()))]
    frozen = {p for base in bases for p in base.parameters() if not p.requires_grad} - _adapter_weights(model)
    frozen -= {p for optimizer in optimizers for p, state in optimizer.state.items() if state}  # it was trained once
    layers = tuple(name.removesuffix("weight") for name in packed)

    def is_base(name: str, value: Tensor) -> bool:
        if isinstance(value, nn.Parameter):
            return value in frozen or name in packed
        return name.startswith(layers)  # their scales

    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    return {name: _few_values(value) for name, value in state.items() if is_base(name, value)}


def write(folder: Path, samples: Sequence[Sample]) -> None:
    if any(samples):
        torch.save(list(samples), folder / _FILE)


def read(folder: Path, models: Sequence[nn.Module]) -> list[Sample]:
    """One for each model."""
    samples = preflight.read(folder / _FILE) if (folder / _FILE).is_file() else []
    return [*samples, *[{}] * len(models)][: len(models)]


def _drop(sample: Sample, module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    for name in sample:
        state.pop(name, None)


def _excuse(sample: Sample, module: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in sample]


@contextlib.contextmanager
def left_out(models: Sequence[nn.Module], samples: Sequence[Sample]) -> Iterator[None]:
    """In this block, the state dict of each model lacks the sampled tensors, and loading one does not miss them."""
    with contextlib.ExitStack() as stack:
        for model, sample in zip(models, samples, strict=True):
            if sample:
                stack.enter_context(model.register_state_dict_post_hook(functools.partial(_drop, sample)))
                stack.enter_context(model.register_load_state_dict_post_hook(functools.partial(_excuse, sample)))
        yield


def _agree(ours: Tensor, saved: Tensor) -> bool:
    if ours.shape != saved.shape or ours.is_floating_point() != saved.is_floating_point():
        return False
    if ours.is_floating_point():
        return torch.allclose(ours.float(), saved.float(), rtol=torch.finfo(torch.bfloat16).eps, atol=1e-6)
    return bool((ours != saved).sum() <= _CODES_THAT_MAY_DIFFER * len(ours))


def check(folder: Path, models: Sequence[nn.Module], samples: Sequence[Sample]) -> None:
    for model, sample in zip(models, samples, strict=True):
        state = model.state_dict(keep_vars=True) if sample else {}
        compared = (name for name in sample if not any(part in name for part in _NOT_COMPARED))
        if names := [n for n in compared if n not in state or not _agree(_few_values(state[n]), sample[n])]:
            raise CheckpointError(
                f"The checkpoint {folder} holds no copy of its quantised base, and this model's is another: it differs "
                f"in {name_some(names)}. Load the same model, with the same quantisation settings."
            )
