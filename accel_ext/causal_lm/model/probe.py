"""Finding out, on a few tokens, which of our shortcuts give a model's own result."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from accel_ext._private import torch_nn, torch_ops
from accel_ext._swap import swapped
from accel_ext.capture.watch.user_code import is_users
from accel_ext.causal_lm.attention import masks, mixers, varlen
from accel_ext.causal_lm.attention.mixers import Mixer
from accel_ext.causal_lm.head import last_mlp
from accel_ext.causal_lm.head.chunked import LogitRule
from accel_ext.causal_lm.head.intercept import HeadCall, intercepted, no_logits
from accel_ext.causal_lm.head.last_mlp import LastMlp
from accel_ext.check.sample import TOKEN_TYPES
from accel_ext.fast_paths import Selection, selected
from accel_ext.precision.layers.quantised import without_repacking
from accel_ext.precision.layout import is_out_of_memory
from accel_ext.step.context import running

_TOKENS = 8
_FIRST_DOCUMENT = 3
_WINDOW = 4
_ROUNDING = (5e-3, 4e-2)  # of the logits, in fp16 or TF32 and in bf16
_MULTIPLIER_KEYS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


@dataclass(frozen=True)
class Capabilities:
    """Which of our shortcuts give this model's own result."""

    rule: LogitRule | None  # None if the loss cannot be chunked
    why_not_chunked: str
    static_masks: bool
    separates_documents: bool
    longest_packed_row: float = math.inf  # in tokens
    runs_padding_free: bool = False  # its examples can share one row, through `varlen`
    mixers: tuple[Mixer, ...] = ()  # the layers that need rows even then
    ignores_text_types: bool = False  # token types of 0, which mark text, can be left out
    last_mlp: LastMlp | None = None  # if it needs to run only where a label is predicted
    keeps_fully_masked: bool = False  # even a padding token that attends to nothing keeps its result there
    counts_positions: bool = False  # given no positions, it counts real tokens and not columns
    only_labels_count: bool = True  # its loss is the labels' cross-entropy, and nothing is added to that
    is_causal: bool = True  # with no mask, a token's logits do not depend on the tokens after it
    fully_masked_is_causal: bool = True  # nor do those of padding on the left, which attends to nothing
    dtype: torch.dtype = torch.float32  # in which it computes
    own_masks_separate: bool = False  # it keeps packed documents apart without our masks
    has_users_code: bool = False  # such as a hook, whose effect may depend on the shape of a tensor


def _candidate_rules(model: PreTrainedModel) -> list[LogitRule]:
    """One key multiplies in one family and divides in the next, so both are tried. The likeliest comes last."""
    config = model.config.get_text_config()
    found = (getattr(owner, key, None) for owner in (config, model) for key in _MULTIPLIER_KEYS)
    values = [value for value in dict.fromkeys(found) if isinstance(value, int | float) and value]
    softcaps = dict.fromkeys([None, getattr(config, "final_logit_softcapping", None)])
    multipliers = [1.0, *(1 / value for value in values), *map(float, values)]
    return [LogitRule(multiplier, softcap) for multiplier in multipliers for softcap in softcaps]


def _find_rule(root: nn.Module, model: PreTrainedModel, ids: Tensor) -> tuple[LogitRule | None, str]:
    """Feed known logits through the rest of the model. They are large, as a fresh model's own would hide a softcap."""
    vocabulary = model.config.get_text_config().vocab_size
    ramp = torch.linspace(-60, 60, vocabulary, dtype=torch.float32, device=ids.device)
    own_loss = model.loss_function
    finals: list[Tensor] = []
    extras: list[Tensor] = []

    def record(call: HeadCall, logits: Tensor) -> Tensor:
        finals.append(logits)
        return own_loss(logits=logits, labels=ids, vocab_size=vocabulary)

    for size in (1.0, 0.25):
        fed = (ramp * size).expand(*ids.shape, -1)
        with intercepted(model, functools.partial(lambda logits, hidden: logits.clone(), fed), record):
            loss = root(input_ids=ids, labels=ids, use_cache=False).loss
        if len(finals) != len(extras) + 1 or finals[-1].shape != fed.shape:
            return None, "it computes its loss in its own way"
        extras.append(loss.float() - F.cross_entropy(finals[-1][0, :-1].float(), ids[0, 1:]))
    # What the model adds, such as a router's auxiliary loss, is kept, as long as it does not depend on the logits.
    if not torch.allclose(extras[0], extras[1], atol=1e-4):
        return None, "its loss is not plain cross-entropy"
    tolerance = 4 * torch.finfo(finals[0].dtype).eps + 1e-6
    for rule in _candidate_rules(model):
        if torch.allclose(rule(ramp), finals[0][0, 0].float(), rtol=tolerance, atol=1e-5):
            return rule, ""
    return None, "it changes its logits in an unknown way"


def _adds_nothing(root: nn.Module, model: PreTrainedModel, ids: Tensor) -> bool:
    with intercepted(model, no_logits, lambda call, logits: logits.sum()):
        return bool(root(input_ids=ids, labels=ids, use_cache=False).loss == 0)


def _logits(root: nn.Module, model: PreTrainedModel, static: bool, **inputs: Tensor) -> Tensor:
    with masks.static_masks(model, inputs) if static else contextlib.nullcontext(inputs) as arguments:
        return root(**arguments, use_cache=False).logits.float()


def _is_causal(root: nn.Module, model: PreTrainedModel, ids: Tensor, **mask: Tensor) -> bool:
    other = torch.cat([ids[:, :_FIRST_DOCUMENT], ids[:, :-_FIRST_DOCUMENT]], dim=1)
    found, expected = (_logits(root, model, False, input_ids=x, **mask)[0, :_FIRST_DOCUMENT] for x in (other, ids))
    return not _errors(found, expected).median() > 1e-5


def _masks_agree(root: nn.Module, model: PreTrainedModel, ids: Tensor, tolerated: float | None) -> bool:
    """Whether our masks give the logits that transformers' own do.

    The two masks can lead to different kernels. In half precision that takes `tolerated`, for the median token.
    """
    padding = torch.ones_like(ids)
    padding[:, :2] = 0
    for inputs in ({"input_ids": ids}, {"input_ids": ids, "attention_mask": padding}):
        ours, theirs = (_logits(root, model, static, **inputs)[:, 1:] for static in (True, False))
        is_same = torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)
        if not (is_same or (tolerated is not None and _errors(ours, theirs).median() <= tolerated)):
            return False
    return True


def _separates_documents(root: nn.Module, model: PreTrainedModel, ids: Tensor, static: bool, tolerated: float) -> bool:
    """Whether a document's logits depend neither on the document before it nor on its place in the row."""
    first, second = ids[:, :_FIRST_DOCUMENT], ids[:, _FIRST_DOCUMENT:]

    def packed(*documents: Tensor) -> Tensor:
        positions = torch.cat([torch.arange(x.shape[1], device=ids.device) for x in documents]).unsqueeze(0)
        return _logits(root, model, static, input_ids=torch.cat(documents, dim=1), position_ids=positions)

    usual, other_neighbour = (packed(x, second)[:, _FIRST_DOCUMENT:] for x in (first, second[:, :_FIRST_DOCUMENT]))
    if not _is_unmoved(model, usual, other_neighbour):
        return False
    # In another place, attention adds in another order. The median passes over a token that a router then sent astray.
    return not _errors(packed(second, first)[:, :-_FIRST_DOCUMENT], usual).median() > tolerated


def _is_unmoved(model: PreTrainedModel, found: Tensor, expected: Tensor) -> bool:
    """Whether these logits are the same, when only another document's tokens were changed."""
    # Experts see other batches of tokens in the two runs, which rounds differently.
    has_experts = hasattr(model.config.get_text_config(), "num_experts_per_tok")
    tolerance = 2e-2 if has_experts and model.dtype != torch.float32 else 1e-5
    return torch.allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def _joining(root: nn.Module, model: PreTrainedModel, ids: Tensor, tolerated: float) -> dict[str, bool]:
    """A row that is padded on the left, and its tokens in a padding-free row after the last padding token."""
    places = torch.arange(_TOKENS, device=ids.device)
    real = (places >= _FIRST_DOCUMENT).unsqueeze(0)
    expected = _logits(root, model, True, input_ids=ids, attention_mask=real.long())[0, _FIRST_DOCUMENT - 1 :]
    offsets = torch.tensor([0, 2, 3, _TOKENS, _TOKENS], dtype=torch.int32, device=ids.device)
    layout = {"segment_offsets": offsets, "longest_segment": places.bool(), "fully_masked_tokens": places[None] == 2}
    # The right positions change nothing in the padded row, in any precision. RoBERTa's are neither of these.
    for counts in (False, True):
        positions = (real.cumsum(dim=1) - 1).clamp(min=0) if counts else places[None]
        told = _logits(root, model, True, input_ids=ids, attention_mask=real.long(), position_ids=positions)
        if not _errors(told[0, _FIRST_DOCUMENT:], expected[1:]).median() > 1e-6:
            break
    else:
        return {}
    with masks.static_masks(model, {"input_ids": ids}, layout) as arguments:
        logits = root(**arguments, position_ids=positions, use_cache=False).logits.float()
    errors = _errors(logits[0, _FIRST_DOCUMENT - 1 :], expected)
    joins = not errors[1:].median() > tolerated
    return {
        "runs_padding_free": joins,
        "keeps_fully_masked": joins and not counts and bool(errors[0] <= tolerated),
        "counts_positions": counts,
    }


def _joining_with_mixers(root: nn.Module, model: PreTrainedModel, ids: Tensor, tolerated: float) -> dict[str, Any]:
    """Two rows that are padded on the right, and their tokens in a padding-free row, from which the mixers get rows."""
    if not (found := mixers.find(model)):
        return {}
    places, width = torch.arange(_TOKENS, device=ids.device), _TOKENS - _FIRST_DOCUMENT
    to_rows = torch.stack([places[:width], places[_FIRST_DOCUMENT:]])
    from_rows = torch.cat([places[:_FIRST_DOCUMENT], width + places[:width]])
    offsets = torch.tensor([0, _FIRST_DOCUMENT, _TOKENS, _TOKENS], dtype=torch.int32, device=ids.device)
    layout = {"segment_offsets": offsets, "longest_segment": places.bool(), "to_rows": to_rows, "from_rows": from_rows}

    def packed(ids: Tensor) -> Tensor:
        with masks.static_masks(model, {"input_ids": ids}, layout, mixers=found) as arguments:
            return root(**arguments, position_ids=from_rows[None] % width, use_cache=False).logits[0].float()

    real = torch.stack([places[:width] < _FIRST_DOCUMENT, places[:width] < width])
    expected = _logits(root, model, False, input_ids=ids[0, to_rows], attention_mask=real.long())[real]
    usual, other_neighbour = packed(ids), packed(torch.cat([ids[:, -_FIRST_DOCUMENT:], ids[:, _FIRST_DOCUMENT:]], 1))
    is_apart = _is_unmoved(model, usual[_FIRST_DOCUMENT:], other_neighbour[_FIRST_DOCUMENT:])
    joins = is_apart and _errors(usual, expected).median() <= tolerated
    return {"runs_padding_free": True, "mixers": found} if joins else {}


def _ignores_text_types(root: nn.Module, model: PreTrainedModel, ids: Tensor, rounding: float | None) -> bool:
    """Whether a multimodal wrapper takes token types of 0 as it takes none. For PaliGemma they mark a prefix."""
    names = inspect.signature(type(model).forward).parameters.keys() & TOKEN_TYPES
    if not names or model.config.get_text_config() is model.config:
        return False
    with swapped([(model, "training", True), (model.base_model, "training", True)]):  # Some then insist on the types.
        without = _logits(root, model, False, input_ids=ids)
        given = [_logits(root, model, False, input_ids=ids, **{name: torch.zeros_like(ids)}) for name in names]
    return all(_errors(logits, without).max() <= (rounding or 1e-5) for logits in given)


def _last_mlp(root: nn.Module, model: PreTrainedModel, ids: Tensor, tolerated: float) -> LastMlp | None:
    """The last MLP, if it can run on some tokens alone. Its other outputs are made NaN, which any reader passes on."""
    if (found := last_mlp.find(model.get_decoder())) is None:
        return None
    is_skipped, calls = torch.arange(_TOKENS, device=ids.device) % 3 != 1, []

    def spoil(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        calls.append(module)
        return output.masked_fill(is_skipped[:, None].to(output.device), math.nan)

    expected = _logits(root, model, False, input_ids=ids)[0, ~is_skipped]
    with swapped(found.only_at((~is_skipped).nonzero()[:, 0])), found.layer.register_forward_hook(spoil):
        logits = _logits(root, model, False, input_ids=ids)[0, ~is_skipped]
    return found if len(calls) == 1 and _errors(logits, expected).max() <= tolerated else None


def _compute_dtype(root: nn.Module, model: PreTrainedModel, ids: Tensor) -> torch.dtype:
    """A prepared model turns autocast on inside its own forward, so it is asked there."""
    kind, found = ids.device.type, []

    def note(*_: Any) -> None:
        found.append(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype)

    with model.get_output_embeddings().register_forward_pre_hook(note):
        root(input_ids=ids, use_cache=False)
    return found[0]


def _kernel_works(config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> bool:
    if getattr(config, "is_heterogeneous", False):  # Gemma 4's heads have two widths.
        return all(_kernel_works(layer, dtype, device) for layer in config.per_layer_config)
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return varlen.works(heads, getattr(config, "num_key_value_heads", None) or heads, width, dtype, device)


def _longest_packed_row(config: PreTrainedConfig) -> float:
    """The longest row that can be packed.

    Llama 4 counts its attention's chunks, and its temperature's steps, from the start of the row.
    """
    limits = [getattr(config, "attention_chunk_size", None)]
    limits += [config.floor_scale - 1] if getattr(config, "attn_temperature_tuning", False) else []
    return min(filter(None, limits), default=math.inf)


def _short_windows(config: PreTrainedConfig) -> Any:
    """Shorten the sliding window for a while, so that a few tokens reach past it, as a real row does."""
    window = vars(config).get("sliding_window")
    return swapped([(config, "sliding_window", _WINDOW)] if isinstance(window, int) and window > _WINDOW else [])


@contextlib.contextmanager
def leaving_no_trace(root: nn.Module, device: torch.device) -> Iterator[None]:
    with (
        running(None),
        selected(Selection()),
        torch_ops.unobserved(),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        swapped((module, "training", False) for module in root.modules()),
        # Under checkpointing, activated LoRA leaves hooks for a backward pass that would never come.
        swapped((m, "gradient_checkpointing", False) for m in root.modules() if "gradient_checkpointing" in vars(m)),
        swapped(without_repacking(root)),
        swapped(torch_nn.hooks_kept(list(root.modules()), lambda hook: not is_users(hook))),
    ):
        yield


def _attempt(probe: Any, *args: Any) -> Any:
    """A model that a probe breaks is one that the shortcut does not suit."""
    try:
        return probe(*args)
    except (RuntimeError, TypeError, ValueError, AttributeError, KeyError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        return None


def probe(root: nn.Module, model: PreTrainedModel, device: torch.device) -> Capabilities:
    """Find the model's capabilities. `model` is the transformers model inside `root`. The user's hooks do not run."""
    if not torch_ops.has_values(next(model.parameters())):  # a memory plan, where only the shapes matter
        return Capabilities(_candidate_rules(model)[-1], "", masks.can_serve(model), True, own_masks_separate=True)
    with leaving_no_trace(root, device):
        ids = (torch.arange(_TOKENS, device=device) * 7 + 5).unsqueeze(0) % model.config.get_text_config().vocab_size
        rule, why_not = _attempt(_find_rule, root, model, ids) or (None, "its output projection cannot be taken over")
        config = model.config.get_text_config()
        dtype = _attempt(_compute_dtype, root, model, ids) or model.dtype
        tolerated, longest = 1e-3 if dtype == torch.float32 else 5e-2, _longest_packed_row(config)
        with _short_windows(config):
            rounding = None if dtype == torch.float32 and device.type == "cpu" else _ROUNDING[dtype == torch.bfloat16]
            static = masks.can_serve(model) and bool(_attempt(_masks_agree, root, model, ids, rounding))
            separates = bool(_attempt(_separates_documents, root, model, ids, static, tolerated))
            by_itself = separates and (not static or _attempt(_separates_documents, root, model, ids, False, tolerated))
            may_join = static and longest == math.inf and masks.implementation_of(config) == "sdpa"
            may_join = may_join and device.type in ("cpu", "cuda") and _attempt(_kernel_works, config, dtype, device)
            join = _joining if separates else _joining_with_mixers
            joining = (may_join and _attempt(join, root, model, ids, tolerated)) or {}
            ignores_types = static and _attempt(_ignores_text_types, root, model, ids, rounding)
        causal = bool(joining.get("runs_padding_free")) or bool(_attempt(_is_causal, root, model, ids))
        real = (torch.arange(_TOKENS, device=device) >= _FIRST_DOCUMENT).long()[None]
        fully_masked = bool(_attempt(functools.partial(_is_causal, attention_mask=real), root, model, ids))
        plain = rule is not None and bool(_attempt(_adds_nothing, root, model, ids))
        return Capabilities(
            rule,
            why_not,
            static,
            separates,
            longest,
            only_labels_count=plain,
            is_causal=causal,
            fully_masked_is_causal=fully_masked,
            dtype=dtype,
            own_masks_separate=bool(by_itself),
            last_mlp=_attempt(_last_mlp, root, model, ids, tolerated) if plain else None,
            ignores_text_types=bool(ignores_types),
            **joining,
        )
