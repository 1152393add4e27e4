"""What the recipe keeps in a checkpoint, beside what `save_state` holds."""

import json
import math
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState, is_initialized

from accel_ext.data import Loader, Position
from accel_ext.finetune.config.migrations import DATA, RULES, rules_of, was_begun_by_0_1
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.files.json_files import flattened

from .inputs import count_updates, documents_apart

_PRECISION, _LABELS = "the mixed precision", "the version of the labels"
_NOT_ALWAYS_RECORDED = ("--max_grad_norm", _PRECISION)  # Checkpoints of version 0.1.0 lack these.
_MOMENTS = "--moments"  # It may change, but the run is then no longer the same, so the user is told.
BASE, UNTRAINED = "the checksum of the base's weights", "the untrained tokens"
_SHARES = ("--per_device_train_batch_size", "--gradient_accumulation_steps")
_ROWS = f"the number of rows in an update ({' x '.join(_SHARES)} x processes)"
_ONLY_TOLD = re.compile("(transformers|peft)_version$|name_or_path$|use_cache$|inference_mode$")
_OF_A_FILE = re.compile(r".* in \w+\.json")


class Settings(dict[str, str]):
    """What a resumed run must share with the run that saved the checkpoint: JSON values, by the name users know."""

    def __init__(self, options: Options, loader: Loader, saved_by: int = 1) -> None:
        """`saved_by` is the number of processes that wrote the checkpoint."""
        self._loader, data = loader, loader.data
        fixed = [item for item in fields(options) if item.metadata["fixed"] or f"--{item.name}" == _MOMENTS]
        values = {f"--{item.name}": getattr(options, item.name) for item in fixed}
        values |= {"--block_size": data.block_size, "--packing": data.packed, DATA: data.digest, _LABELS: 3}
        # An adapter's own file has these, and is compared key by key.
        values |= {"--use_dora": False, "--use_rslora": False} if options.adapter else {}
        values[_ROWS] = self._loader.rows_per_update
        # The launch profile and the device can choose it too, so the flag alone does not say.
        values[_PRECISION] = AcceleratorState().mixed_precision if is_initialized() else options.mixed_precision
        values |= {"--packing": True} if documents_apart(options, data) else {}
        values |= {} if was_begun_by_0_1(options) else {RULES: rules_of(options)}
        super().__init__({name: json.dumps(value) for name, value in values.items()})
        self._options, self._data, self._saved_by = options, data, saved_by
        self.holds_out = data.holds_out
        # A checkpoint from before an option existed was made with its default.
        self._defaults = {f"--{item.name}": json.dumps(item.default) for item in fixed}

    def add_file(self, name: str, path: Path) -> None:
        """Each key of this JSON file must stay as it is."""
        content = flattened(json.loads(path.read_bytes()))
        self.update({f"{key} in {name}": json.dumps(x) for key, x in content.items() if not _ONLY_TOLD.search(key)})

    def assumed(self, saved: dict[str, str]) -> dict[str, str]:
        """A checkpoint's settings, with those filled in that its version did not record."""
        later = [name for name in self if name in (*_NOT_ALWAYS_RECORDED, BASE, UNTRAINED)]
        later += [] if any(map(_OF_A_FILE.fullmatch, saved)) else filter(_OF_A_FILE.fullmatch, self)
        # A base that is known by its weights and its config may be anywhere.
        moved = {"--model_name_or_path": self["--model_name_or_path"]} if BASE in saved else {}
        rows = {_ROWS: saved.get(_ROWS) or str(self._saved_by * math.prod(int(saved[name]) for name in _SHARES))}
        return self._defaults | rows | {name: self[name] for name in later} | saved | moved | {_LABELS: self[_LABELS]}

    def has_new_labels(self, saved: dict[str, str]) -> bool:
        """Whether an earlier version may have labelled this same data differently. Its digest cannot tell."""
        options, data = self._options, self._data
        rules_have_changed = data.chat or options.parse_special_tokens or bool(options.add_tokens)
        return saved.get(_LABELS) != self[_LABELS] and rules_have_changed and saved.get(DATA) != self[DATA]

    def updates(self) -> int:
        options = self._options
        if options.max_train_steps is not None:
            return options.max_train_steps
        return count_updates(options, self._loader)


@dataclass
class RunState:
    """How far a run has come, and what it has measured on the way."""

    settings: Settings
    step: int = 0
    position: Position = field(default_factory=Position)
    evaluations: dict[int, float] = field(default_factory=dict)  # Held-out loss by step; 0 is before training.
    held_out_metrics: dict[int, dict[str, float]] = field(default_factory=dict)  # If the recipe reports any.
    samples: dict[int, str] = field(default_factory=dict)
    owes_evaluation: bool = False  # A signal came before the one that was due at this step had ended.
    # Only the main process fills these two. Being in the checkpoint, they always match its step.
    lines: list[str] = field(default_factory=list)  # Of metrics.jsonl.
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def best_step(self) -> int:
        """The first step with the lowest held-out loss, once training has begun."""
        trained = {step: loss for step, loss in self.evaluations.items() if step and math.isfinite(loss)}
        return min(trained, key=trained.__getitem__, default=0)

    def evaluation(self, step: int) -> dict[str, float]:
        """The held-out loss and metrics at this step, by the names under which they are logged."""
        values = {"loss": self.evaluations[step], **self.held_out_metrics.get(step, {})}
        values = self.held_out_metrics[step] if self.has_rewards() else values
        prefix = "eval" if self.settings.holds_out else "train_sample"
        return {f"{prefix}_{name}": value for name, value in values.items()}

    def has_rewards(self) -> bool:
        """Whether the evaluations are minus a mean reward, and no loss."""
        return any("reward" in metrics for metrics in self.held_out_metrics.values())

    @property
    def score_name(self) -> str:
        what = "reward" if self.has_rewards() else "loss"
        return f"held-out {what}" if self.settings.holds_out else f"{what} on a few training rows"

    def has_perplexity(self) -> bool:
        """A loss with metrics of its own, such as DPO's, is no cross-entropy."""
        return all(name.endswith("_loss") for metrics in self.held_out_metrics.values() for name in metrics)

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and sum(step > self.best_step for step in self.evaluations) >= patience

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"settings": dict(self.settings), "position": [self.position.epoch, self.position.rows]}

    def check(self, saved: dict[str, str]) -> bool:
        """Refuse the settings of another run's checkpoint. Returns whether its version gave the data other labels."""
        settings, relabelled = self.settings, self.settings.has_new_labels(saved)
        saved = settings.assumed(saved) | ({DATA: settings[DATA]} if relabelled else {})
        changes = [
            f"{name} was {saved.get(name, 'absent')}, is {settings.get(name, 'absent')}"
            for name in dict.fromkeys([*settings, *filter(_OF_A_FILE.fullmatch, saved)])
            if saved.get(name) != settings.get(name) and name != _MOMENTS
        ]
        if changes:
            raise RecipeError(
                f"the checkpoint is of another run: {'; '.join(changes)}; put that back, or start a new run"
            )
        return relabelled

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a checkpoint's state. Refuse one of another run, and print how this run differs from its own."""
        settings, relabelled = self.settings, self.check(state["settings"])
        vars(self).update(state | {"settings": settings, "position": Position(*state["position"])})
        if relabelled:
            # Losses on the old labels must not choose the best model, or end the run early.
            self.evaluations, self.best_weights = {0: self.evaluations[0]}, {}
            _tell(
                "the labels have changed: an earlier version saved this checkpoint, and either it labelled the data "
                f"differently or this is other data. The first {self.step} updates used the old labels, so some rows "
                "of this epoch may be repeated or passed over. The loss before training is on the old labels, and the "
                "best model is chosen from here on. To train on today's labels alone, start a new run"
            )
        if (was := settings.assumed(state["settings"])[_MOMENTS]) != settings[_MOMENTS]:
            _tell(f"--moments was {was}, is {settings[_MOMENTS]}, so from here on the run is rounded differently")
        if self.step > (updates := settings.updates()):
            _tell(
                f"the checkpoint is already past the end of this run, after update {self.step} of {updates}, so "
                "nothing more is trained; raise --max_train_steps or --num_train_epochs, or resume from an earlier one"
            )


def _tell(note: str) -> None:
    PartialState().print(f"{'note':<10} {note}")
