"""New tokens: adding them to the tokenizer, and giving them rows in the embeddings and the head."""

import contextlib
import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from tokenizers import normalizers, pre_tokenizers
from torch import nn
from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase

from accel_ext.data.chat.reasoning import inline_reasoning
from accel_ext.data.chat.template import ANSWER, FOLLOW_UP, QUESTION, Refusal, Template
from accel_ext.data.records.messages import Message
from accel_ext.finetune.errors import RecipeError

ROWS = "trainable_tokens_delta"  # peft's name for the trained rows of a frozen layer, though they replace its own


@dataclass(frozen=True)
class Vocabulary:
    """How a run changes the embeddings and the head. The default changes nothing."""

    rows: int | None = None
    # For each token that the model has never seen, the tokens that used to spell it.
    spellings: dict[int, list[int]] = field(default_factory=dict)
    # The tokens whose rows train even where the rest of the layer is frozen.
    trained: tuple[int, ...] = ()


def token_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The embeddings and then the head, by name."""
    names = {module: name for name, module in model.named_modules()}
    return {names[layer]: layer for layer in (model.get_input_embeddings(), model.get_output_embeddings())}


def _framing(tokenizer: PreTrainedTokenizerBase, tokens: tuple[str, ...]) -> set[str]:
    """Those that the chat template writes around a turn. Some templates write tags of reasoning there too."""
    template, text = Template(tokenizer), ""
    turns = [Message("user", [QUESTION]), Message("assistant", [ANSWER]), Message("user", [FOLLOW_UP])]
    with contextlib.suppress(Refusal):
        text = template.render(list(map(template.spell, turns))) if tokenizer.chat_template else ""
    tags = (token for token in tokens if token.startswith(("<", "[")) and token in text)
    return {tag for tag in tags if not inline_reasoning(f"</{tag.strip('</>')}>")}


def _adds_space_after(tokenizer: PreTrainedTokenizerBase, token: str) -> bool:
    ids = tokenizer(f"{token}a", add_special_tokens=False)["input_ids"]
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)).endswith(" a")


def _add_space_only_at_start(tokenizer: PreTrainedTokenizerBase) -> None:
    """Make the tokenizer add a space only at the start of a text.

    Some tokenizers start the text anew after each added token, and so put a space there, which the data lacks.
    """
    backend = tokenizer.backend_tokenizer
    steps: Any = backend.pre_tokenizer
    for step in steps if hasattr(steps, "__getitem__") else [steps]:
        if isinstance(step, pre_tokenizers.Metaspace):
            step.prepend_scheme = "first"
        elif isinstance(step, pre_tokenizers.ByteLevel):
            step.add_prefix_space = tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = False
    if steps is None and backend.normalizer and backend.normalizer.normalize_str("a b") == "▁a▁b":  # as in Llama 2
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.legacy = tokenizer.init_kwargs["legacy"] = False  # Some classes build those steps again from this.


def with_tokens(tokenizer: PreTrainedTokenizerBase, tokens: tuple[str, ...]) -> PreTrainedTokenizerBase:
    """The tokenizer with `--add_tokens`. Their spelling is one token in any text, and decoding keeps them.

    Tokens that frame a turn or a document are special instead, so that no text can pass for them.
    """
    plain = set(tokens) - _framing(tokenizer, tokens) - set(tokenizer.special_tokens_map.values())
    tokenizer.extra_special_tokens = [token for token in tokenizer.extra_special_tokens if str(token) not in plain]
    known = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    for token in tokens:
        strips = {side: getattr(known.get(token), side, False) for side in ("lstrip", "rstrip")}
        tokenizer.add_tokens(AddedToken(token, special=token not in plain, normalized=False, **strips))
    tokenizer = copy.deepcopy(tokenizer)  # Only a copy forgets that a token used to be special.
    if plain and tokenizer.is_fast and _adds_space_after(tokenizer, min(plain)):
        _add_space_only_at_start(tokenizer)
    for token in tokens:
        if (written := tokenizer.decode([tokenizer.convert_tokens_to_ids(token)])).strip() != token.strip():
            raise RecipeError(
                f"--add_tokens {token!r}: this tokenizer would decode that token as {written!r}; spell it in ASCII"
            )
    return tokenizer


def resize(model: PreTrainedModel, vocabulary: Vocabulary) -> None:
    if vocabulary.rows not in (None, model.config.get_text_config().vocab_size):
        if not model.get_output_embeddings().weight.is_floating_point():
            raise RecipeError("this checkpoint's head is quantised, so it cannot take new tokens; use the original")
        model.resize_token_embeddings(vocabulary.rows, mean_resizing=False)


@torch.no_grad()
def grow(model: PreTrainedModel, vocabulary: Vocabulary) -> None:
    """Start each new token at the mean of the tokens that spelled it, or else of all tokens.

    In the head, such a row's logit is the mean of theirs, so the new token is never likelier than all of them.
    """
    before = model.config.get_text_config().vocab_size
    resize(model, vocabulary)
    after = model.config.get_text_config().vocab_size
    if after <= before and not vocabulary.spellings:
        return
    for weight in dict.fromkeys(weight for layer in token_layers(model).values() for weight in layer.parameters()):
        if len(weight) != after:  # such as a norm inside the embedding layer
            continue
        mean = weight[:before].mean(dim=0, dtype=torch.float32)
        weight[before:] = mean
        if weight.ndim == 2:  # An adapter holds no bias for its tokens, so a bias stays as transformers would make it.
            for token, pieces in vocabulary.spellings.items():
                weight[token] = weight[pieces].float().mean(dim=0) if pieces else mean
