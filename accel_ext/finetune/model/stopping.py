"""The tokens on which the trained model must stop writing."""

import contextlib
import copy
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from accel_ext.data import DataError, Splits, stop_tokens
from accel_ext.finetune.config.options import Options


def trained_stops(options: Options, data: Splits, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end a turn or a document in this run's labels, the usual one first."""
    if tokenizer.chat_template and (data.chat or options.chat_template or options.parse_special_tokens):
        labels = data.label_ids()
        with contextlib.suppress(DataError):  # data that needed such a token has been refused already
            if stops := [token for token in stop_tokens(tokenizer, options.eos_token) if token in labels]:
                return stops
    return [data.pad_id]  # which is the token that ends a document


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def stop_on(
    stops: list[int], generation: GenerationConfig, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> Any:
    """Set them in both configs, where `generate` and servers look, and return a tokenizer that has them too.

    The model's own stay.
    """
    known = as_list(generation.eos_token_id)
    if not set(stops) <= set(known):
        generation.eos_token_id = list(dict.fromkeys([*stops, *known]))
        if generation.pad_token_id is None and known:  # `generate` pads with the first EOS
            generation.pad_token_id = known[0]
    if stops[0] not in as_list(getattr(config, "eos_token_id", None)):
        config.eos_token_id = stops[0]
    if tokenizer.eos_token_id not in stops:
        tokenizer = copy.deepcopy(tokenizer)
        previous, tokenizer.eos_token = tokenizer.eos_token, tokenizer.convert_ids_to_tokens(stops[0])
        tokenizer.pad_token = tokenizer.pad_token or previous
        if previous and tokenizer.chat_template:
            tokenizer.chat_template = _writing(previous, tokenizer.chat_template)
    return tokenizer


def _writing(eos_token: str, template: str | dict[str, str]) -> Any:
    """The template, with its `eos_token` fixed as the one that it wrote in training."""
    if isinstance(template, dict):
        return {name: _writing(eos_token, source) for name, source in template.items()}
    return f"{{% set eos_token = {eos_token!r} %}}{template}" if "eos_token" in template else template
