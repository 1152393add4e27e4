"""Bases in 4 or 8 bits: those that `--load_in_4bit` quantises as they load, and checkpoints that come that way."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState, is_initialized
from torch import Tensor, nn
from transformers import PreTrainedConfig

from accel_ext.causal_lm.plan.fake_4bit import settings_for
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.precision.policy import AUTOCAST_DTYPES
from accel_ext.precision.unread import Unread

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
        raise RecipeError("a quantised model needs bitsandbytes; run `pip install bitsandbytes`")
    if bits_of(options, config) == 8 and is_initialized() and AcceleratorState().is_fsdp2:
        raise RecipeError("an 8-bit model cannot be sharded by FSDP2; pass the original model with --load_in_4bit")


def loading_arguments(options: Options, config: PreTrainedConfig) -> dict[str, Any]:
    """The keywords of `from_pretrained`. A quantised model cannot be moved freely, so it is loaded where it runs."""
    if method_of(config) in WIDENED:
        _settings(config)["dequantize"] = True
    if not bits_of(options, config):
        return {}
    arguments: dict[str, Any] = {"device_map": {"": PartialState().device}}
    if not stored_bits(config):
        arguments["quantization_config"] = settings(config)
    return arguments


def settings(config: PreTrainedConfig) -> Any:
    """The `BitsAndBytesConfig` of a 4-bit run."""
    precision = AcceleratorState().mixed_precision if is_initialized() else "no"
    return settings_for(config, True, AUTOCAST_DTYPES.get(precision, torch.float32))


def packed(codes: Tensor, state: Any) -> nn.Parameter:
    """A 4-bit weight, with the attributes of bitsandbytes' own class that peft reads."""
    weight = nn.Parameter(codes, requires_grad=False)
    vars(weight).update(quant_state=state, quant_type=state.quant_type, compress_statistics=state.nested)
    return weight


def for_bitsandbytes(weight: Any, layer: Any) -> nn.Parameter:
    """A `packed` weight, read and in the class that the layer would have given it."""
    from bitsandbytes.nn import Params4bit

    state = weight.quant_state
    return Params4bit.from_prequantized(weight.clone(), state.as_dict(packed=True), device=weight.device, module=layer)


def quantise(values: Tensor) -> tuple[Tensor, Any]:
    """The codes and the scales that `--load_in_4bit` makes."""
    from bitsandbytes.functional import quantize_4bit

    return quantize_4bit(values.contiguous(), compress_statistics=True, quant_type="nf4")


def unread_4bit(read: Callable[[], Tensor], device: torch.device) -> nn.Parameter:
    """Quantise a weight, and keep only its scales. The codes are made again when they are needed."""
    codes, state = quantise(read().to(device))
    return packed(Unread(lambda: quantise(read().to(device))[0], codes.shape, codes.dtype, device), state)
