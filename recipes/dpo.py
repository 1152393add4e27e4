"""Tune a causal language model on preferences, with direct preference optimisation (DPO).

    accelerate launch recipes/dpo.py --model_name_or_path runs/chat --train_file pairs.jsonl --output_dir runs/dpo
    accelerate launch recipes/dpo.py --model_name_or_path runs/chat --train_file pairs.jsonl --dry_run

`--help` lists the options, and docs/dpo.md explains them. Copy this file to change the loop.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from accel_ext import finetune
from accel_ext.finetune.dpo import DPOJob, DPOOptions, DPOTraining, dpo_loss


def fine_tune(options: DPOOptions) -> int:
    accelerator = finetune.make_accelerator(options)
    job = DPOJob(options, accelerator)  # Checks the options, and tokenises the pairs.
    if options.dry_run:
        return job.dry_run()

    with job.memory_advice():
        model = job.load_model()  # With dropout off.
        model, optimizer = accelerator.prepare(model, job.make_optimizer(model))
        scheduler = job.make_scheduler(model, optimizer)
        loss = dpo_loss(options.beta, options.label_smoothing, options.loss_type, options.sft_weight)
        step = accelerator.make_step(loss, model, optimizer, scheduler, **job.step_options)

        # The reference is the model as it is now. It scores the pairs here, so no second model is needed.
        with DPOTraining(job, model, step) as training:
            for update in training.updates():
                # Each batch holds both sides of its pairs, [2 * pairs, tokens], and the reference's scores.
                outputs = [step(batch, last=batch is update.batches[-1]) for batch in update.batches]
                training.record(update, outputs)  # Logs, evaluates and saves checkpoints.

    return training.finish()  # Exports the model.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the recipe, and return its exit status. An expected error is one line, with no traceback."""
    configs = Path(__file__).parent / "configs"
    return finetune.exit_status(lambda: fine_tune(finetune.parse_as(DPOOptions, argv, configs)))


if __name__ == "__main__":
    sys.exit(main())
