"""Read the tensors of a quantised checkpoint as those of a plain one."""

import functools
import json
import re
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accel_ext.finetune.files.tensor_files import Stored, spec_of
from accel_ext.finetune.model.quantised import method_of, stored_bits

# What a quantised tensor has beside it, by what replaces the end of its key.
_COMPANION = re.compile(
    r"(?<=weight)(\.(nested_)?(absmax|quant_map)|\.quant_state\.\w+|_format|_scale_inv)$|(?<=proj)(_scale_inv|_scales)$"
    r"|(?<=\.)(SCB|activation_scale)$"
)


def _widened(parts: dict[str, Stored], dtype: torch.dtype, is_transposed: bool) -> Tensor:
    """Dequantise one tensor.

    `parts` has the quantised tensor under an empty name, and its companions under the ends of their keys.
    """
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
