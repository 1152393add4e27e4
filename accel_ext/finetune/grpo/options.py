"""The options of the GRPO recipe."""

from dataclasses import dataclass
from typing import Any, ClassVar

from accel_ext.causal_lm.rewards.loss import LOSS_TYPES
from accel_ext.finetune.config.options import _BATCH_SIZE, REFUSED, Options, _option
from accel_ext.finetune.config.values import integer, number, one_of
from accel_ext.finetune.errors import Mistakes

_ON_POLICY = "leave it out: each update samples its own completions, so no ratio is clipped"
_PLAIN = "leave it out: completions come from the distribution that the loss scores"
_OF_TRL = {
    "reward_funcs": "pass --reward FILE.py:FUNCTION",
    "max_prompt_length": "pass --block_size, which holds a prompt and its completion",
    "use_vllm": "use accel_ext.trainers.GRPOTrainer",
    "log_completions": "leave it out: completions.jsonl always has some",
    **dict.fromkeys(("num_iterations", "steps_per_generation", "epsilon", "epsilon_high"), _ON_POLICY),
    **dict.fromkeys(("top_p", "top_k", "min_p", "repetition_penalty"), _PLAIN),
}
_NOT_FOR_GRPO = ("text_column", "no_keep_linebreaks", "neftune_noise_alpha", "sample_tokens", "sample_prompt")


@dataclass(frozen=True)
class GRPOOptions(Options):
    """`Options`, and those of sampling and of the GRPO loss. `parse_as(GRPOOptions, argv)` makes them."""

    recipe: ClassVar[str] = "grpo"
    purpose: ClassVar[str] = "Train a causal language model on rewards. With no data, it runs a short demonstration."
    refused: ClassVar[dict[str, str]] = REFUSED | _OF_TRL
    demo: ClassVar[dict[str, Any]] = {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "lora_rank": 8,
        "learning_rate": 3e-4,
        "per_device_train_batch_size": 16,
        "max_completion_length": 12,
        "max_train_steps": 15,
        "max_eval_samples": 16,
    }

    reward: tuple[str, ...] = _option((), str, "reward functions, each as FILE.py:FUNCTION; their scores are added")
    reward_weights: tuple[float, ...] = _option((), number(), "a weight for each of them", fixed=True)
    num_generations: int = _option(8, integer(2, 65_536), "completions for each prompt", fixed=True)
    max_completion_length: int = _option(256, integer(1, 2**24), "the most tokens in a completion", fixed=True)
    temperature: float = _option(1.0, number(zero=False), "of sampling, and of the loss", fixed=True)
    beta: float = _option(0.0, number(), "the weight of the KL term, which keeps the model near its base", fixed=True)
    loss_type: str = _option("dapo", one_of(*LOSS_TYPES), "how tokens are averaged, as in TRL", fixed=True)
    scale_rewards: str = _option("group", one_of("group", "none"), "divide by each group's spread", fixed=True)
    per_device_train_batch_size: int = _option(8, _BATCH_SIZE, "completions per micro-batch")
    learning_rate: float = _option(1e-6, number(), "AdamW's peak rate", fixed=True)
    max_eval_samples: int | None = _option(64, integer(1), "evaluate on at most this many prompts", fixed=True)
    sample_tokens: int = _option(0, integer(0), "not used: completions.jsonl has samples")
    # At this recipe's learning rate, rounding to 16 bits would lose most of what was learned.
    save_dtype: str = _option("fp32", one_of("auto", "fp32", "bf16", "fp16"), "of the export; auto is the base's")

    def __post_init__(self) -> None:
        has_data = bool(self.train_file or self.dataset_name)
        mistakes = (
            (has_data and not self.reward, "pass a reward function, as in --reward rewards.py:accuracy"),
            (self.reward and not has_data, "pass prompts with --train_file or --dataset_name"),
            (
                self.reward_weights and len(self.reward_weights) != len(self.reward),
                f"--reward_weights needs one number for each of the {len(self.reward)} functions",
            ),
            (self.packing == "on", "--packing on does not apply to GRPO, whose batches have no padding; leave it out"),
            (self.lora_dropout and not self.adapter, "--lora_dropout does not apply to GRPO, which has dropout off"),
            *((getattr(self, name), f"--{name} does not apply to GRPO; leave it out") for name in _NOT_FOR_GRPO),
        )
        if found := [message for wrong, message in mistakes if wrong]:
            raise Mistakes(found)
