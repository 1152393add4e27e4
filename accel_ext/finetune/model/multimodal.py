"""Checkpoints that also see or hear, tuned on text alone."""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from accel_ext._private import hf_transformers

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def whole_class(config: PreTrainedConfig, loaded: nn.Module) -> Any:
    """The checkpoint's own class, if `AutoModelForCausalLM` gave only the language model inside it, as for Qwen3.5."""
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    is_partial = config.get_text_config() is not config and type(loaded.config) is not type(config)
    return kind if is_partial else None


def towers(model: PreTrainedModel) -> list[str]:
    """The names of the largest modules that text never reaches: encoders of images or sound, and their projections."""
    if model.config.get_text_config() is model.config:
        return []
    used = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}

    def unused_in(module: nn.Module, prefix: str) -> list[str]:
        if used.isdisjoint(module.parameters()):
            return [prefix] if next(module.parameters(), None) is not None else []
        children = module.named_children()
        return [name for part, child in children for name in unused_in(child, f"{prefix}.{part}".lstrip("."))]

    return unused_in(model, "")


def names_in_whole(text: PreTrainedModel, whole: PreTrainedModel) -> dict[str, str]:
    """For the decoder and the head of the language model alone: what each is called in the whole model."""

    def decoder_and_head(model: PreTrainedModel) -> tuple[str, str]:
        names = {module: name for name, module in model.named_modules()}
        # For Llama 4 and Mllama, `get_decoder` gives the model itself.
        return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]

    return dict(zip(decoder_and_head(text), decoder_and_head(whole), strict=True))


def moved(name: str, moves: dict[str, str], wrapper: str = "") -> str | None:
    """What `name`, which starts with `wrapper`, becomes under these moves of modules. None if it is in none of them."""
    for old, new in moves.items():
        if f"{name}.".startswith(f"{wrapper}{old}."):
            return wrapper + new + name.removeprefix(wrapper + old)
    return None


def lacks_processor(source: str | None) -> bool:
    return source is not None and not any(hf_transformers.file_if_present(source, name) for name in _PROCESSOR_FILES)
