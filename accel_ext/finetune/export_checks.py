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
from .quantised import bits_of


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


def _checkpoints_kept(options: Options, updates: int) -> int:
    """How many new ones are on disk when the run ends, at the least."""
    every = options.checkpointing_steps
    if not every or options.resume_from_checkpoint or options.overwrite_output_dir or options.early_stopping_patience:
        return 0  # The room that they need may be taken by earlier ones already, or the run may end before them.
    saved = updates // every if isinstance(every, int) else 0 if options.max_train_steps else options.num_train_epochs
    return min(saved, options.save_total_limit or saved)


def shortages(
    options: Options, config: PreTrainedConfig, skeleton: PreTrainedModel, folder: Path, updates: int
) -> Iterator[str]:
    """The disk and the main memory that the export needs at the least, where this machine has less."""
    trained = sum(weight.numel() for weight in skeleton.parameters() if weight.requires_grad)
    base = sum(weight.numel() for name, weight in skeleton.named_parameters() if ".lora_" not in name)
    dtype, only_adapter = DTYPES[saved_dtype(options, config)], is_adapter_only(options)
    needed = (trained if only_adapter else base) * dtype.itemsize + 4 * trained * options.uses_lora
    # A checkpoint has fp32 masters and two moments of 16 bits or more, and any frozen weights that are not quantised.
    frozen = 0 if bits_of(options, config) else sum(weight.numel() for weight in skeleton.parameters()) - trained
    needed += (checkpoints := _checkpoints_kept(options, updates)) * (8 * trained + 2 * frozen)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    fixes = ["another --output_dir"] + ["--save_dtype bf16"] * (dtype == torch.float32)
    fixes += ["a lower --save_total_limit"] * (checkpoints > 1)
    if needed > (free := shutil.disk_usage(existing).free):
        yield (
            f"the export{f', after {checkpoints} checkpoint(s),' * bool(checkpoints)} needs {needed / GIB:.3g} GiB of "
            f"disk, and {existing} has {free / GIB:.3g} GiB free; make room, or pass {' or '.join(fixes)}"
        )
    # A base that is only loaded, in its own dtype, stays in its files. One that is widened or merged into does not.
    loaded = loaded_dtype(options, config)
    needed = 4 * trained + (0 if only_adapter else base * (4 if loaded == torch.float32 else 2))
    if needed > (total := psutil.virtual_memory().total + psutil.swap_memory().total):
        fix = "leave out --merge_lora" if options.merge_lora else "add swap space, or train an adapter with --lora_rank"
        yield f"the export needs {needed / GIB:.3g} GiB of main memory, and this machine has {total / GIB:.3g}; {fix}"


def refuse(found: Iterator[str]) -> None:
    """Raise the first of `shortages`. Every process calls this, but only the machine of the one that exports counts."""

    def check() -> None:
        if PartialState().is_main_process and (shortage := next(found, None)):
            raise RecipeError(shortage)

    all_or_none(check, (RecipeError,), RecipeError)
