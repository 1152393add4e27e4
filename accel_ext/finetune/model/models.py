"""Load the config, the tokenizer and the model that the options name."""

import contextlib
import copy
import difflib
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from accel_ext.data.chat.tokenizer import read_pretrained
from accel_ext.errors import brief
from accel_ext.finetune.config import adapter_files
from accel_ext.finetune.config.migrations import was_begun_by_0_1
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.load_errors import loading

from . import quantised
from .vocabulary import Vocabulary, grow, token_layers, with_tokens

_USUAL_BLOCK_SIZE = 1024
_RANDOM = re.compile(r"dropout|pdrop|layerdrop|jitter_noise|drop_path")


def _source(options: Options, name: str | None) -> dict[str, Any]:
    return {"trust_remote_code": options.trust_remote_code, "revision": adapter_files.revision_of(options, name)}


def _attention(options: Options) -> dict[str, str]:
    return {"attn_implementation": options.attn_implementation} if options.attn_implementation else {}


def load_config(options: Options) -> Any:
    name = options.config_name or options.model_name_or_path
    if name and (Path(name) / "adapter_config.json").is_file():
        raise RecipeError(f"{name}: holds an adapter, not a model; to carry on from it, pass it as --adapter")
    if name:
        flag = "--config_name" if options.config_name else "--model_name_or_path"
        flag += " and --model_revision" * bool(options.model_revision)
        flag += ", which by default is the base that the adapter names" * bool(options.adapter)
        with loading("model", name, flag):
            config = transformers.AutoConfig.from_pretrained(name, **_source(options, name))
    elif options.model_type in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(options.model_type)
    else:
        close = difflib.get_close_matches(str(options.model_type), list(transformers.CONFIG_MAPPING.keys()))
        raise RecipeError(f"unknown --model_type {options.model_type}; try {', '.join(close or ['gpt2', 'llama'])}")
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    masked = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    if masked or config.is_encoder_decoder or not (remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise RecipeError(f"{name or options.model_type}: is not a causal language model; pass a decoder-only one")
    try:
        if options.config_overrides:
            config.update_from_string(options.config_overrides)
    except Exception as error:  # The config's own validation has classes of its own.
        raise RecipeError(f"--config_overrides: {brief(error):.200}; pass pairs such as n_embd=64,n_layer=2") from error
    quantised.check(options, config)
    return config


def context_of(config: PreTrainedConfig) -> int | None:
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return context if context and context > 0 else None


def choose_block_size(options: Options, config: PreTrainedConfig) -> int:
    context = context_of(config)
    if options.block_size and context and options.block_size > context:
        raise RecipeError(
            f"--block_size {options.block_size} is beyond the model's context; pass --block_size {context} or less"
        )
    return options.block_size or min(_USUAL_BLOCK_SIZE, context or _USUAL_BLOCK_SIZE)


def _own_tokenizer(options: Options) -> str:
    """The one that the starting weights were trained with: the adapter's, or else the model's."""
    return str(adapter_files.holding(options, "tokenizer_config.json", "tokenizer.json"))


def tokenizer_source(options: Options) -> str:
    return options.tokenizer_name or _own_tokenizer(options)


def read_tokenizer(options: Options, name: str) -> Any:
    arguments = _source(options, name)
    if name == options.adapter:  # It has no model's config, and offline, transformers fails when it looks for one.
        arguments["config"] = transformers.PreTrainedConfig()
    with loading("tokenizer", name, "--tokenizer_name"):
        tokenizer = read_pretrained(name, **arguments)
    # Given only a config, transformers builds a tokenizer that knows its special tokens and nothing else.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise RecipeError(f"{name}: holds no tokenizer; pass --tokenizer_name")
    return tokenizer


def load_tokenizer(options: Options) -> Any:
    tokenizer = read_tokenizer(options, tokenizer_source(options))
    if options.chat_template:
        with loading("chat template", options.chat_template, "--chat_template"):
            tokenizer.chat_template = Path(options.chat_template).expanduser().read_text(encoding="utf-8-sig")
    return with_tokens(tokenizer, options.add_tokens) if options.add_tokens else tokenizer


def _starting_rows(options: Options, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    """The embeddings' rows before this run adds any. An adapter may have been trained with more or fewer."""
    rows = config.get_text_config().vocab_size
    if not options.adapter:
        return rows
    with torch.device("meta"):
        layers = list(token_layers(build_model(options, config)))
    if saved := adapter_files.saved_rows(options.adapter, layers):
        if saved < min(rows, tokenizer.vocab_size):
            raise RecipeError(
                f"{options.adapter}: was made for another model, with {saved:,} tokens, and does not fit "
                f"{options.model_name_or_path}, which has {rows:,}; pass its own base as --model_name_or_path"
            )
        return saved
    return max(
        [rows, *(1 + index for index in adapter_files.token_indices(adapter_files.read_config(options.adapter)))]
    )


def vocabulary_of(options: Options, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    """Work out how the run changes the vocabulary.

    New tokens are those of `--add_tokens`, and those that `--tokenizer_name` adds to the model's own tokenizer.

    If all weights train, the embeddings grow to fit any tokenizer. Otherwise they grow only by rows that train.
    """
    start, own = _starting_rows(options, config, tokenizer), None
    if options.model_name_or_path and (options.add_tokens or options.tokenizer_name):
        with contextlib.suppress(RecipeError):  # The model came without one.
            own = read_tokenizer(options, _own_tokenizer(options))
    named, unseen = tokenizer.convert_tokens_to_ids(list(options.add_tokens)), range(0)
    is_extended = own is not None and own.get_vocab().items() <= tokenizer.get_vocab().items()
    if own is not None and is_extended and not was_begun_by_0_1(options):
        unseen = range(len(own), len(tokenizer))
    new = {*named, *unseen}
    trains_all = not (options.uses_lora or options.freeze)
    rows = max(start, len(tokenizer) if trains_all else 1 + max(new, default=0))
    spellings = {}
    for token in sorted({*unseen, *(token for token in named if token >= start)}):
        pieces = [] if own is None else own(tokenizer.decode([token]), add_special_tokens=False)["input_ids"]
        spellings[token] = [piece for piece in pieces if piece < min(start, config.get_text_config().vocab_size)]
    return Vocabulary(rows, spellings, () if trains_all else tuple(sorted(new.union(range(start, rows)))))


def load_vocabulary(options: Options) -> Vocabulary:
    """`vocabulary_of`, for a caller that has only the options."""
    if not (options.add_tokens or options.tokenizer_name or options.adapter):
        return Vocabulary()
    return vocabulary_of(options, load_config(options), load_tokenizer(options))


def vocabulary_size(options: Options, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    return vocabulary_of(options, config, tokenizer).rows or config.get_text_config().vocab_size


def build_model(options: Options, config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> Any:
    """A model with new weights, or with none under `torch.device("meta")`."""
    try:
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=options.trust_remote_code, **_attention(options)
        )
    except (ValueError, ImportError, OSError) as error:
        if not (
            given := [f"--{name}" for name in ("attn_implementation", "config_overrides") if getattr(options, name)]
        ):
            raise
        raise RecipeError(f"the model cannot be built with {' and '.join(given)} ({brief(error):.300})") from error


def load_model(
    options: Options, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype | str
) -> Any:
    """Load the model with its weights.

    A quantised model goes straight to this process's device. Any other is loaded on the host.

    Kernels from the Hub are off, so that a run does not depend on whether `kernels` happens to be installed.
    """
    if (name := options.model_name_or_path) is None:
        model = build_model(options, config)
    else:
        own = copy.deepcopy(config)
        arguments = _source(options, name) | _attention(options) | quantised.loading_arguments(options, own)
        with loading("model", name, "--model_name_or_path"):
            model = transformers.AutoModelForCausalLM.from_pretrained(
                name, config=own, dtype=dtype, use_kernels=False, **arguments
            )
    grow(model, vocabulary_of(options, config, tokenizer))
    return model.train()


def detach_from_files(model: PreTrainedModel) -> None:
    """Copy the weights out of their files.

    On the host, weights are views of their files. Overwriting one would change even those that have been trained.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (torch.nn.Parameter, torch.Tensor):
            tensor.data = tensor.data.clone()


def turn_off_dropout(model: nn.Module) -> None:
    """Set every rate of dropout to zero.

    Noise in the model would count as a change from the reference. `eval()` would end activation checkpointing too.

    Many layers keep their rate as a plain number, or read it from the config. The export has a config of its own.
    """
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        config = vars(module).get("config")
        for owner in (module, config) if isinstance(config, PreTrainedConfig) else (module,):
            for name, value in list(vars(owner).items()):
                if isinstance(value, float) and _RANDOM.search(name):
                    setattr(owner, name, 0.0)
