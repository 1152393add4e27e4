"""TRL's private APIs."""

import collections
from typing import Any


def record_trl_metrics(trainer: Any, tokens: int, **means: float) -> None:
    """Note one training micro-batch, as the `compute_loss` of TRL's `SFTTrainer` does."""
    record_means(trainer, means)
    trainer._total_train_tokens += tokens
    trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]


def record_means(trainer: Any, means: dict[str, float]) -> None:
    for name, value in means.items():
        trainer._metrics["train"][name].append(value)


def takes_images(grpo_trainer: Any) -> bool:
    return grpo_trainer.processing_class is not grpo_trainer._tokenizer


def rewards_entropy(grpo_trainer: Any) -> bool:
    return grpo_trainer._entropy_bonus_enabled


def trl_metrics_set_aside(trainer: Any) -> list[tuple[Any, str, Any]]:
    """Swaps under which a TRL trainer's `compute_loss` adds nothing to its logs."""
    if "_metrics" not in vars(trainer) or not any(c.__module__.startswith("trl.") for c in type(trainer).__mro__):
        return []
    return [(trainer, "_metrics", collections.defaultdict(lambda: collections.defaultdict(list)))]


def reads_images(trl_trainer: Any) -> bool:
    return trl_trainer._is_vision_dataset
