"""What the recipe keeps in a checkpoint, beside what `save_state` holds."""

import json
import math
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from ..data import Position, Splits
from .errors import RecipeError
from .options import Options


def settings_of(options: Options, data: Splits) -> dict[str, str]:
    """What a resumed run must share with the run that saved the checkpoint."""
    fixed = {f"--{item.name}": getattr(options, item.name) for item in fields(options) if item.metadata["fixed"]}
    fixed |= {"--block_size": data.block_size, "--packing": data.packed, "the tokenised data": data.digest}
    return {name: json.dumps(value) for name, value in fixed.items()}


@dataclass
class RunState:
    settings: dict[str, str]
    step: int = 0
    position: Position = field(default_factory=Position)
    evaluations: dict[int, float] = field(default_factory=dict)  # Held-out loss by step; 0 is before training.
    samples: dict[int, str] = field(default_factory=dict)
    # Only the main process fills these two. Being in the checkpoint, they always match its step.
    lines: list[str] = field(default_factory=list)  # Of metrics.jsonl.
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def best_step(self) -> int:
        """The first step with the lowest held-out loss, once training has begun."""
        trained = {step: loss for step, loss in self.evaluations.items() if step and math.isfinite(loss)}
        return min(trained, key=trained.__getitem__, default=0)

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and sum(step > self.best_step for step in self.evaluations) >= patience

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"position": [self.position.epoch, self.position.rows]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["settings"]
        changes = [
            f"{name} was {saved.get(name)}, is {now}" for name, now in self.settings.items() if saved.get(name) != now
        ]
        if changes:
            raise RecipeError(
                f"the checkpoint is of another run: {'; '.join(changes)}; put that back, or start a new run"
            )
        vars(self).update(state | {"position": Position(*state["position"])})
