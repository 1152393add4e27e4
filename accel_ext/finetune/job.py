"""A fine-tuning job: what the options name, checked and loaded."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, set_seed
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers.integrations.neftune import activate_neftune

from accel_ext import Accelerator
from accel_ext.causal_lm import enable_activation_checkpointing, save_memory
from accel_ext.checkpoint import folders, preflight
from accel_ext.data import Source
from accel_ext.memory.savers import Savers

from . import failures, in_files
from .config.adapter_files import refuse_the_demonstration
from .config.defaults import step_modes
from .config.migrations import saved_settings
from .config.options import Options
from .errors import RecipeError
from .export import disk_space
from .export.base_files import find
from .export.exporter import Exporter
from .model import models
from .model.adapting import adapt
from .model.experts import quantise_experts, quantises_experts
from .model.stopping import trained_stops
from .model.untrained_tokens import untrained_tokens
from .model.vocabulary import ROWS
from .report import summary
from .report.memory_advice import Fitting
from .report.notes import notes_on_the_run
from .run import budget, inputs, optimizing
from .run.output import choose_output
from .run.state import BASE, UNTRAINED, RunState, Settings


class Job:
    """The accelerator, the output folder, the tokenizer and the data of one run.

    Making one checks all that can be checked without weights, so that a mistake shows at once.
    """

    kind = inputs.EXAMPLES

    def __init__(self, options: Options, accelerator: Accelerator) -> None:
        started = time.time()
        refuse_the_demonstration(options)
        self.options, self.accelerator = options, accelerator
        self.output = choose_output(options, self.accelerator)
        sources = self._sources()
        self.config = models.load_config(options)
        models.choose_block_size(options, self.config)
        self.tokenizer = models.load_tokenizer(options)
        self._untrained: list[int] = json.loads((saved_settings(options) or {}).get(UNTRAINED, "[]"))
        self.skeleton, self._base_checksum = self._skeleton(), ""
        self.data = inputs.load_data(
            options, sources, self.config, self.tokenizer, started, self.kind, self._longest_example()
        )
        self._make_loaders()
        self.exporter = Exporter(options, self.config, self.tokenizer)
        self.exporter.follow(self.skeleton, self._untrained)
        self.exporter.rehearse(self.stops())
        if not options.dry_run:  # which may be made for another machine
            disk_space.refuse(self._shortages())
        self.notes: list[str] = []
        self._savers: Savers | None = None
        self.memory_note = self._fit() if self.updates and not options.dry_run else ""
        optimizing.try_the_schedule(options, self.updates)
        self.exporter.open_repository(self.output.folder)

    def _sources(self) -> tuple[Sequence[Source], Sequence[Source]]:
        return inputs.open_sources(self.options, self.kind)

    def _longest_example(self) -> int:
        return models.choose_block_size(self.options, self.config)

    def _make_loaders(self) -> None:
        self.loader, self.held_out = inputs.make_loaders(self.options, self.data, self.accelerator, self.kind)

    def _beside_the_model(self) -> int:
        """The bytes that the run keeps on each device, and that the memory plan knows nothing of."""
        return 0

    def _fit(self) -> str:
        """Choose the savers with which the run fits, and say which. Refuse it if none will do."""
        options, accelerator = self.options, self.accelerator
        if not (options.gpu_memory or accelerator.device.type == "cuda"):
            return ""
        if options.gpu_memory:
            budget.hold_to(options.gpu_memory, accelerator.device)
        fitting = Fitting(options, self.config, accelerator, self._beside_the_model(), together=True)
        try:
            choice = fitting.choose()
        except RecipeError as error:  # The step still takes savers if memory runs out.
            return summary.labelled("note", str(error))
        if not fitting.fits(choice):
            raise RecipeError(fitting.verdict())
        self._savers = choice.savers
        self.loader.most_tokens = self.held_out.most_tokens = fitting.tokens_of(choice)
        accelerator.gradient_accumulation_steps *= options.per_device_train_batch_size if self.loader.most_tokens else 1
        return summary.labelled("budget", f"{fitting.capacity / 2**30:.2f} GiB. {fitting.describe(choice)}.")

    def _skeleton(self) -> nn.Module:
        with torch.device("meta"):
            return adapt(models.build_model(self.options, self.config), self.options, untrained=self._untrained)

    def stops(self) -> list[int]:
        """The tokens that end a turn or a document in the labels, on which the exported model must stop."""
        return trained_stops(self.options, self.data, self.tokenizer)

    @property
    def updates(self) -> int:
        """The number of updates in the whole run."""
        return 0 if self.options.max_train_steps == 0 else inputs.count_updates(self.options, self.loader)

    @property
    def step_options(self) -> dict[str, Any]:
        """The keywords of `make_step` that the options set."""
        chosen: dict[str, Any] = {"max_grad_norm": self.options.max_grad_norm or None, **step_modes(self.options)}
        if not (self.data.chat or self.loader.documents_apart):
            chosen["prepare_batch"] = lambda model, batch: batch  # one short batch in an epoch is not worth a compile
        return chosen

    def settings(self) -> Settings:
        """What a resumed run must share with the run that saved its checkpoint."""
        options, checkpoint = self.options, self.output.resume_from
        settings = Settings(options, self.loader, (checkpoint and folders.process_count(checkpoint)) or 1)
        settings[UNTRAINED] = json.dumps(self._untrained)
        settings.update({BASE: json.dumps(self._base_checksum)} if self._base_checksum else {})
        if path := self.exporter.base.config_file:
            settings.add_file("config.json", path)
        if options.adapter and (path := find(options, options.adapter, "adapter_config.json")):
            settings.add_file("adapter_config.json", path)
        return settings

    def _example(self) -> str:
        return summary.describe_example(self.data, self.tokenizer, self.options.seed)

    def _shortages(self) -> Iterator[str]:
        return disk_space.shortages(self.options, self.exporter, self.output.folder, self.updates)

    def _notes_on(self, model: nn.Module) -> list[str]:
        return [
            summary.labelled("note", note) for note in notes_on_the_run(self.options, self.data, model, self.tokenizer)
        ]

    def dry_run(self) -> int:
        """Print the data, one example and the memory plan. Returns the exit status."""
        say, accelerator = self.accelerator.print, self.accelerator
        if checkpoint := self.output.resume_from:
            saved = preflight.read(checkpoint / "custom_checkpoint_0.pkl")
            if self.options.packing == "auto" and saved["settings"]["--packing"] == "false":  # it had the weights
                self.data.lay_out(pack=False)
            RunState(self.settings()).load_state_dict(saved)  # refuses or tells, as a run would
        say(summary.describe_data(self.data, self.loader, self.updates), *self._notes_on(self.skeleton), sep="\n")
        for shortage in self._shortages():
            say(summary.labelled("note", shortage))
        say(self._example())
        fitting = Fitting(self.options, self.config, accelerator, self._beside_the_model())
        say(fitting.table(), flush=True)
        if not (self.options.num_gpus or accelerator.is_fsdp2):
            say(fitting.on_several_cards())
        say(fitting.verdict())
        return 0

    def memory_advice(self) -> contextlib.AbstractContextManager[None]:
        """Inside this, running out of memory is an error that names the options that would fit."""
        return failures.memory_advice(self.accelerator, self.options, self.config)

    def load_model(self) -> nn.Module:
        """The model with its weights, with LoRA or frozen parts as the options ask.

        Under FSDP2 the blocks' weights stay in their files, where they cannot be changed, until `prepare` shards them.
        """
        options, accelerator, is_main = self.options, self.accelerator, self.accelerator.is_main_process
        checksum = self.exporter.base.remember() if is_main else ""
        set_seed(options.seed)
        dtype = torch.float32 if accelerator.mixed_precision == "no" else "auto"
        if (accelerator.is_fsdp2 or quantises_experts(self.skeleton, options)) and in_files.can_wait(options):
            model = in_files.load_model(options, self.config, self.tokenizer, dtype, self.exporter.base, accelerator)
        else:
            model = models.load_model(options, self.config, self.tokenizer, dtype)
            if accelerator.device.type == "cpu":
                models.detach_from_files(model)
        found = []
        if is_main and options.uses_lora and self.data.chat and self.updates and not self.output.resume_from:
            with torch.random.fork_rng([]):
                found = untrained_tokens(model, self.tokenizer, self.data, self.stops(), accelerator.device)
            named = models.vocabulary_of(options, self.config, self.tokenizer).trained
            found = [token for token in found if token not in named]
        self._base_checksum, found = broadcast_object_list([checksum, found])
        if found:
            self._untrained = found
            self.skeleton = self._skeleton()
            self.exporter.follow(self.skeleton, found)
        model = adapt(model, options, untrained=self._untrained)
        self.notes = self._notes_on(model)
        if found and any(ROWS in name for name, _ in model.named_parameters()):
            tokens = ", ".join(self.tokenizer.convert_ids_to_tokens(found))
            self.notes.insert(
                0, summary.labelled("tokens", f"the model has not learned {tokens}, so those rows train too")
            )
        self.notes += filter(None, [self.memory_note])
        if (savers := self._savers) and savers.checkpointed:
            save_memory(model, checkpointed_blocks=savers.checkpointed, tile=savers.tile, offload=savers.offload)
        elif options.gradient_checkpointing:
            enable_activation_checkpointing(model)
        if options.neftune_noise_alpha:
            activate_neftune(model, options.neftune_noise_alpha)
        return quantise_experts(model, options, waits=accelerator.is_fsdp2)

    def make_optimizer(self, model: nn.Module) -> torch.optim.AdamW:
        """AdamW over the trainable weights."""
        return optimizing.make_optimizer(model, self.options)

    def make_scheduler(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> LambdaLR:
        """Settle the number of updates, and return the schedule, for a prepared model and optimizer.

        If the model would let packed examples see each other, this lays the data out again with one in each row. So
        call it even if you use another scheduler.
        """
        inputs.keep_examples_apart(self.options, self.data, model)
        return optimizing.make_scheduler(getattr(optimizer, "optimizer", optimizer), self.options, self.updates)
