"""Find out before training what would stop the export."""

import contextlib
import copy
import dataclasses
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from accelerate import PartialState
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..distributed import all_or_none
from ..precision.layout import GIB
from .adapting import adapt
from .errors import RecipeError, brief
from .export import DTYPES, is_adapter_only, loaded_dtype, merged, saved_dtype, write_settings
from .loading import loading
from .models import build_model, vocabulary_of
from .options import Options


def rehearse(options: Options, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, stops: list[int]) -> None:
    """Make all of the export that needs no weights: the merge on a skeleton, and every small file."""
    with torch.device("meta"), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        model = build_model(options, config)
        if options.merge_lora:
            unfrozen = dataclasses.replace(options, freeze=())
            model = adapt(model, unfrozen, vocabulary_of(options, config, tokenizer))
            try:
                model = merged(model)
            except (RuntimeError, ValueError, TypeError) as error:
                raise RecipeError(
                    f"peft cannot merge this adapter ({brief(error):.200}); leave out --merge_lora"
                ) from error
    if name := options.model_name_or_path:
        # transformers takes the settings from the model's config if there is no such file, or if it is no JSON.
        with loading("generation config", name, "its generation_config.json"), contextlib.suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            write_settings(model, options, config, tokenizer, Path(folder), stops)
            if not is_adapter_only(options):
                copy.deepcopy(model.config).save_pretrained(folder)
        except (ValueError, TypeError) as error:
            raise RecipeError(
                f"the export would fail ({brief(error):.300}); correct the model's config or its tokenizer"
            ) from error


def shortages(options: Options, config: PreTrainedConfig, skeleton: PreTrainedModel, folder: Path) -> Iterator[str]:
    """The disk and the main memory that the export needs at the least, where this machine has less."""
    trained = sum(weight.numel() for weight in skeleton.parameters() if weight.requires_grad)
    base = sum(weight.numel() for name, weight in skeleton.named_parameters() if ".lora_" not in name)
    dtype, only_adapter = DTYPES[saved_dtype(options, config)], is_adapter_only(options)
    needed = (trained if only_adapter else base) * dtype.itemsize + 4 * trained * options.uses_lora
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    fixes = ["--save_dtype bf16"] * (dtype == torch.float32) + ["no --merge_lora"] * options.merge_lora
    if needed > (free := shutil.disk_usage(existing).free):
        yield (
            f"the export needs {needed / GIB:.3g} GiB of disk, and {existing} has {free / GIB:.3g} GiB free; "
            f"make room, or pass {' or '.join(['another --output_dir', *fixes])}"
        )
    # A base that is only loaded, in its own dtype, stays in its files. One that is widened or merged into does not.
    loaded = loaded_dtype(options, config)
    needed = 4 * trained + (0 if only_adapter else base * (4 if loaded == torch.float32 else 2))
    if needed > (total := psutil.virtual_memory().total + psutil.swap_memory().total):
        fix = "leave out --merge_lora" if options.merge_lora else "add swap space, or train an adapter with --lora_rank"
        yield f"the export needs {needed / GIB:.3g} GiB of main memory, and this machine has {total / GIB:.3g}; {fix}"


def refuse_shortages(options: Options, config: PreTrainedConfig, skeleton: PreTrainedModel, folder: Path) -> None:
    """Only the main process exports, so only its machine counts. Every process calls this."""

    def check() -> None:
        if PartialState().is_main_process and (shortage := next(shortages(options, config, skeleton, folder), None)):
            raise RecipeError(shortage)

    all_or_none(check, (RecipeError,), RecipeError)
