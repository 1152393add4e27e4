"""A 4-bit model with no weights, for the memory plan. transformers chooses the layers, and bitsandbytes the sizes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from accel_ext._private import torch_ops
from accel_ext.precision.layers import four_bit

_NESTED_BLOCK = 256


def settings_for(config: PreTrainedConfig, load_in_4bit: bool, dtype: torch.dtype) -> Any:
    """The `BitsAndBytesConfig` of a 4-bit checkpoint, or else the recipe's if `load_in_4bit`, or else `None`."""
    from transformers import BitsAndBytesConfig

    own = getattr(config, "quantization_config", None) or {}
    own = own if isinstance(own, dict) else own.to_dict()
    if not (own.get("load_in_4bit") or load_in_4bit):
        return None
    if own and not own.get("load_in_4bit"):
        raise ValueError("load_in_4bit cannot be applied to a checkpoint that is already quantised in another way.")
    try:
        import bitsandbytes  # noqa: F401
    except ImportError as error:
        raise ImportError("A 4-bit model needs bitsandbytes: pip install bitsandbytes") from error
    if own:
        return BitsAndBytesConfig.from_dict(own)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def replace_layers(model: PreTrainedModel, settings: Any) -> None:
    """Put in the 4-bit layers, as `from_pretrained` does around loading the weights."""
    from transformers.quantizers import AutoHfQuantizer

    model.hf_quantizer = quantiser = AutoHfQuantizer.from_config(settings, pre_quantized=False)
    quantiser.preprocess_model(model, device_map=None)
    quantiser.postprocess_model(model)


def unloaded_weight(shape: torch.Size) -> nn.Parameter:
    """A weight of fused experts that the recipe would quantise, as `fake_weight` takes it."""
    weight = nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)
    vars(weight).update(quant_state=None, blocksize=64, quant_type="nf4", compress_statistics=True)
    return weight


def fake_weight(weight: Any, dtype: torch.dtype) -> tuple[nn.Parameter, int]:
    """Under a fake tensor mode: the packed form of an unloaded `weight`, and its bytes, scales included."""
    from bitsandbytes.functional import QuantState

    kernels, nested = torch.ops.bitsandbytes, {}
    packed, scales = kernels.quantize_4bit(torch.empty(weight.shape), weight.blocksize, weight.quant_type, torch.uint8)
    if weight.compress_statistics:
        table = torch.empty(256)
        scales, own_scales = kernels.quantize_blockwise(scales, table, _NESTED_BLOCK)
        nested = {"offset": torch.empty(()), "state2": QuantState(own_scales, code=table, blocksize=_NESTED_BLOCK)}
    state = QuantState(scales, weight.shape, None, weight.blocksize, weight.quant_type, dtype, **nested)
    result = nn.Parameter(packed, requires_grad=False)
    vars(result)["quant_state"] = state
    tensors: list[Tensor] = [packed, *four_bit.scales_of(state)]
    return result, sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class OpenProducts(torch_ops.TorchDispatchMode):
    """Lets the modes around it see inside a 4-bit product, where the dequantised weight lives for a moment."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (four_bit.dequantise_and_multiply if func is four_bit.PRODUCT else func)(*args, **(kwargs or {}))
