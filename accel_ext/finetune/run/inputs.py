"""The data that the options name."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from accel_ext import Accelerator
from accel_ext.causal_lm import supports_packing
from accel_ext.data import Encoder, Files, Loader, PythonDocs, Source, Splits, open_dataset
from accel_ext.data.records.documents import Text
from accel_ext.data.tally import Tally
from accel_ext.finetune.config.migrations import has_split_of_0_2, rules_of, was_begun_by_0_1
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.model.models import vocabulary_size


class DataKind(NamedTuple):
    """The classes that take a recipe's records to batches, and whether those are preference pairs or prompts."""

    encoder: type[Encoder]
    splits: type[Splits]
    loader: type[Loader]
    pairs: bool = False
    prompts: bool = False


_MOST_FILES_SCORED = 8  # More are the shards or the documents of a folder, which gets one loss.
EXAMPLES = DataKind(Encoder, Splits, Loader)


def open_sources(options: Options, kind: DataKind) -> tuple[Sequence[Source], Sequence[Source]]:
    """Return the sources to mix for training, and those that each get a held-out loss."""
    columns = {name: own for name, _, own in (pair.partition("=") for pair in options.columns)}

    def files(names: tuple[str, ...]) -> Files:
        keep = not options.no_keep_linebreaks
        return Files(
            names,
            text_column=options.text_column,
            encoding=options.encoding,
            keep_linebreaks=keep,
            columns=columns,
            pairs=kind.pairs,
            prompts=kind.prompts,
        )

    validation: list[Source] = [files(options.validation_file)] if options.validation_file else []
    if validation and rules_of(options) >= 4 and len(parts := validation[0].parts()) > 1:
        apart = [part for part, _ in parts]
        apart = apart if len(apart) <= _MOST_FILES_SCORED else [files((name,)) for name in options.validation_file]
        validation = [part for part in apart if part.first(Tally()) is not None] or validation
    if options.dataset_name:
        train, its_validation = open_dataset(
            options.dataset_name,
            options.dataset_config_name,
            text_column=options.text_column,
            streaming=options.streaming,
            columns=columns,
            pairs=kind.pairs,
            prompts=kind.prompts,
            train_split=options.dataset_train_split,
            test_split=options.dataset_test_split,
        )
        wants_one = options.validation_split_percentage or options.dataset_test_split
        return [train], validation or ([its_validation] if its_validation and wants_one else [])
    if not options.train_file:
        return [PythonDocs()], validation
    each = [files((name,)) for name in options.train_file] if len(options.train_file) > 1 else []
    kinds = {isinstance(first, Text) for source in each if (first := source.first(Tally())) is not None}
    return each if each and (options.train_weights or len(kinds) > 1) else [files(options.train_file)], validation


def load_data(
    options: Options,
    sources: tuple[Sequence[Source], Sequence[Source]],
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    started: float,
    kind: DataKind,
    longest: int,
) -> Splits:
    """Tokenise the sources. `started` is a time before any process began on this, and `longest` is in tokens."""
    encoder = kind.encoder(
        tokenizer,
        longest,
        vocab_size=vocabulary_size(options, config, tokenizer),
        parse_special_tokens=options.parse_special_tokens,
        eos_token=options.eos_token,
        template_name=options.chat_template,
    )
    return kind.splits(
        *sources,
        encoder,
        weights=options.train_weights,
        held_out_percent=options.validation_split_percentage,
        max_held_out_rows=options.max_eval_samples,
        pack=options.packing != "off",
        streaming=options.streaming,
        cache_dir=Path(options.cache_dir).expanduser() if options.cache_dir else None,
        not_before=started if options.overwrite_cache else 0.0,
        as_version_0_2=has_split_of_0_2(options),
    )


def documents_apart(options: Options, data: Splits) -> bool:
    """Whether attention stops at the borders of the documents in plain text. Version 0.1.0 ignored the flag there."""
    return options.packing == "on" and data.has_text and not was_begun_by_0_1(options)


def keep_examples_apart(options: Options, data: Splits, model: PreTrainedModel) -> None:
    """Undo the packing if this model would leak between examples. Finding that out takes its real weights."""
    if (data.packed or documents_apart(options, data)) and not supports_packing(model, data.block_size):
        if options.packing == "on":
            raise RecipeError("this model would let packed examples see each other; pass --packing off")
        data.lay_out(pack=False)


def count_updates(options: Options, loader: Loader) -> int:
    return options.max_train_steps or math.ceil(round(options.num_train_epochs * loader.updates_per_epoch, 6))


def make_loaders(options: Options, data: Splits, accelerator: Accelerator, kind: DataKind) -> tuple[Loader, Loader]:
    """Return this process's loaders for training and for evaluation."""
    apart = documents_apart(options, data)
    # Batches that the step unpads stay on the host until it has done so.
    device = None if data.chat or apart else accelerator.device
    place = (options.seed, accelerator.process_index, accelerator.num_processes, device, apart)
    training = kind.loader(data, options.per_device_train_batch_size, options.gradient_accumulation_steps, *place)
    training.pads_to_the_longest = bool(options.neftune_noise_alpha)  # The noise's size depends on the batch's width.
    return training, kind.loader(data, options.per_device_eval_batch_size, 1, *place)
