"""Every option of the recipe. Flags, YAML keys and `--help` are all made from this one class."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from .values import column, encoding, integer, interval, json_object, number, one_of, size, token, truth

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"

# With no data given, the recipe shows itself off in a few minutes on a laptop.
DEMO = {
    "block_size": 128,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 4,
    "learning_rate": 1e-4,
    "max_train_steps": 20,
    "max_eval_samples": 16,
}

# Flags of run_clm_no_trainer.py that have no counterpart here, and what to do instead.
REFUSED = {
    "use_slow_tokenizer": "leave it out: transformers 5 has one tokenizer for each model",
    "preprocessing_num_workers": "leave it out: the tokenizer runs threads of its own (RAYON_NUM_THREADS limits them)",
    "hub_private_repo": "leave it out: a new repository is always private",
    "logging_steps": "leave it out: every update is logged",
    "optim": "leave it out: the optimizer is AdamW, and --moments int8 is its 8-bit form",
    "use_liger_kernel": "leave it out: the loss never holds the logits, and --compile fuses the other kernels",
    "padding_free": "leave it out: the padding is always removed",
    "hub_token": "run `hf auth login`, or set HF_TOKEN",
}
# Options of transformers' Trainer and of TRL that have another name here.
REFUSED |= {
    theirs: f"pass --{ours}"
    for ours, names in {
        "block_size": "max_length max_seq_length",
        "max_train_steps": "max_steps",
        "num_warmup_steps": "warmup_steps",
        "report_to": "logging_dir",
        "gpu_memory": "activation_offloading auto_find_batch_size",
        "load_in_4bit": "bnb_4bit_quant_type use_bnb_nested_quant",
        "checkpointing_steps": "save_steps save_strategy",
        "eval_steps": "eval_strategy evaluation_strategy",
        "keep_best": "load_best_model_at_end",
        "mixed_precision": "bf16 fp16 dtype torch_dtype",
        "compile on": "torch_compile",
        "gradient_checkpointing": "activation_checkpointing",
        "lora_rank": "lora_r use_peft",
        "lora_target_modules": "lora_target_parameters",
        "chat_template, as a Jinja file": "chat_template_path",
        "dataset_config_name": "dataset_config",
        "text_column": "dataset_text_field",
        "streaming": "dataset_streaming",
        "seed": "data_seed",
    }.items()
    for theirs in names.split()
}
REFUSED |= dict.fromkeys(("assistant_only_loss", "completion_only_loss"), "leave it out: only replies are trained on")
REFUSED |= dict.fromkeys(
    (
        "remove_unused_columns",
        "no_remove_unused_columns",
        "dataset_num_proc",
        "dataloader_num_workers",
        "do_train",
        "do_eval",
    ),
    "leave it out: the recipe sees to that itself",
)

_BATCH_SIZE = integer(1, 65_536)
_SWITCH = one_of("auto", "on", "off")
_SCHEDULES = one_of(
    *("linear", "cosine", "cosine_with_restarts", "cosine_with_min_lr", "polynomial", "inverse_sqrt"),
    *("constant", "constant_with_warmup", "warmup_stable_decay"),
)


def _option(default: Any, convert: Callable[[str], Any], text: str, *, fixed: bool = False) -> Any:
    """Declare an option.

    `fixed` options shape the data order, the model or the optimizer, so a resumed run must keep them.
    """
    return field(default=default, metadata={"convert": convert, "help": text, "fixed": fixed})


@dataclass(frozen=True)
class Options:
    """The recipe's settings. `parse_options` makes them from the command line and a YAML file."""

    # What a subclass for another recipe changes, beside its flags.
    recipe: ClassVar[str] = "clm"
    purpose: ClassVar[str] = "Fine-tune a causal language model. With no data, it runs a short demonstration."
    refused: ClassVar[dict[str, str]] = REFUSED
    demo: ClassVar[dict[str, Any]] = DEMO
    sequences_per_row: ClassVar[int] = 1

    # Model
    model_name_or_path: str | None = _option(None, str, f"Hub name or folder (default: {DEFAULT_MODEL})", fixed=True)
    model_revision: str | None = _option(None, str, "its branch, tag or commit on the Hub")
    adapter: str | None = _option(None, str, "a LoRA adapter to carry on from: Hub name or folder", fixed=True)
    config_name: str | None = _option(None, str, "another config; with no model, train it from scratch")
    model_type: str | None = _option(None, str, "train this architecture's default config from scratch")
    config_overrides: str | None = _option(None, str, "changes to the config, such as n_embd=64,n_layer=2", fixed=True)
    attn_implementation: str | None = _option(None, str, "transformers' attention, such as eager (default: sdpa)")
    tokenizer_name: str | None = _option(None, str, "another tokenizer than the model's")
    chat_template: str | None = _option(None, str, "a Jinja file to use as the chat template")
    eos_token: str | None = _option(None, str, "the token that ends a reply (default: inferred from the template)")
    add_tokens: tuple[str, ...] = _option((), token, "new tokens for the vocabulary, such as '<think>'", fixed=True)
    trust_remote_code: bool = _option(False, truth, "run code from the model's repository")
    low_cpu_mem_usage: bool = _option(False, truth, "accepted; weights are always loaded this way")

    # Data
    train_file: tuple[str, ...] = _option((), str, "files, globs or folders to train on")
    train_weights: tuple[float, ...] = _option(
        (), number(below=1e4, zero=False), "how many times an epoch sees each --train_file argument", fixed=True
    )
    validation_file: tuple[str, ...] = _option((), str, "files, globs or folders to evaluate on")
    dataset_name: str | None = _option(None, str, "a data set on the Hub, or its folder")
    dataset_config_name: str | None = _option(None, str, "that data set's configuration")
    dataset_train_split: str | None = _option(None, str, "its split to train on, or a slice such as 'train[:1000]'")
    dataset_test_split: str | None = _option(None, str, "its split to evaluate on (default: validation, if it has one)")
    validation_split_percentage: float = _option(
        5.0, number(below=100), "share held out when there is no validation data; 0 trains on all", fixed=True
    )
    max_eval_samples: int | None = _option(None, integer(1), "evaluate on at most this many rows", fixed=True)
    text_column: str | None = _option(None, str, "the column that holds the text or the messages")
    columns: tuple[str, ...] = _option((), column, "the data's own names for columns, such as prompt=question")
    encoding: str = _option("utf-8", encoding, "the encoding of local files")
    no_keep_linebreaks: bool = _option(False, truth, "remove the line breaks of text files")
    parse_special_tokens: bool = _option(False, truth, "read text such as <|endoftext|> as that special token")
    block_size: int | None = _option(None, integer(2, 2**24), "tokens per row (default: 1024, or the model's context)")
    packing: str = _option("auto", _SWITCH, "put several chat examples in a row; on also keeps plain documents apart")
    streaming: bool = _option(False, truth, "tokenise while training, with no cache", fixed=True)
    cache_dir: str | None = _option(None, str, "where tokens are kept (default: in the datasets cache)")
    overwrite_cache: bool = _option(False, truth, "tokenise again")

    # Training
    per_device_train_batch_size: int = _option(8, _BATCH_SIZE, "rows per micro-batch")
    per_device_eval_batch_size: int = _option(8, _BATCH_SIZE, "rows per evaluation batch")
    gradient_accumulation_steps: int = _option(1, integer(1), "micro-batches per update")
    learning_rate: float = _option(5e-5, number(), "AdamW's peak rate", fixed=True)
    adam_beta1: float = _option(0.9, number(below=1), "the decay of AdamW's first moment", fixed=True)
    adam_beta2: float = _option(0.999, number(below=1), "the decay of its second moment", fixed=True)
    adam_epsilon: float = _option(1e-8, number(zero=False), "added to its divisor", fixed=True)
    weight_decay: float = _option(0.0, number(), "for all weights but norms and biases", fixed=True)
    max_grad_norm: float = _option(1.0, number(), "clip gradients to this norm; 0 turns clipping off", fixed=True)
    lr_scheduler_type: str = _option("linear", _SCHEDULES, "the schedule", fixed=True)
    num_warmup_steps: int = _option(0, integer(0), "updates of warm-up", fixed=True)
    warmup_ratio: float = _option(0.0, number(below=1), "the same, as a share of the updates", fixed=True)
    lr_scheduler_kwargs: str | None = _option(None, json_object, "the schedule's own arguments, in JSON", fixed=True)
    neftune_noise_alpha: float = _option(0.0, number(), "add NEFTune's noise to the embeddings", fixed=True)
    num_train_epochs: float = _option(3.0, number(below=1e9, zero=False), "passes over the data, such as 3 or 0.5")
    max_train_steps: int | None = _option(None, integer(0), "updates in all; overrides the epochs. 0 only exports")
    seed: int = _option(42, integer(0), "for the data order, new weights and dropout", fixed=True)

    # LoRA and freezing
    lora_rank: int = _option(0, integer(0), "train LoRA adapters of this rank", fixed=True)
    lora_alpha: float | None = _option(None, number(zero=False), "their scale (default: twice the rank)", fixed=True)
    lora_dropout: float = _option(0.0, number(below=1), "dropout on their input", fixed=True)
    lora_target_modules: tuple[str, ...] = _option((), str, "layers to adapt (default: all but the head)", fixed=True)
    lora_modules_to_save: tuple[str, ...] = _option((), str, "modules to train in full beside them", fixed=True)
    use_dora: bool = _option(False, truth, "also train the magnitude of each output (DoRA)", fixed=True)
    use_rslora: bool = _option(False, truth, "divide their scale by the rank's square root, not the rank", fixed=True)
    merge_lora: bool = _option(False, truth, "export a merged model instead of the adapter")
    freeze: tuple[str, ...] = _option((), str, "module or parameter names to freeze; * is a wildcard", fixed=True)

    # Precision, memory and speed
    mixed_precision: str | None = _option(
        None, one_of("no", "fp16", "bf16"), "default: the launch profile's, or else the best for the device"
    )
    master_weights: str = _option("auto", one_of("auto", "fp32", "compact"), "layout of the fp32 master weights")
    moments: str = _option("auto", one_of("auto", "int8"), "int8 keeps AdamW's moments in 8 bits")
    load_in_4bit: bool = _option(False, truth, "quantise the frozen base of a LoRA run to 4 bits (QLoRA)", fixed=True)
    gradient_checkpointing: bool | None = _option(None, truth, "recompute all activations (default: as few as will do)")
    compile: str = _option("auto", _SWITCH, "compile the step; auto follows the launch profile")
    capture: str = _option("auto", _SWITCH, "capture the step as a graph; auto follows the launch profile")
    dry_run: bool = _option(False, truth, "show the data, one example and the memory plan; load no weights")
    gpu_memory: int | None = _option(None, size, "the memory that the run may use, such as 24GiB (default: the card's)")
    num_gpus: int | None = _option(None, integer(1), "with --dry_run, plan for FSDP2 on this many cards")

    # Evaluation
    eval_steps: int | str = _option("epoch", interval("epoch"), "evaluate every N updates, or each epoch")
    eval_precision: str = _option("auto", one_of("auto", "fp32"), "auto evaluates as it trains")
    early_stopping_patience: int | None = _option(
        None, integer(1), "stop after this many evaluations with no gain, and export the best model"
    )
    keep_best: bool = _option(False, truth, "export the model with the lowest held-out loss", fixed=True)
    sample_prompt: str | None = _option(None, str, "prompt of the sample (default: from the held-out data)")
    sample_tokens: int = _option(32, integer(0), "length of the sample; 0 turns it off")

    # Output
    output_dir: str | None = _option(None, str, "where the run is written (default: runs/clm-DATE-TIME)")
    overwrite_output_dir: bool = _option(False, truth, "replace the run that is there")
    save_dtype: str = _option(
        "auto", one_of("auto", "fp32", "bf16", "fp16"), "of the export; auto is the base's, and fp32 for an adapter"
    )
    checkpointing_steps: int | str = _option(
        "auto", interval("auto", "epoch", "off"), "save step_N every N updates or each epoch; auto goes by the clock"
    )
    save_total_limit: int | None = _option(
        None, integer(1), "keep only this many checkpoints (default: 2 by the clock, else all)"
    )
    resume_from_checkpoint: str | None = _option(None, str, "a step_N folder, or latest")
    report_to: tuple[str, ...] = _option((), str, "Accelerate's trackers, such as tensorboard, or all")
    run_name: str | None = _option(None, str, "the run's name in the trackers and the model card")
    push_to_hub: bool = _option(False, truth, "upload the export to the Hub; a new repository is private")
    hub_model_id: str | None = _option(None, str, "that repository (default: yours, named as --output_dir is)")
    with_tracking: bool = _option(False, truth, "the same as --report_to all, unless that names some")

    @property
    def only_merges(self) -> bool:
        """Whether there is an adapter and no data, so that the run can only export it."""
        return bool(self.adapter) and not (self.train_file or self.dataset_name)

    @property
    def uses_lora(self) -> bool:
        """Whether adapters train, be they new or those of `adapter`."""
        return bool(self.lora_rank or self.adapter)
