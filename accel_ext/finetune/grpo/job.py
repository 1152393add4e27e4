"""A GRPO job: prompts for data, reward functions, and a model without dropout."""

import contextlib
import functools
import json
from collections.abc import Sequence

import torch
from torch import nn

from accel_ext import Accelerator
from accel_ext.data import DataError, Source, stop_tokens
from accel_ext.data.batch.prompts import PromptEncoder, PromptLoader, PromptRow, PromptSplits
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.job import Job
from accel_ext.finetune.model import models
from accel_ext.finetune.model.stopping import as_list
from accel_ext.finetune.report import summary
from accel_ext.finetune.run.inputs import DataKind
from accel_ext.finetune.run.state import Settings
from accel_ext.precision.policy import AUTOCAST_DTYPES

from . import demo
from .options import GRPOOptions
from .rewards import load_functions

_CACHE_SHARE = 4  # A sampled token keeps a few times less than a trained one, even with every saver.


class GRPOJob(Job):
    """A `Job` whose rows are prompts. Make it as `GRPOJob(options, accelerator)`."""

    kind = DataKind(PromptEncoder, PromptSplits, PromptLoader, prompts=True)
    options: GRPOOptions

    def __init__(self, options: GRPOOptions, accelerator: Accelerator) -> None:
        completions = options.per_device_train_batch_size * options.gradient_accumulation_steps
        if (total := completions * accelerator.num_processes) % options.num_generations:
            raise RecipeError(
                f"an update has {total} completions (--per_device_train_batch_size x --gradient_accumulation_steps x "
                f"processes), which --num_generations {options.num_generations} must divide"
            )
        self.reward_functions = load_functions(options.reward) or {"ends_with_the_answer": demo.ends_with_the_answer}
        super().__init__(options, accelerator)
        most = self.loader.most_tokens
        self.sampled_together = (
            min(completions, max(1, _CACHE_SHARE * most // self.data.block_size)) if most else completions
        )

    def _sources(self) -> tuple[Sequence[Source], Sequence[Source]]:
        return super()._sources() if self.options.reward else ([demo.Sums()], [])

    def _longest_example(self) -> int:
        block, completion = super()._longest_example(), self.options.max_completion_length
        if completion >= block:
            raise RecipeError(
                f"--max_completion_length {completion} leaves no room for a prompt; raise --block_size {block}"
            )
        return block - completion

    def _make_loaders(self) -> None:
        super()._make_loaders()
        assert isinstance(self.loader, PromptLoader)
        self.loader.generations = self.options.num_generations

    def _beside_the_model(self) -> int:
        """The reference, if it is a model of its own."""
        size = 4 if self.accelerator.mixed_precision == "no" else 2
        return size * sum(weight.numel() for weight in self.skeleton.parameters()) * self._has_own_reference

    @property
    def _has_own_reference(self) -> bool:
        return bool(self.options.beta) and not self.options.uses_lora

    def _first_prompts(self) -> list[PromptRow]:
        return [self.data.train[at] for at in range(0, len(self.data.train), len(self.data.train) // 100 + 1)]  # type: ignore[misc]

    @functools.cached_property
    def columns(self) -> list[str]:
        """The data's other columns, as far as some rows show. A row that lacks one gives the functions `None`."""
        return [
            name for name in dict.fromkeys(n for row in self._first_prompts() for n in row.record) if name != "prompt"
        ]

    def stops(self) -> list[int]:
        """The tokens that end a completion."""
        if any(not isinstance(row.record["prompt"], str) for row in self._first_prompts()):
            with contextlib.suppress(DataError):
                return stop_tokens(self.tokenizer, self.options.eos_token)
        return [self.data.pad_id]

    def sampling_stops(self) -> set[int]:
        """`stops`, and those on which the model's config says that it stops."""
        own = as_list(getattr(self.config.get_text_config(), "eos_token_id", None))
        return {*self.stops(), *own, self.data.pad_id}

    def settings(self) -> Settings:
        """What a resumed run must share with the run that saved its checkpoint. A function's code may be mended."""
        settings = super().settings()
        settings["the names in --reward"] = json.dumps(list(self.reward_functions))
        return settings

    def load_model(self) -> nn.Module:
        """The model with its weights. Its dropout is off, so that the loss scores what was sampled."""
        models.turn_off_dropout(model := super().load_model())
        return model

    def load_reference(self) -> nn.Module | None:
        """The starting model, whole and frozen, if there is a KL term and no adapter to turn off."""
        if not self._has_own_reference:
            return None
        with torch.random.fork_rng([]):
            torch.manual_seed(self.options.seed)
            dtype = AUTOCAST_DTYPES.get(self.accelerator.mixed_precision, torch.float32)
            model = models.load_model(self.options, self.config, self.tokenizer, dtype)
        models.detach_from_files(model)
        return model.to(self.accelerator.device).eval().requires_grad_(False)

    def _example(self) -> str:
        text = self.tokenizer.decode(self._first_prompts()[0].ids)
        lines = [("rewards", ", ".join(self.reward_functions)), ("columns", ", ".join(self.columns)), ("prompt", text)]
        return "\n".join(summary.labelled(*line) for line in lines)
