"""Calling a causal language model on a batch, with our masks and with its head taken over."""

import contextlib
import functools
import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedModel

from accel_ext import fast_paths
from accel_ext._private import torch_nn
from accel_ext._swap import Swap, swapped
from accel_ext.capture.inputs import Ragged
from accel_ext.causal_lm.attention import masks, varlen
from accel_ext.causal_lm.head.chunked import Head
from accel_ext.causal_lm.head.intercept import HeadCall, intercepted, no_logits
from accel_ext.check import sample
from accel_ext.check.sample import IGNORED, OFFSETS
from accel_ext.fast_paths import CannotCheck, FastPath
from accel_ext.precision.layers.bridges import is_kept_in_fp32
from accel_ext.step.context import current_step

from .capabilities import capabilities, draws_noise
from .probe import Capabilities

_ALWAYS_PASSED = ("input_ids", "attention_mask", "position_ids")
# What a transformers model takes through `**kwargs`.
_UNNAMED = (*OFFSETS, "shift_labels", "num_items_in_batch", "is_causal", "output_router_logits")
IS_A_SAMPLE, IS_UNPACKED = "accel_ext_sample", "accel_ext_unpacked"
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@functools.lru_cache(64)
def _forward_arguments(forward: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return frozenset(parameters).union(_ALWAYS_PASSED, _UNNAMED if takes_any else ()) - {"labels", "use_cache"}


class Model(NamedTuple):
    """A model as the user gave it, and what is known about it."""

    given: nn.Module
    root: nn.Module  # without its DDP or compile wrapper
    inner: Any  # the transformers model: `root` itself, or the one inside peft's wrapper. None if there is none.
    capabilities: Capabilities
    device: torch.device
    temperature: float = 1.0  # of `whole_logits`. The head's rule has it already.

    @property
    def _config(self) -> Any:
        return self.inner.config.get_text_config()

    @property
    def counts_tokens(self) -> bool:
        """Whether it adds a router's loss, in which every real token counts and no padding does."""
        return bool(getattr(self._config, "output_router_logits", False))

    @property
    def acts_on_whole_rows(self) -> bool:
        """Whether the model needs the rows as they came.

        Activated LoRA starts at a row's last invocation, and NEFTune scales its noise by the row's length.
        """
        if self.capabilities.has_users_code:
            return True
        adapters = getattr(self.root, "peft_config", {}).values()
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            return True
        with contextlib.suppress(NotImplementedError):
            embedding = self.inner.get_input_embeddings()
            return hasattr(embedding, "neftune_noise_alpha") and embedding.training
        return False

    @property
    def window(self) -> float:
        return getattr(self._config, "sliding_window", None) or math.inf

    @property
    def context(self) -> float:
        limit = getattr(self._config, "max_position_embeddings", None) or getattr(self._config, "max_seq_len", None)
        return max(limit or 0, 0) or math.inf

    @property
    def longest_unaffected_row(self) -> float:
        """The longest row that padding does not affect. Past it, dynamic RoPE goes by the last position."""
        rope = getattr(self._config, "rope_parameters", None) or {}
        kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]
        changing = (kind for kind in kinds if kind.get("rope_type") in ("dynamic", "longrope"))
        return min((kind.get("original_max_position_embeddings", self.context) for kind in changing), default=math.inf)

    @property
    def uses_sdpa(self) -> bool:
        return masks.implementation_of(self.inner.config) == "sdpa"

    @property
    def in_half(self) -> bool:
        return self.capabilities.dtype != torch.float32

    def can_pack(self) -> bool:
        dropout = self.inner.training and masks.has_dropout(self._config)
        if dropout and varlen.pays_for_the_longest(self.device, self.in_half):
            return False
        return self.capabilities.runs_padding_free and fast_paths.allows(FastPath.MASKS)

    def can_share_prefixes(self) -> bool:
        """Whether equal prefixes have one result, and the head can be told which labels they have."""
        is_allowed = fast_paths.allows(FastPath.SHARED_PREFIXES) and fast_paths.allows(FastPath.CHUNKED_HEAD)
        return is_allowed and not (self.counts_tokens or draws_noise(self.root))

    @property
    def unpad_key(self) -> str:
        """All that `unpad` goes by. Two models with the same key can run the same unpadded batch."""
        capabilities = self.capabilities
        joining = (
            self.can_pack(),
            bool(capabilities.mixers),
            capabilities.ignores_text_types,
            capabilities.keeps_fully_masked,
            capabilities.counts_positions,
            self.window,
            self.in_half,
            self.uses_sdpa,
        )
        causal = (
            capabilities.is_causal,
            capabilities.fully_masked_is_causal,
            self.longest_unaffected_row,
            self.acts_on_whole_rows,
        )
        return repr(
            (
                capabilities.rule is None,
                capabilities.only_labels_count,
                self.counts_tokens,
                self.context,
                joining,
                causal,
            )
        )

    def takes_over_the_head(self) -> bool:
        return self.capabilities.rule is not None and fast_paths.use(FastPath.CHUNKED_HEAD)

    def sampled(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """In a check: the batch with few labels, unless it is that already."""
        if not fast_paths.current().hides_labels or self.capabilities.rule is None or IS_A_SAMPLE in batch:
            return batch
        return {**sample.with_few_labels(batch), IS_A_SAMPLE: True}

    def needed_tokens(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor] | None:
        """For the plain model in a check: the tokens that the labels depend on, if the others can be left out."""
        if not fast_paths.current().cuts or self.capabilities.rule is None or sample.labels_of(batch) is None:
            return None
        if (
            not (self.capabilities.only_labels_count and self.capabilities.is_causal)
            or self.counts_tokens
            or self.acts_on_whole_rows
        ):
            return None
        return sample.needed_tokens(batch) if batch["labels"].shape[1] <= self.longest_unaffected_row else None

    def shortened(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The batch, `sampled` and cut down to `needed_tokens`."""
        batch = self.sampled(batch)
        return batch if (index := self.needed_tokens(batch)) is None else sample.cut(batch, index)

    @property
    def arguments(self) -> frozenset[str]:
        """The names of the entries that the model takes, besides the labels."""
        return _forward_arguments(type(self.inner or self.root).forward)

    def inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of the batch that the model is called with. The loss applies the divisor itself."""
        accepted = self.arguments - {"num_items_in_batch"}
        return {key: value for key, value in batch.items() if key in accepted and value is not None}

    @property
    def _always_with_a_head(self) -> dict[str, bool]:
        """The keywords that make the model call its head.

        In training, Liger's `forward` goes round the head and returns no logits, unless it is told not to.
        """
        forward = inspect.unwrap((self.inner or self.root).forward)
        takes_it = "skip_logits" in _forward_arguments(getattr(forward, "__func__", forward))
        return {"skip_logits": False} if takes_it else {}

    def _is_text(self, inputs: Mapping[str, Any]) -> bool:
        """Whether a multimodal wrapper is given text alone. It has masks of its own for anything else."""
        return self._config is self.inner.config or inputs.keys() <= {*_ALWAYS_PASSED, *_UNNAMED}

    @contextlib.contextmanager
    def masks_for(self, batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the arguments with which to call the model."""
        inputs, capabilities = self.inputs(batch), self.capabilities
        mask = inputs.get("attention_mask")
        is_usual = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
        # transformers' own masks look for packed documents only when they are given no attention_mask.
        needs_ours = "position_ids" in inputs and (mask is not None or not capabilities.own_masks_separate)
        static = capabilities.static_masks and is_usual and "is_causal" not in inputs and self._is_text(inputs)
        static = static and (fast_paths.use(FastPath.MASKS) or needs_ours or "segment_offsets" in batch)
        separates = capabilities.separates_documents if static else capabilities.own_masks_separate and mask is None
        separates = separates and inputs["input_ids"].shape[1] <= capabilities.longest_packed_row
        # Given a collator's offsets, a recurrent layer keeps the documents apart itself.
        is_safe = separates or IS_UNPACKED in batch or "to_rows" in batch or not inputs.keys().isdisjoint(OFFSETS)
        if "position_ids" in inputs and self.inner is not None and is_usual and not is_safe:
            _refuse_leaky_packing(inputs, self.inner)
        # The kernel for segments draws other dropout masks, and a hook would see the segments in place of a mask.
        takes_segments = capabilities.runs_padding_free and not (
            capabilities.has_users_code or masks.has_dropout(self._config)
        )
        scope = masks.static_masks(self.inner, inputs, batch, takes_segments, capabilities.mixers) if static else None
        with scope or contextlib.nullcontext(inputs) as arguments:
            yield arguments | self._always_with_a_head

    def _shortened_last_block(self, batch: Mapping[str, Any]) -> list[Swap]:
        """Return the swaps under which the last MLP runs only at the labels, if that is exact and saves work."""
        mlp, places, step = self.capabilities.last_mlp, batch.get("label_places"), current_step.get()
        if mlp is None or places is None or len(places) >= batch["input_ids"].numel():
            return []
        is_compiled = step is not None and step.compile is not None  # That block would need a graph of its own.
        if is_compiled or self.acts_on_whole_rows or draws_noise(self.root):
            return []
        return mlp.only_at(places) if fast_paths.use(FastPath.LAST_MLP) else []

    def with_head_replaced(self, batch: Mapping[str, Any], loss: Callable[[Tensor, Head], Tensor]) -> Tensor:
        """Run the model with `loss(hidden_states, head)` in place of its head and its cross-entropy.

        The hidden states are `[tokens, width]`, for the positions of `targets_of(batch)`. Returns the model's loss.
        """
        if (step := current_step.get()) is not None and isinstance(batch, Ragged):
            step.note_length(batch.length)  # The loss may have unpadded the batch itself.
        layer, places = self.inner.get_output_embeddings(), batch.get("label_places")
        own_forward, in_fp32 = layer.forward, is_kept_in_fp32(layer)

        def loss_function(call: HeadCall, _: Tensor) -> Tensor:
            assert call.hidden is not None and self.capabilities.rule is not None
            hidden, kind = call.hidden.flatten(0, -2), call.hidden.device.type
            dtype = hidden.dtype if call.weight is None else torch.promote_types(hidden.dtype, call.weight.dtype)
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and not in_fp32 else dtype
            head = Head(
                call.weight,
                call.bias,
                own_forward,
                self._config.vocab_size,
                self.capabilities.rule,
                dtype,
                places is not None,
            )
            if (counts := batch.get("label_counts")) is not None:
                head = head._replace(counts=counts.to(hidden.device))
            hidden = hidden if places is None else hidden.index_select(0, places.to(hidden.device))
            return loss(hidden, head).clone()  # a model may add its auxiliary loss in place

        # A compile wrapper from `prepare` would trace the swapped-in functions anew on every call.
        with (
            self.masks_for(batch) as arguments,
            intercepted(self.inner, no_logits, loss_function),
            swapped(self._shortened_last_block(batch)),
        ):
            model = torch_nn.without_compile_wrapper(self.given)
            return model(**arguments, labels=batch["labels"], use_cache=False, return_dict=True).loss

    def whole_logits(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Run the model with its own head. Returns `[rows * tokens, vocabulary]` logits, and any loss of its own."""
        root, labels, most = self.root, batch["labels"], fast_paths.current().most_logits
        if most is not None and self.capabilities.rule is not None and labels.numel() * self._config.vocab_size > most:
            raise CannotCheck("the batch cannot be cut short, and the plain model's logits would take too much memory")
        with self.masks_for(batch) as inputs:
            if self.capabilities.rule is None and root not in _warned:
                _warned.add(root)
                warnings.warn(
                    f"causal_lm_loss falls back to the full logits for {type(root).__name__}, because "
                    f"{self.capabilities.why_not_chunked}. The result is right, but takes more memory.",
                    stacklevel=4,
                )
            if hasattr(root, "config") and (isinstance(root, PreTrainedModel) or hasattr(root, "get_base_model")):
                output = self.given(**inputs, labels=labels, use_cache=False, return_dict=True)
            else:
                output = self.given(inputs["input_ids"], **{k: v for k, v in inputs.items() if k != "input_ids"})
        fields = output if isinstance(output, Mapping) else vars(output) if hasattr(output, "logits") else {}
        logits = fields.get("logits", output[0] if isinstance(output, tuple) else output)
        logits = logits if self.temperature == 1 else logits.float() / self.temperature
        return logits[:, -labels.shape[1] :].flatten(0, 1), fields.get(
            "loss"
        )  # prompt tuning puts its own tokens first


def inspect_model(model: nn.Module, device: torch.device | None = None) -> Model:
    """The first time, this runs the model on a few tokens."""
    # Unwrapping walks every submodule, and a step has already done it.
    is_plain = isinstance(model, PreTrainedModel) or hasattr(type(model), "get_base_model")
    inner = root = model if is_plain else extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(root, "get_base_model") and not getattr(root, "active_peft_config").is_prompt_learning:  # noqa: B009
        inner = root.get_base_model()  # type: ignore[operator]
    device = device or next(model.parameters()).device
    if not isinstance(inner, PreTrainedModel) or inner.get_output_embeddings() is None:
        return Model(
            model, root, None, Capabilities(None, "it is not a plain transformers model", False, False), device
        )
    return Model(model, root, inner, capabilities(root, inner, device), device)


def inspect_for_batch(model: nn.Module, batch: Mapping[str, Any], caller: str) -> Model:
    if not isinstance(batch, Mapping) or "input_ids" not in batch or "labels" not in batch:
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(f"{caller} needs a batch with input_ids and labels, but got {found}.")
    if batch["input_ids"].ndim != 2 or batch["labels"].shape != batch["input_ids"].shape:
        raise ValueError(
            f"input_ids and labels must both be [batch, tokens], with labels unshifted, but they are "
            f"{tuple(batch['input_ids'].shape)} and {tuple(batch['labels'].shape)}."
        )
    return inspect_model(model, batch["input_ids"].device)


def all_targets(batch: Mapping[str, Any]) -> Tensor:
    """For each position, flat, the label that it predicts."""
    if (shifted := batch.get("shift_labels")) is not None:
        return shifted.flatten().long()
    return F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED).flatten().long()


def targets_of(batch: Mapping[str, Any]) -> Tensor:
    """The same for the positions that the head runs on."""
    if "label_targets" in batch:
        return batch["label_targets"]
    targets, places = all_targets(batch), batch.get("label_places")
    return targets if places is None else targets[places]


def _refuse_leaky_packing(inputs: dict[str, Any], model: nn.Module) -> None:
    positions, mask = inputs["position_ids"], inputs.get("attention_mask")
    starts = positions.expand_as(inputs["input_ids"]) == 0
    if ((starts if mask is None else starts & mask.bool()).sum(dim=-1) > 1).any():
        raise ValueError(
            f"The batch packs several documents in a row, but {type(model).__name__} would let them see each other"
            f"{' when given an attention_mask' if mask is not None else ''}, or treat them by their place in it. "
            "Use one document per row."
        )
