"""Bases in 4 or 8 bits: those that `--load_in_4bit` quantises as they load, and checkpoints that come that way."""

import functools
import importlib.util
import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState, is_initialized
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..causal_lm.planned_4bit import settings_for
from ..precision.policy import AUTOCAST_DTYPES
from .errors import RecipeError
from .options import Options
from .tensor_files import Stored, spec_of

# What a quantised tensor has beside it, by what replaces the end of its key.
_COMPANION = re.compile(
    r"(?<=weight)(\.(nested_)?(absmax|quant_map)|\.quant_state\.\w+|_format|_scale_inv)$|(?<=proj)(_scale_inv|_scales)$"
    r"|(?<=\.)(SCB|activation_scale)$"
)
WIDENED = ("fp8", "mxfp4")  # They have no backward pass, but transformers can load them as ordinary weights.


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
    return getattr(config, "quantization_config", None) or {}


def method_of(config: PreTrainedConfig) -> str | None:
    """How the checkpoint is quantised, if it is. Early bitsandbytes checkpoints do not say."""
    return _settings(config).get("quant_method", "bitsandbytes") if _settings(config) else None


def stored_bits(config: PreTrainedConfig) -> int | None:
    """4 or 8 for a checkpoint that bitsandbytes quantised."""
    return (4 if _settings(config).get("load_in_4bit") else 8) if method_of(config) == "bitsandbytes" else None


def bits_of(options: Options, config: PreTrainedConfig) -> int | None:
    """4 or 8 if the run trains on a quantised base."""
    return 4 if options.load_in_4bit else stored_bits(config)


def check(options: Options, config: PreTrainedConfig) -> None:
    """Refuse what cannot be trained, before anything is loaded."""
    name, method = options.model_name_or_path, method_of(config)
    if method not in (None, "bitsandbytes", *WIDENED):
        raise RecipeError(
            f"{name}: is quantised with {method}, which cannot be trained here; "
            "pass the original model with --load_in_4bit, or a bitsandbytes checkpoint"
        )
    if options.load_in_4bit and method and stored_bits(config) != 4:
        raise RecipeError(f"{name}: is already quantised in another way; leave out --load_in_4bit")
    if not bits_of(options, config):
        return
    if not options.uses_lora:
        what = "--load_in_4bit quantises the model" if options.load_in_4bit else f"{name}: is quantised"
        raise RecipeError(f"{what}, and quantised weights cannot be trained; pass --lora_rank to train adapters on it")
    if not importlib.util.find_spec("bitsandbytes"):
        raise RecipeError("a quantised model needs bitsandbytes; run `pip install 'accel_ext[bitsandbytes]'`")
    if is_initialized() and AcceleratorState().is_fsdp2:
        raise RecipeError("a quantised model cannot be sharded by FSDP2; launch with DDP, where each GPU holds it all")


def loading_arguments(options: Options, config: PreTrainedConfig) -> dict[str, Any]:
    """The keywords of `from_pretrained`. A quantised model cannot be moved freely, so it is loaded where it runs."""
    if method_of(config) in WIDENED:
        _settings(config)["dequantize"] = True
    if not bits_of(options, config):
        return {}
    arguments: dict[str, Any] = {"device_map": {"": PartialState().device}}
    if not stored_bits(config):
        precision = AcceleratorState().mixed_precision if is_initialized() else options.mixed_precision
        arguments["quantization_config"] = settings_for(
            config, True, AUTOCAST_DTYPES.get(str(precision), torch.float32)
        )
    return arguments


def _widened(parts: dict[str, Stored], dtype: torch.dtype, is_transposed: bool) -> Tensor:
    """`parts` has the quantised tensor under an empty name, and its companions under the ends of their keys."""
    tensors = {name: part.read() for name, part in parts.items()}
    packed = tensors.pop("")
    if ".absmax" in tensors:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState.from_dict({name[1:]: x for name, x in tensors.items()}, packed.device)
        weight = dequantize_4bit(packed, state)
    elif "SCB" in tensors:
        weight = packed * (tensors["SCB"][:, None] / 127)
    elif "_scales" in tensors:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        weight = convert_moe_packed_tensors(packed, tensors["_scales"])
    else:  # fp8, with a scale for each block
        scales = tensors["_scale_inv"]
        scales = torch.atleast_2d((scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float())
        blocks = packed.float().unflatten(-1, (scales.shape[-1], -1)).unflatten(-3, (scales.shape[-2], -1))
        weight = (blocks * scales[..., None, :, None]).view(packed.shape)
    return (weight.T if is_transposed else weight).to(dtype)


def dequantised(stored: Mapping[str, Stored], config: PreTrainedConfig, model: PreTrainedModel) -> dict[str, Stored]:
    """The tensors of a quantised checkpoint as those of a plain one, in the dtype that its config names."""
    if not method_of(config):
        return dict(stored)
    groups: dict[str, dict[str, Stored]] = {}
    for key, place in stored.items():
        end = found[0] if (found := _COMPANION.search(key)) else ""
        stem = key.removesuffix(end).removesuffix("_blocks")
        groups.setdefault(stem + "weight" * stem.endswith("."), {})[end] = place
    # bitsandbytes turns GPT-2's layers into linear ones.
    transposed = tuple({name.rpartition(".")[2] + ".weight" for name, m in model.named_modules() if type(m) is Conv1D})
    dtype, plain = config.dtype or torch.bfloat16, {}
    for key, parts in groups.items():
        if "" not in parts:
            continue
        if parts.keys() <= {"", "activation_scale"}:
            plain[key] = parts[""]
            continue
        shape, is_transposed = parts[""].spec.shape, bool(stored_bits(config)) and key.endswith(transposed)
        if state := next((part for name, part in parts.items() if name.startswith(".quant_state")), None):
            shape = json.loads(bytes(state.read().tolist()))["shape"]
        elif "_scales" in parts:  # [experts, outputs, blocks, bytes], with two weights in a byte
            shape = torch.Size([shape[0], 2 * shape[2] * shape[3], shape[1]])
        elif "_scale_inv" in parts and not parts[""].spec.is_floating_point():
            raise ValueError(f"{key} is packed in a way that cannot be exported")
        spec = spec_of(shape[::-1] if is_transposed else shape, dtype)
        plain[key] = Stored(parts[""].file, spec, functools.partial(_widened, parts, dtype, is_transposed))
    return plain
