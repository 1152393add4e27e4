"""A fine-tuning job: what the options name, checked and loaded."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import set_seed
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from .. import Accelerator
from ..causal_lm import enable_activation_checkpointing
from ..checkpoint import preflight
from . import export_checks, failures, inputs, models, optimizing, summary
from .adapting import adapt
from .cautions import cautions
from .defaults import step_modes
from .fitting import Fitting
from .options import Options
from .output import choose_output
from .state import RunState, Settings, settings_of
from .stopping import trained_stops


class Job:
    """The accelerator, the output folder, the tokenizer and the data of one run.

    Making one checks all that can be checked without weights, so that a mistake shows at once.
    """

    kind = inputs.EXAMPLES

    def __init__(self, options: Options, accelerator: Accelerator) -> None:
        started = time.time()
        self.options, self.accelerator = options, accelerator
        self.output = choose_output(options, self.accelerator)
        sources = inputs.open_sources(options, self.kind)
        self.config = models.load_config(options)
        models.choose_block_size(options, self.config)
        self.tokenizer = models.load_tokenizer(options)
        with torch.device("meta"):
            self.skeleton = adapt(models.build_model(options, self.config), options)
        self.data = inputs.load_data(options, sources, self.config, self.tokenizer, started, self.kind)
        self.loader, self.held_out = inputs.make_loaders(options, self.data, accelerator, on_host=True, kind=self.kind)
        export_checks.rehearse(options, self.config, self.tokenizer, trained_stops(options, self.data, self.tokenizer))
        if not options.dry_run:  # which may be made for another machine
            export_checks.refuse(self._shortages())
        self.notes: list[str] = []

    @property
    def updates(self) -> int:
        """The number of updates in the whole run."""
        return inputs.count_updates(self.options, self.loader)

    @property
    def step_options(self) -> dict[str, Any]:
        """The keywords of `make_step` that the options set."""
        chosen: dict[str, Any] = {"max_grad_norm": self.options.max_grad_norm or None, **step_modes(self.options)}
        if not (self.data.chat or self.loader.documents_apart):
            chosen["prepare_batch"] = lambda model, batch: batch  # one short batch in an epoch is not worth a compile
        return chosen

    def settings(self) -> Settings:
        """What a resumed run must share with the run that saved its checkpoint."""
        return settings_of(self.options, self.data)

    def _example(self) -> str:
        return summary.describe_example(self.data, self.tokenizer, self.options.seed)

    def _shortages(self) -> Iterator[str]:
        return export_checks.shortages(self.options, self.config, self.skeleton, self.output.folder, self.updates)

    def _notes_on(self, model: nn.Module) -> list[str]:
        return [summary.labelled("note", note) for note in cautions(self.options, self.data, model, self.tokenizer)]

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
        fitting = Fitting(self.options, self.config, accelerator.mixed_precision, accelerator.device)
        say(fitting.plan, flush=True)
        say(fitting.verdict())
        return 0

    def memory_advice(self) -> contextlib.AbstractContextManager[None]:
        """Inside this, running out of memory is an error that names the options that would fit."""
        return failures.memory_advice(self.accelerator, self.options, self.config)

    def load_model(self) -> nn.Module:
        """The model with its weights, with LoRA or frozen parts as the options ask."""
        options = self.options
        set_seed(options.seed)
        dtype = torch.float32 if self.accelerator.mixed_precision == "no" else "auto"
        model = adapt(models.load_model(options, self.config, self.tokenizer, dtype), options)
        self.notes = self._notes_on(model)
        if options.gradient_checkpointing:
            enable_activation_checkpointing(model)
        return model

    def make_optimizer(self, model: nn.Module) -> torch.optim.AdamW:
        """AdamW over the trainable weights."""
        return optimizing.make_optimizer(model, self.options)

    def make_scheduler(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> LambdaLR:
        """The schedule, for a prepared model and optimizer. Its length depends on whether the model can be packed."""
        inputs.keep_examples_apart(self.options, self.data, model)
        return optimizing.make_scheduler(getattr(optimizer, "optimizer", optimizer), self.options, self.updates)
