"""The options of the DPO recipe."""

from dataclasses import dataclass
from typing import ClassVar

from accel_ext.finetune.config.options import _BATCH_SIZE, REFUSED, Options, _option
from accel_ext.finetune.config.values import number, one_of
from accel_ext.finetune.errors import Mistakes

# Options of TRL's DPOConfig that have another name here, or no counterpart.
_OF_TRL = {
    "label_smoothing_factor": "leave it out: --label_smoothing is DPO's own, on the preferences",
    "rpo_alpha": "pass --sft_weight",
    "loss_weights": "pass --sft_weight to add a supervised term",
    "precompute_ref_log_probs": "leave it out: the reference's log-probabilities are always computed first",
    "disable_dropout": "leave it out: dropout is always off",
    "ref_model": "leave it out: the reference is the model that training starts from",
}


@dataclass(frozen=True)
class DPOOptions(Options):
    """`Options`, and those of the DPO loss. `parse_as(DPOOptions, argv)` makes them from the command line."""

    recipe: ClassVar[str] = "dpo"
    purpose: ClassVar[str] = "Tune a causal language model on pairs of a chosen and a rejected reply."
    refused: ClassVar[dict[str, str]] = REFUSED | _OF_TRL
    sequences_per_row: ClassVar[int] = 2

    per_device_train_batch_size: int = _option(8, _BATCH_SIZE, "pairs per micro-batch")
    per_device_eval_batch_size: int = _option(8, _BATCH_SIZE, "pairs per evaluation batch")
    learning_rate: float = _option(1e-6, number(), "AdamW's peak rate", fixed=True)
    beta: float = _option(0.1, number(zero=False), "higher values keep the model nearer the reference", fixed=True)
    label_smoothing: float = _option(0.0, number(below=0.5), "the share of pairs taken to be reversed", fixed=True)
    loss_type: str = _option("sigmoid", one_of("sigmoid", "robust"), "how --label_smoothing acts", fixed=True)
    sft_weight: float = _option(0.0, number(), "weight of the cross-entropy on the chosen replies", fixed=True)

    def __post_init__(self) -> None:
        mistakes = (
            (
                not (self.train_file or self.dataset_name),
                "pass preference pairs with --train_file or --dataset_name; each has prompt, chosen and rejected",
            ),
            (self.streaming, "--streaming does not apply to DPO, whose pairs are scored before training; leave it out"),
            (self.packing == "on", "--packing on does not apply to DPO, whose batches have no padding; leave it out"),
            (
                self.lora_dropout and not self.adapter,
                "--lora_dropout does not apply to DPO, which trains with dropout off; leave it out",
            ),
            (self.text_column, "--text_column does not apply to DPO; pass --columns chosen=NAME rejected=NAME"),
            (self.no_keep_linebreaks, "--no_keep_linebreaks does not apply to DPO, which reads no text files"),
        )
        if found := [message for wrong, message in mistakes if wrong]:
            raise Mistakes(found)
