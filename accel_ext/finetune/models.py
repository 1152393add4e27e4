"""Load the config, the tokenizer and the model that the options name."""

import copy
import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import RepositoryNotFoundError
from safetensors import SafetensorError

from .errors import RecipeError, brief
from .options import Options

_USUAL_BLOCK_SIZE = 1024


@contextmanager
def _loading(what: str, name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "mismatch" not in str(error):  # Weights that do not fit the config.
            raise
        cause = brief(error)
        if isinstance(error.__cause__, RepositoryNotFoundError) or "Repo id must" in cause:
            cause = "it is neither a folder nor a Hub repository that you can read"
        raise RecipeError(f"{name}: cannot load the {what} ({cause:.300}); check {flag}") from error


def load_config(options: Options) -> Any:
    name = options.config_name or options.model_name_or_path
    if name and (Path(name) / "adapter_config.json").is_file():
        raise RecipeError(f"{name}: holds an adapter, not a model; resume its run, or export that with --merge_lora")
    if name:
        with _loading("model", name, "--config_name" if options.config_name else "--model_name_or_path"):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=options.trust_remote_code)
    elif options.model_type in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(options.model_type)
    else:
        close = difflib.get_close_matches(str(options.model_type), list(transformers.CONFIG_MAPPING.keys()))
        raise RecipeError(f"unknown --model_type {options.model_type}; try {', '.join(close or ['gpt2', 'llama'])}")
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    masked = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    if masked or config.is_encoder_decoder or not (remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise RecipeError(f"{name or options.model_type}: is not a causal language model; pass a decoder-only one")
    return config


def context_of(config: Any) -> int | None:
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return context if context and context > 0 else None


def choose_block_size(options: Options, config: Any) -> int:
    context = context_of(config)
    if options.block_size and context and options.block_size > context:
        raise RecipeError(
            f"--block_size {options.block_size} is beyond the model's context; pass --block_size {context} or less"
        )
    return options.block_size or min(_USUAL_BLOCK_SIZE, context or _USUAL_BLOCK_SIZE)


def load_tokenizer(options: Options) -> Any:
    name = str(options.tokenizer_name or options.model_name_or_path)
    with _loading("tokenizer", name, "--tokenizer_name"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=options.trust_remote_code)
    # Given only a config, transformers builds a tokenizer that knows its special tokens and nothing else.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise RecipeError(f"{name}: holds no tokenizer; pass --tokenizer_name")
    if options.chat_template:
        with _loading("chat template", options.chat_template, "--chat_template"):
            tokenizer.chat_template = Path(options.chat_template).expanduser().read_text(encoding="utf-8-sig")
    return tokenizer


def vocabulary_size(options: Options, config: Any, tokenizer: Any) -> int:
    """The embeddings grow to fit the tokenizer, but only if all weights train: frozen new rows would stay random."""
    rows = config.get_text_config().vocab_size
    return rows if options.lora_rank or options.freeze else max(rows, len(tokenizer))


def build_model(options: Options, config: Any) -> Any:
    """A model with new weights, or with none under `torch.device("meta")`."""
    return transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config), dtype=torch.float32, trust_remote_code=options.trust_remote_code
    )


def load_model(options: Options, config: Any, tokenizer: Any, dtype: torch.dtype | str, kind: Any = None) -> Any:
    """`kind` is a class to load with, in place of `AutoModelForCausalLM`."""
    if options.model_name_or_path is None:
        model = build_model(options, config)
    else:
        with _loading("model", options.model_name_or_path, "--model_name_or_path"):
            model = (kind or transformers.AutoModelForCausalLM).from_pretrained(
                options.model_name_or_path,
                config=copy.deepcopy(config),
                dtype=dtype,
                trust_remote_code=options.trust_remote_code,
            )
    if (rows := vocabulary_size(options, config, tokenizer)) > config.get_text_config().vocab_size:
        model.resize_token_embeddings(rows)
    return model.train()
