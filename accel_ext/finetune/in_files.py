"""A model whose blocks' weights stay in the base's files, until FSDP2 shards them or they are quantised."""

import functools
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from accel_ext import Accelerator
from accel_ext._private import hf_transformers
from accel_ext.causal_lm.plan import fake_4bit
from accel_ext.precision.layers.quantised import is_4bit, is_packed
from accel_ext.precision.unread import Unread

from .config import adapter_files
from .config.options import Options
from .export.base_files import BaseFiles
from .files.weight_names import WeightNames
from .model import models, quantised
from .model.experts import expert_weights
from .model.vocabulary import grow, token_layers

Read = Callable[[], Tensor]


def can_wait(options: Options) -> bool:
    """Whether the weights have files to wait in, and nothing changes them first, as an adapter begun by PiSSA does."""
    start = adapter_files.read_config(options.adapter).init_lora_weights if options.adapter else True
    return options.model_name_or_path is not None and start in (True, False, "gaussian")


def _read(names: WeightNames, name: str, dtype: torch.dtype) -> Tensor:
    return names.read(name).to(dtype)


def _transposed(read: Read) -> Tensor:
    return read().T


def _stored_4bit(base: BaseFiles, key: str, device: torch.device) -> nn.Parameter:
    from bitsandbytes.functional import QuantState

    parts = {name: x.read().clone() for name, x in base.stored.items() if name.startswith(f"{key}.")}
    state, stored = QuantState.from_dict(parts, device), base.stored[key]
    size = torch.Size([stored.spec.nbytes, 1])
    return quantised.packed(
        Unread(lambda: stored.read().view(torch.uint8).view(size), size, torch.uint8, device), state
    )


def load_model(
    options: Options,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    dtype: torch.dtype | str,
    base: BaseFiles,
    accelerator: Accelerator,
) -> Any:
    """`models.load_model`, but fused experts are not read yet. Under FSDP2 only the embeddings and the head are."""
    device = accelerator.device
    if not isinstance(dtype, torch.dtype):
        dtype = config.dtype or next(x.spec.dtype for x in base.stored.values() if x.spec.is_floating_point())
    with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
        model = models.build_model(options, config, dtype)
    model.tie_weights()
    names, kept = base.names_for(model), hf_transformers.modules_kept_in_fp32(model, dtype)
    if quantised.bits_of(options, config):
        with torch.random.fork_rng([]):
            fake_4bit.replace_layers(model, quantised.settings(config))
    at_once = {weight for layer in token_layers(model).values() for weight in layer.parameters()}
    if not accelerator.is_fsdp2:
        at_once = set(model.parameters()) - set(map(model.get_parameter, expert_weights(model)))
    loaded: dict[Tensor, nn.Parameter] = {}
    for name, own in list(model.named_parameters(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        layer = model.get_submodule(path)
        if own not in loaded:
            kind = torch.float32 if any(fnmatchcase(f".{name}.", f"*.{part}.*") for part in kept) else dtype
            read = functools.partial(_read, names, name, kind)
            if not (is_4bit(layer) and attribute == "weight"):
                values = read().to(device, copy=True) if own in at_once else Unread(read, own.shape, kind, device)
                loaded[own] = nn.Parameter(values, own.requires_grad)
            elif quantised.stored_bits(config):
                loaded[own] = _stored_4bit(base, names.keys_of(name)[0], device)
            else:
                is_transposed = getattr(layer.source_cls, "__name__", "") == "Conv1D"
                loaded[own] = quantised.unread_4bit(
                    functools.partial(_transposed, read) if is_transposed else read, device
                )
            if is_packed(loaded[own]) and own in at_once:
                loaded[own] = quantised.for_bitsandbytes(loaded[own], layer)
        setattr(layer, attribute, loaded[own])
    for name, buffer in list(model.named_buffers()):
        path, _, attribute = name.rpartition(".")
        values = names.read(name) if name in names.aliases and names.stored_name(name) else buffer
        setattr(model.get_submodule(path), attribute, values.to(device, buffer.dtype, copy=True))
    grow(model, models.vocabulary_of(options, config, tokenizer))
    return model.train()
