"""Attention masks that never read from the device, and no mask at all for a plain causal batch.

transformers inspects the batch to decide whether it can drop the mask. Under capture it cannot look, so it builds a
dense mask, which costs the flash kernel. Here the batch's keys decide instead. Attention is still the model's own
function, unless a padding-free row or a sliding window goes to `varlen`.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.masking_utils import eager_mask, sdpa_mask

from accel_ext._private import hf_transformers, torch_dynamo
from accel_ext._swap import swapped
from accel_ext.causal_lm.head.chunked import planned_device
from accel_ext.fast_paths import FastPath, allows
from accel_ext.step.context import current_step

from . import varlen
from .mixers import Mixer, on_rows
from .varlen import Segments

_NAMES = {"sdpa": "accel_ext_sdpa", "eager": "accel_ext_eager"}
_MASKS_ONLY = "accel_ext_sdpa_masks"
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"  # before, only the flash and cuDNN kernels do

_sdpa = AttentionInterface()["sdpa"]


class _Batch(NamedTuple):
    is_padded: bool
    documents: Tensor | None  # [batch, tokens]: which packed document each token belongs to
    segments: Segments | None  # of a row that `unpad` joined
    keeps_our_kernels: bool
    takes_segments: bool  # the probe has seen the kernel for segments give this model's result


_batch: ContextVar[_Batch] = ContextVar("batch")


def _boolean_mask(**arguments: Any) -> Tensor:
    batch = _batch.get()
    if batch.segments is not None:
        return batch.segments._replace(window=arguments.get("local_size")).dense_mask(arguments["kv_length"])
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask = sdpa_mask(**arguments)
    if batch.documents is not None:
        mask = mask & (batch.documents[:, None, :, None] == batch.documents[:, None, None, :])
    return mask


def _mask_for_sdpa(**arguments: Any) -> Tensor | Segments | None:
    if (batch := _batch.get(None)) is None:  # the user's loss has gone on to call the model itself
        return sdpa_mask(**arguments)
    is_plain = arguments.get("allow_is_causal_skip", True)  # The model has laid no rule of its own over the mask.
    if batch.segments is not None and not is_plain:  # The probe meets this, and then no rows are joined.
        raise TypeError("attention over padding-free rows takes no mask but a causal one, with or without a window")
    if batch.segments is not None and batch.keeps_our_kernels:
        return batch.segments._replace(window=arguments.get("local_size"))
    if batch.segments is not None or batch.is_padded or not is_plain:
        return _boolean_mask(**arguments)
    rows, tokens, window = arguments["batch_size"], arguments["kv_length"], arguments.get("local_size")
    if batch.documents is None and (window is None or tokens <= window):
        return None
    if batch.documents is not None or not (batch.keeps_our_kernels and batch.takes_segments):
        return _boolean_mask(**arguments)
    device = arguments["attention_mask"].device
    offsets = torch.arange(rows + 1, dtype=torch.int32, device=device) * tokens
    return Segments(offsets, torch.empty(tokens, dtype=torch.bool, device=device), None, window)


def _mask_for_eager(dtype: torch.dtype = torch.float32, **arguments: Any) -> Tensor:
    if _batch.get(None) is None:
        return eager_mask(dtype=dtype, **arguments)
    mask = _boolean_mask(**arguments)
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, torch.finfo(dtype).min)


def takes_groups(capability: tuple[int, int] | None, dtype: torch.dtype) -> bool:
    """Whether a fused kernel takes fewer key heads than query heads, on a GPU of this capability or else on a CPU.

    Where none does, torch falls to a kernel that holds every score, and memory grows with the square of the length.
    """
    return capability is None or _EFFICIENT_TAKES_GROUPS or (capability >= (8, 0) and dtype != torch.float32)


@torch.compiler.assume_constant_result  # a bool: Dynamo in torch 2.11 fails on a tuple
def _takes_groups_on(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda":
        has_flash = torch.backends.cuda.is_flash_attention_available()  # without it, any card is as a T4
        return takes_groups(torch.cuda.get_device_capability(device) if has_flash else (7, 5), dtype)
    if planned_device.get() == "cuda":
        return takes_groups(torch.cuda.get_device_capability() if torch.cuda.is_available() else (8, 0), dtype)
    return takes_groups(None, dtype)


def _has_grouped_kernel(value: Tensor) -> bool:
    kind = value.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    return _takes_groups_on(value.device, dtype)


def _sdpa_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> Any:
    has_extras = any(kwargs.get(name) is not None for name in ("softcap", "position_bias", "s_aux"))
    is_plain = not (args or has_extras or key.shape != value.shape)
    if isinstance(attention_mask, Segments):
        if not is_plain:  # the probe meets this, and then no rows are joined
            raise TypeError("attention over padding-free rows takes no bias, cap or values of another width")
        dropout = kwargs.get("dropout") or 0.0
        return varlen.attend(query, key, value, attention_mask, kwargs.get("scaling"), dropout), None
    if attention_mask is None and not args and key.shape[1] != query.shape[1] and not _has_grouped_kernel(value):
        key, value = (repeat_kv(x, query.shape[1] // x.shape[1]) for x in (key, value))
        if kwargs.get("is_causal") is None:
            kwargs["is_causal"] = getattr(module, "is_causal", True)
        module = None  # or transformers would take its keys for grouped still
    elif attention_mask is not None and query.is_cuda and query.shape[2] % 128 == 64:
        # cuDNN's backward gives NaN with a mask at these lengths (pytorch/pytorch#196678).
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return _sdpa(module, query, key, value, attention_mask, *args, **kwargs)
    return _sdpa(module, query, key, value, attention_mask, *args, **kwargs)


def _eager_attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Each model defines its own, beside its attention class."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)


AttentionInterface.register(_NAMES["sdpa"], _sdpa_attention)
AttentionInterface.register(_NAMES["eager"], _eager_attention)
AttentionInterface.register(_MASKS_ONLY, _sdpa)
AttentionMaskInterface.register(_NAMES["sdpa"], _mask_for_sdpa)
AttentionMaskInterface.register(_MASKS_ONLY, _mask_for_sdpa)
AttentionMaskInterface.register(_NAMES["eager"], _mask_for_eager)


def implementation_of(config: PreTrainedConfig) -> str | None:
    """The language model's own choice of attention, even while one of ours stands in for it."""
    name = getattr(config.get_text_config(), hf_transformers.ATTENTION_NAME, None)
    return next((own for own, ours in _NAMES.items() if ours == name), name)


def can_serve(model: PreTrainedModel) -> bool:
    """Whether the model goes through transformers' attention interface with an implementation that takes a mask."""
    config = model.config
    return (
        implementation_of(config) in _NAMES
        and (model.is_backend_compatible() or hasattr(sys.modules[type(model).__module__], "ALL_ATTENTION_FUNCTIONS"))
        and not getattr(config, "reorder_and_upcast_attn", False)  # GPT-2 looks for the name "eager"
    )


def documents_of(position_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    if attention_mask is None:
        starts = position_ids.diff(dim=-1, prepend=position_ids[:, :1] - 1) != 1
    else:  # padding has arbitrary positions, and that on the left is part of the first document
        starts = (position_ids == 0) & attention_mask.bool() & (attention_mask.bool().cumsum(dim=-1) > 1)
    return starts.cumsum(dim=-1)


def has_dropout(config: PreTrainedConfig) -> bool:
    return any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop"))


@contextlib.contextmanager
def static_masks(
    model: PreTrainedModel,
    inputs: dict[str, Any],
    layout: Mapping[str, Any] | None = None,
    takes_segments: bool = False,
    mixers: Sequence[Mixer] = (),
) -> Iterator[dict[str, Any]]:
    """Yield the inputs with which to call the model. `layout` is the whole batch, with what `unpad` added to it."""
    input_ids, mask, positions = inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids")
    documents = segments = None
    if layout is not None and "segment_offsets" in layout:
        segments = Segments(
            layout["segment_offsets"], layout["longest_segment"], layout.get("fully_masked_tokens"), None
        )
        torch_dynamo.mark_rows_dynamic(segments.offsets, segments.longest)
        if "to_all" in layout:
            segments = segments._replace(to_all=layout["to_all"], to_distinct=layout["to_distinct"])
            torch_dynamo.mark_rows_dynamic(layout["to_all"])
        mask = layout.get("counted_tokens")  # only a router's loss looks at it
    elif positions is not None:
        documents = documents_of(positions.expand_as(input_ids), mask)
    name = _NAMES[str(implementation_of(model.config))]
    step = current_step.get()
    # A block that is recomputed in backward must run the same kernels. Without a step it will find the model's own.
    scope = step.until_backward_ends if step else None
    if scope is None and name == _NAMES["sdpa"] and torch.is_grad_enabled():
        name = _MASKS_ONLY if any(map(hf_transformers.is_recomputed, model.modules())) else name
    our_kernels = name != _MASKS_ONLY and allows(FastPath.MASKS)
    token = _batch.set(_Batch(mask is not None, documents, segments, our_kernels, takes_segments))
    try:
        with contextlib.ExitStack() as until_return:
            config = model.config.get_text_config()
            (scope or until_return).enter_context(swapped([(config, hf_transformers.ATTENTION_NAME, name)]))
            if layout is not None and "to_rows" in layout:
                until_return.enter_context(swapped(on_rows(mixers, layout["to_rows"], layout["from_rows"])))
            # Given no mask, transformers reads position_ids from the device to look for packing.
            yield {**inputs, "attention_mask": torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask}
    finally:
        _batch.reset(token)
