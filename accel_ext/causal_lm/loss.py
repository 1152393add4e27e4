"""The next-token loss."""

import contextlib
import functools
import inspect
import math
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import _compat
from ..precision.bridges import is_kept_in_fp32
from ..step.context import Promises, promising
from ..step.types import WeightedLoss
from . import attention, chunked, families
from .chunked import IGNORED, LogitRule
from .intercept import HeadCall, intercepted, no_logits
from .probe import Abilities, abilities

_ALWAYS_PASSED = ("input_ids", "attention_mask", "position_ids")
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _transformers_model(root: nn.Module) -> Any:
    """The model itself, or the one inside a peft wrapper that only adds adapters."""
    if hasattr(root, "get_base_model") and not getattr(root, "active_peft_config").is_prompt_learning:  # noqa: B009
        root = root.get_base_model()  # type: ignore[operator]
    return root if isinstance(root, PreTrainedModel) and root.get_output_embeddings() is not None else None


def _inspect(model: nn.Module, device: torch.device) -> tuple[nn.Module, Any, Abilities]:
    # Unwrapping walks every submodule, and a step has already done it.
    is_plain = isinstance(model, PreTrainedModel) or hasattr(type(model), "get_base_model")
    root = model if is_plain else extract_model_from_parallel(model, keep_torch_compile=False)
    inner = _transformers_model(root)
    if inner is None:
        return root, None, Abilities(None, "it is not a plain transformers model", False, False)
    return root, inner, abilities(root, inner, device)


def supports_packing(model: nn.Module, tokens: int | None = None) -> bool:
    """Whether each document in a row, told apart by `position_ids`, gets the result that it would have alone.

    The answer is for rows of `tokens` tokens, or by default for rows of any length.
    """
    able = _inspect(model, next(model.parameters()).device)[2]
    return able.separates_documents and (tokens or math.inf) <= able.longest_packed_row


@functools.cache
def _forward_arguments(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _model_inputs(batch: Mapping[str, Any], target: nn.Module) -> dict[str, Any]:
    if not isinstance(batch, Mapping) or "input_ids" not in batch or "labels" not in batch:
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(f"causal_lm_loss needs a batch with input_ids and labels, but got {found}.")
    if batch["input_ids"].ndim != 2 or batch["labels"].shape != batch["input_ids"].shape:
        raise ValueError(
            f"input_ids and labels must both be [batch, tokens], with labels unshifted, but they are "
            f"{tuple(batch['input_ids'].shape)} and {tuple(batch['labels'].shape)}."
        )
    accepted = _forward_arguments(type(target).forward).union(_ALWAYS_PASSED) - {"labels", "use_cache"}
    return {key: value for key, value in batch.items() if key in accepted and value is not None}


def _refuse_leaky_packing(inputs: dict[str, Any], model: nn.Module) -> None:
    positions, mask = inputs["position_ids"], inputs.get("attention_mask")
    starts = positions.expand_as(inputs["input_ids"]) == 0
    if ((starts if mask is None else starts & mask.bool()).sum(dim=-1) > 1).any():
        raise ValueError(
            f"The batch packs several documents in a row, but {type(model).__name__} would let them see each other"
            f"{' when given an attention_mask' if mask is not None else ''}, or treat them by their place in it. "
            "Use one document per row."
        )


@promising(
    Promises(
        reads_no_python_state=True,
        compiles_itself=True,
        is_the_chunked_loss=True,
        is_finite_without_weight=True,
        untouched_layers=families.untouched_layers,
    )
)
@torch.compiler.disable  # it compiles its own kernels when a step does
def causal_lm_loss(model: nn.Module, batch: Mapping[str, Any]) -> WeightedLoss:
    """The mean next-token cross-entropy of any causal language model, without ever holding all the logits.

    `batch` has `input_ids` and `labels` (unshifted, -100 to ignore), and may have `attention_mask` and
    `position_ids`. Positions that restart at 0 mark packed documents. The weight is the number of label tokens; the
    metrics are `accuracy` and `correct`.
    """
    device = batch["input_ids"].device if isinstance(batch, Mapping) and "input_ids" in batch else None
    root, inner, able = _inspect(model, device or next(model.parameters()).device)
    inputs = _model_inputs(batch, inner or root)
    mask = inputs.get("attention_mask")
    static = able.static_masks and (mask is None or mask.ndim == 2)
    # transformers' own masks look for packed documents only when they are given no attention_mask.
    separates = able.separates_documents and (static or mask is None)
    separates = separates and inputs["input_ids"].shape[1] <= able.longest_packed_row
    if "position_ids" in inputs and inner is not None and not separates and (mask is None or mask.ndim == 2):
        _refuse_leaky_packing(inputs, inner)

    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED).flatten().long()
    weight = (targets != IGNORED).sum()
    count = weight.clamp(min=1).float()
    with attention.static_masks(inner, inputs) if static else contextlib.nullcontext(inputs) as arguments:
        if able.rule is not None:
            loss, correct = _chunked_loss(model, inner, arguments, batch["labels"], targets, count, able.rule)
        else:
            if root not in _warned:
                _warned.add(root)
                warnings.warn(
                    f"causal_lm_loss falls back to the full logits for {type(root).__name__}, because "
                    f"{able.why_not_chunked}. The result is right, but takes more memory.",
                    stacklevel=3,
                )
            loss, correct = _loss_from_logits(model, root, arguments, batch["labels"], targets, weight)
    return WeightedLoss(loss, weight, {"accuracy": correct / count, "correct": correct})


def _chunked_loss(
    model: nn.Module,
    inner: Any,
    inputs: dict[str, Any],
    labels: Tensor,
    targets: Tensor,
    count: Tensor,
    rule: LogitRule,
) -> tuple[Tensor, Tensor]:
    head = inner.get_output_embeddings()
    own_forward, in_fp32 = head.forward, is_kept_in_fp32(head)
    guesses = []

    def loss_function(call: HeadCall, _: Tensor) -> Tensor:
        assert call.hidden is not None
        hidden = call.hidden.flatten(0, -2)
        here, total = targets.to(hidden.device), count.to(hidden.device)
        if call.weight is None:
            vocabulary = inner.config.get_text_config().vocab_size
            loss, correct = chunked.module_loss(hidden, own_forward, vocabulary, here, total, rule)
        else:
            dtype = torch.promote_types(hidden.dtype, call.weight.dtype)
            if torch.is_autocast_enabled(hidden.device.type) and not in_fp32:
                dtype = torch.get_autocast_dtype(hidden.device.type)
            loss, correct = chunked.linear_loss(hidden, call.weight, call.bias, here, total, rule, dtype)
        guesses.append(correct)
        return loss.clone()  # a model may add its auxiliary loss in place

    # A compile wrapper from `prepare` would trace the swapped-in functions anew on every call.
    with intercepted(inner, no_logits, loss_function):
        output = _compat.without_compile_wrapper(model)(**inputs, labels=labels, use_cache=False, return_dict=True)
    return output.loss, guesses[0]


def _loss_from_logits(
    model: nn.Module, root: nn.Module, inputs: dict[str, Any], labels: Tensor, targets: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    if hasattr(root, "config") and (isinstance(root, PreTrainedModel) or hasattr(root, "get_base_model")):
        output = model(**inputs, labels=labels, use_cache=False, return_dict=True)
    else:
        rest = {key: value for key, value in inputs.items() if key != "input_ids"}
        output = model(inputs["input_ids"], **rest)
    fields = output if isinstance(output, Mapping) else vars(output) if hasattr(output, "logits") else {}
    logits = fields.get("logits", output[0] if isinstance(output, tuple) else output)
    logits = logits[:, -labels.shape[1] :].flatten(0, 1)  # prompt tuning puts its own tokens first
    loss = fields.get("loss")
    if loss is None:
        loss = F.cross_entropy(logits.float(), targets)
    return torch.where(weight > 0, loss, 0.0), (logits.argmax(dim=1) == targets).sum()
