"""What the files of `--adapter` say, read with no model at hand."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from transformers.utils import cached_file

from accel_ext._private import hf_transformers
from accel_ext.errors import brief
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.load_errors import loading

from .options import Options

if TYPE_CHECKING:
    from peft import LoraConfig

T = TypeVar("T", bound=Options)
# What follows a layer's name in the name of its own weight, under any of peft's wrappers.
OWN_WEIGHT = re.compile(r"\.((token_adapter\.)?base_layer\.|original_module\.)?(weight|bias)")
# Starts that change the base's weights by chance or by data, which peft would do anew at each load.
_UNREPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga", "loftq")


def read_config(adapter: str) -> "LoraConfig":
    import peft

    if Path(adapter).is_file():
        raise RecipeError(f"{adapter}: is a file; pass the adapter's folder as --adapter")
    if Path(adapter).is_dir() and not (Path(adapter) / "adapter_config.json").is_file():
        fix = "pass a model as --model_name_or_path, and a checkpoint of all weights as --resume_from_checkpoint"
        raise RecipeError(f"{adapter}: holds no adapter_config.json, so it is no adapter; {fix}")
    with loading("adapter", adapter, "--adapter"):
        path = Path(cached_file(adapter, "adapter_config.json"))
        try:
            config = peft.PeftConfig.from_pretrained(str(path.parent))
        except (TypeError, KeyError) as error:
            raise ValueError(f"peft does not understand its adapter_config.json: {brief(error)}") from error
    kind, task = (getattr(value, "value", value) for value in (config.peft_type, config.task_type))
    if kind != "LORA":
        raise RecipeError(f"{adapter}: is a {kind} adapter; --adapter takes LoRA adapters only")
    if task not in (None, "CAUSAL_LM"):
        raise RecipeError(f"{adapter}: was made for another model, whose task is {task}; pass a causal LM's adapter")
    start = config.init_lora_weights
    if isinstance(start, str) and start.startswith(_UNREPEATABLE):
        raise RecipeError(
            f"{adapter}: was trained on a base that its start, {start}, had changed in a way that cannot be repeated "
            "from these files; save it as a plain LoRA adapter, with peft's path_initial_model_for_weight_conversion"
        )
    return config


def read_weights(adapter: str) -> dict[str, torch.Tensor]:
    from peft.utils import load_peft_weights

    with loading("adapter", adapter, "--adapter"), torch.device("cpu"):
        for name in ("adapter_model.safetensors", "adapter_model.bin"):
            if path := hf_transformers.file_if_present(adapter, name):
                return load_peft_weights(str(Path(path).parent), device="cpu")
        raise ValueError("it has neither adapter_model.safetensors nor adapter_model.bin")


def holding(options: Options, *names: str) -> str | None:
    """The adapter if it has one of these files, and otherwise the model."""
    has_one = options.adapter and any(hf_transformers.file_if_present(options.adapter, name) for name in names)
    return options.adapter if has_one else options.model_name_or_path


def revision_of(options: Options, name: str | None) -> str | None:
    """The revision of the repository `name` that was asked for, or else that on which the adapter was trained."""
    if options.model_revision and name == options.model_name_or_path:
        return options.model_revision
    config = read_config(options.adapter) if options.adapter else None
    return config.revision if config and config.base_model_name_or_path == name else None


def token_indices(config: "LoraConfig") -> list[int]:
    """The tokens whose rows the adapter trains, in any layer."""
    indices = config.trainable_token_indices or []
    return [index for each in indices.values() for index in each] if isinstance(indices, dict) else list(indices)


def saved_rows(adapter: str, layers: list[str]) -> int | None:
    """The number of tokens in the embeddings or the head that the adapter holds, given those two layers' names."""
    pattern = rf"\.({'|'.join(name.rpartition('.')[2] for name in layers)}){OWN_WEIGHT.pattern}$"
    return next((len(weight) for name, weight in read_weights(adapter).items() if re.search(pattern, name)), None)


def with_adapter(options: T, given: set[str]) -> T:
    """The options with the adapter's base and LoRA settings filled in. Those `given` by the user must agree with it."""
    adapter = str(options.adapter)
    adapter = str(path.resolve()) if (path := Path(adapter).expanduser()).exists() else adapter
    config = read_config(adapter)
    own = {"lora_rank": config.r, "lora_alpha": float(config.lora_alpha), "lora_dropout": float(config.lora_dropout)}
    own |= {"use_dora": config.use_dora, "use_rslora": config.use_rslora}
    for name, value in own.items():
        if name in given and getattr(options, name) != value:
            raise RecipeError(
                f"--{name} {getattr(options, name):g} contradicts the adapter, which has {value:g}; leave the flag out"
            )
    base = options.model_name_or_path or config.base_model_name_or_path
    if not base:
        raise RecipeError(f"{adapter}: does not name its base model; pass --model_name_or_path")
    return replace(options, adapter=adapter, model_name_or_path=base, **own)


def refuse_the_demonstration(options: Options) -> None:
    """Refuse an adapter with no data. It would be trained on the demonstration's text."""
    if options.only_merges and options.max_train_steps != 0:
        raise RecipeError(
            "--adapter needs data to train on; pass --train_file or --dataset_name, or just --merge_lora to merge it"
        )
