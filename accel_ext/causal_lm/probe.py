"""Finding out, on a few tokens, which of our shortcuts give a model's own result."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _compat
from .._swap import swapped
from ..step.context import running
from . import attention
from .chunked import LogitRule
from .intercept import HeadCall, intercepted

_TOKENS = 8
_FIRST_DOCUMENT = 3
_WINDOW = 4
_MULTIPLIER_KEYS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


@dataclass(frozen=True)
class Abilities:
    """Which of our shortcuts give this model's own result."""

    rule: LogitRule | None  # None if the loss cannot be chunked
    why_not_chunked: str
    static_masks: bool
    separates_documents: bool
    longest_packed_row: float = math.inf  # in tokens


_known: weakref.WeakKeyDictionary[nn.Module, dict[Any, Abilities]] = weakref.WeakKeyDictionary()


def _candidate_rules(config: Any) -> list[LogitRule]:
    """One key multiplies in one family and divides in the next, so both are tried. The likeliest comes last."""
    config = config.get_text_config()
    values = [
        value for key in _MULTIPLIER_KEYS if isinstance(value := getattr(config, key, None), int | float) and value
    ]
    softcaps = dict.fromkeys([None, getattr(config, "final_logit_softcapping", None)])
    multipliers = [1.0, *(1 / value for value in values), *map(float, values)]
    return [LogitRule(multiplier, softcap) for multiplier in multipliers for softcap in softcaps]


def _find_rule(root: nn.Module, model: Any, ids: Tensor) -> tuple[LogitRule | None, str]:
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
    for rule in _candidate_rules(model.config):
        if torch.allclose(rule(ramp), finals[0][0, 0].float(), rtol=tolerance, atol=1e-5):
            return rule, ""
    return None, "it changes its logits in an unknown way"


def _logits(root: nn.Module, model: Any, static: bool, **inputs: Tensor) -> Tensor:
    with attention.static_masks(model, inputs) if static else contextlib.nullcontext(inputs) as arguments:
        return root(**arguments, use_cache=False).logits.float()


def _masks_agree(root: nn.Module, model: Any, ids: Tensor) -> bool:
    padding = torch.ones_like(ids)
    padding[:, :2] = 0
    for inputs in ({"input_ids": ids}, {"input_ids": ids, "attention_mask": padding}):
        ours, theirs = (_logits(root, model, static, **inputs)[:, 2:] for static in (True, False))
        if not torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True):
            return False
    return True


def _separates_documents(root: nn.Module, model: Any, ids: Tensor, static: bool) -> bool:
    """A document's logits must depend neither on the document before it nor on its place in the row."""
    first, second = ids[:, :_FIRST_DOCUMENT], ids[:, _FIRST_DOCUMENT:]

    def packed(*documents: Tensor) -> Tensor:
        positions = torch.cat([torch.arange(x.shape[1], device=ids.device) for x in documents]).unsqueeze(0)
        return _logits(root, model, static, input_ids=torch.cat(documents, dim=1), position_ids=positions)

    usual, other_neighbour = (packed(x, second)[:, _FIRST_DOCUMENT:] for x in (first, second[:, :_FIRST_DOCUMENT]))
    # Experts see other batches of tokens in the two runs, which rounds differently.
    tolerance = 1e-5 if not hasattr(model.config, "num_experts_per_tok") or model.dtype == torch.float32 else 2e-2
    if not torch.allclose(usual, other_neighbour, rtol=tolerance, atol=tolerance, equal_nan=True):
        return False
    # In another place, attention adds in another order. The median passes over a token that a router then sent astray.
    error = (packed(second, first)[:, :-_FIRST_DOCUMENT] - usual).norm(dim=-1) / usual.norm(dim=-1)
    is_fp32 = model.dtype == torch.float32 and not torch.is_autocast_enabled(ids.device.type) and not _casts(root)
    return not error.median() > (1e-3 if is_fp32 else 5e-2)


def _casts(root: nn.Module) -> bool:
    return any(module.weight.dtype != torch.float32 for module in root.modules() if isinstance(module, nn.Linear)) or (
        _compat.has_autocast_wrapper(root)
    )


def _longest_packed_row(config: Any) -> float:
    """Llama 4 counts its attention's chunks, and its temperature's steps, from the start of the row."""
    limits = [getattr(config, "attention_chunk_size", None)]
    limits += [config.floor_scale - 1] if getattr(config, "attn_temperature_tuning", False) else []
    return min(filter(None, limits), default=math.inf)


def _short_windows(config: Any) -> Any:
    """So that a few tokens reach past the sliding window, as a real row does."""
    window = vars(config).get("sliding_window")
    return swapped([(config, "sliding_window", _WINDOW)] if isinstance(window, int) and window > _WINDOW else [])


@contextlib.contextmanager
def _leaving_no_trace(root: nn.Module, device: torch.device) -> Iterator[None]:
    with (
        running(None),
        _compat.unobserved(),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        swapped((module, "training", False) for module in root.modules()),
    ):
        yield


def _attempt(probe: Any, *args: Any) -> Any:
    """A model that a probe breaks is one that the shortcut does not suit."""
    try:
        return probe(*args)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError, KeyError, IndexError):
        return None


def abilities(root: nn.Module, model: Any, device: torch.device) -> Abilities:
    """`model` is the transformers model inside `root`, which may be peft's wrapper of it."""
    key = attention.implementation_of(model.config), id(model.get_output_embeddings()), model.loss_function
    known = _known.setdefault(root, {})
    if key not in known:
        known[key] = _probe(root, model, device)
    return known[key]


def _probe(root: nn.Module, model: Any, device: torch.device) -> Abilities:
    if not _compat.has_values(next(model.parameters())):  # a memory plan, where only the shapes matter
        return Abilities(_candidate_rules(model.config)[-1], "", attention.can_serve(model), True)
    with _leaving_no_trace(root, device):
        ids = (torch.arange(_TOKENS, device=device) * 7 + 5).unsqueeze(0) % model.config.get_text_config().vocab_size
        rule, why_not = _attempt(_find_rule, root, model, ids) or (None, "its output projection cannot be taken over")
        config = model.config.get_text_config()
        with _short_windows(config):
            static = attention.can_serve(model) and bool(_attempt(_masks_agree, root, model, ids))
            separates = bool(_attempt(_separates_documents, root, model, ids, static))
        return Abilities(rule, why_not, static, separates, _longest_packed_row(config))
