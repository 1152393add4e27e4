"""Fine-tune a causal language model on text or chat.

    accelerate launch recipes/clm.py                                   # a short demonstration
    accelerate launch recipes/clm.py --train_file notes/ --output_dir runs/notes
    accelerate launch recipes/clm.py --config lora_chat --train_file chat.jsonl --output_dir runs/chat
    accelerate launch recipes/clm.py --config lora_chat --train_file chat.jsonl --dry_run

`--help` lists the options, and docs/recipe.md explains them. Copy this file to change the loop.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from accel_ext import finetune
from accel_ext.causal_lm import causal_lm_loss


def fine_tune(options: finetune.Options) -> int:
    accelerator = finetune.make_accelerator(options)
    if options.only_merges:
        return finetune.export_adapter(options, accelerator)
    job = finetune.Job(options, accelerator)  # Checks the options, and tokenises the data.
    if options.dry_run:
        return job.dry_run()

    with job.memory_advice():
        # Under mixed precision, `prepare` gives trainable weights fp32 masters and stores frozen ones in half.
        model = job.load_model()
        model, optimizer = accelerator.prepare(model, job.make_optimizer(model))
        scheduler = job.make_scheduler(model, optimizer)
        step = accelerator.make_step(causal_lm_loss, model, optimizer, scheduler, **job.step_options)

        with finetune.Training(job, model, step) as training:
            for update in training.updates():
                # Each batch holds input_ids and labels, [rows, tokens]. An epoch's last update can have fewer
                # batches, so the step is told where each update ends.
                outputs = [step(batch, last=batch is update.batches[-1]) for batch in update.batches]
                training.record(update, outputs)  # Logs, evaluates and saves checkpoints.

    return training.finish()  # Exports the model.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the recipe, and return its exit status. An expected error is one line, with no traceback."""
    configs = Path(__file__).parent / "configs"
    return finetune.exit_status(lambda: fine_tune(finetune.parse_options(argv, configs)))


if __name__ == "__main__":
    sys.exit(main())
