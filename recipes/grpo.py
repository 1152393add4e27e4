"""Train a causal language model on rewards, with group relative policy optimisation (GRPO).

    accelerate launch recipes/grpo.py                                  # a short demonstration
    accelerate launch recipes/grpo.py --model_name_or_path runs/chat --train_file prompts.jsonl \\
        --reward rewards.py:accuracy --output_dir runs/grpo

`--help` lists the options, and docs/grpo.md explains them. Copy this file to change the loop.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from accel_ext import finetune
from accel_ext.finetune.grpo import GRPOJob, GRPOOptions, GRPOTraining, grpo_loss


def fine_tune(options: GRPOOptions) -> int:
    accelerator = finetune.make_accelerator(options)
    job = GRPOJob(options, accelerator)  # Checks the options, loads the reward functions, and tokenises the prompts.
    if options.dry_run:
        return job.dry_run()

    with job.memory_advice():
        model = job.load_model()  # With dropout off.
        model, optimizer = accelerator.prepare(model, job.make_optimizer(model))
        scheduler = job.make_scheduler(model, optimizer)
        loss = grpo_loss(options.beta, options.temperature)
        step = accelerator.make_step(loss, model, optimizer, scheduler, **job.step_options)

        with GRPOTraining(job, model, step) as training:
            for update in training.updates():  # Samples a group of completions for each prompt, and scores them.
                # Each batch holds prompts with their completions, [rows, tokens], and each row's advantage.
                outputs = [step(batch, last=batch is update.batches[-1]) for batch in update.batches]
                training.record(update, outputs)  # Logs, evaluates and saves checkpoints.

    return training.finish()  # Exports the model.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the recipe, and return its exit status. An expected error is one line, with no traceback."""
    configs = Path(__file__).parent / "configs"
    return finetune.exit_status(lambda: fine_tune(finetune.parse_as(GRPOOptions, argv, configs)))


if __name__ == "__main__":
    sys.exit(main())
