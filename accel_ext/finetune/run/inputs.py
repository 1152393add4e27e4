"""The data that the options name."""

from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from accel_ext import Accelerator
from accel_ext.causal_lm import supports_packing
from accel_ext.data import Encoder, Files, Loader, PythonDocs, Source, Splits, open_dataset
from accel_ext.finetune.config.migrations import has_split_of_0_2, was_begun_by_0_1
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.model.models import choose_block_size, vocabulary_size


class DataKind(NamedTuple):
    """The classes that take a recipe's records to batches, and whether each record is a preference pair."""

    encoder: type[Encoder]
    splits: type[Splits]
    loader: type[Loader]
    pairs: bool = False


EXAMPLES = DataKind(Encoder, Splits, Loader)


def open_sources(options: Options, kind: DataKind) -> tuple[Source, Source | None]:
    """Return the training source, and the validation source if there is one."""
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
        )

    validation = files(options.validation_file) if options.validation_file else None
    if options.dataset_name:
        train, its_validation = open_dataset(
            options.dataset_name,
            options.dataset_config_name,
            text_column=options.text_column,
            streaming=options.streaming,
            columns=columns,
            pairs=kind.pairs,
        )
        return train, validation or its_validation
    return files(options.train_file) if options.train_file else PythonDocs(), validation


def load_data(
    options: Options,
    sources: tuple[Source, Source | None],
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    started: float,
    kind: DataKind,
) -> Splits:
    """Tokenise the sources. `started` is a time before any process began on this."""
    encoder = kind.encoder(
        tokenizer,
        choose_block_size(options, config),
        vocab_size=vocabulary_size(options, config, tokenizer),
        parse_special_tokens=options.parse_special_tokens,
        eos_token=options.eos_token,
        template_name=options.chat_template,
    )
    return kind.splits(
        *sources,
        encoder,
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
    return options.packing == "on" and not data.chat and not was_begun_by_0_1(options)


def keep_examples_apart(options: Options, data: Splits, model: PreTrainedModel) -> None:
    """Undo the packing if this model would leak between examples. Finding that out takes its real weights."""
    if (data.packed or documents_apart(options, data)) and not supports_packing(model, data.block_size):
        if options.packing == "on":
            raise RecipeError("this model would let packed examples see each other; pass --packing off")
        data.lay_out(pack=False)


def count_updates(options: Options, loader: Loader) -> int:
    return options.max_train_steps or options.num_train_epochs * loader.updates_per_epoch


def make_loaders(options: Options, data: Splits, accelerator: Accelerator, kind: DataKind) -> tuple[Loader, Loader]:
    """Return this process's loaders for training and for evaluation."""
    apart = documents_apart(options, data)
    # Batches that the step unpads stay on the host until it has done so.
    device = None if data.chat or apart else accelerator.device
    place = (options.seed, accelerator.process_index, accelerator.num_processes, device, apart)
    return (
        kind.loader(data, options.per_device_train_batch_size, options.gradient_accumulation_steps, *place),
        kind.loader(data, options.per_device_eval_batch_size, 1, *place),
    )
