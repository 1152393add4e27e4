"""Fine-tune a causal language model on text or chat.

    accelerate launch recipes/clm.py                                   # a short demonstration
    accelerate launch recipes/clm.py --train_file notes/ --output_dir runs/notes
    accelerate launch recipes/clm.py --config lora_chat --train_file chat.jsonl --output_dir runs/chat
    accelerate launch recipes/clm.py --config lora_chat --train_file chat.jsonl --dry_run

`--help` lists the options, and docs/recipe.md explains them. Copy this file to change the loop.
"""

import dataclasses
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch
from accelerate.utils import set_seed

from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, run


def main(argv: Sequence[str] | None = None) -> int:
    """Run the recipe, and return its exit status."""
    return run.exit_status(lambda: fine_tune(run.parse_options(argv, configs=Path(__file__).parent / "configs")))


def fine_tune(options: run.Options) -> int:
    started = time.time()
    accelerator = run.make_accelerator(options)

    # All that can be checked without weights or tokens comes first, so that a mistake shows at once.
    output = run.choose_output(options, accelerator)
    sources = run.open_sources(options)
    config = run.load_config(options)
    run.choose_block_size(options, config)
    tokenizer = run.load_tokenizer(options)
    with torch.device("meta"):
        skeleton = run.adapt(run.build_model(options, config), options)

    data = run.load_data(options, sources, config, tokenizer, started)
    loader, held_out = run.make_loaders(options, data, accelerator)
    if options.dry_run:
        accelerator.print(run.describe_data(data, loader, run.count_updates(options, loader)))
        accelerator.print(run.describe_example(data, tokenizer, options.seed))
        accelerator.print(run.memory_plan(options, config, accelerator.mixed_precision, accelerator.device))
        return 0

    with run.memory_advice(accelerator, options, config):
        # Under mixed precision, `prepare` gives trainable weights fp32 masters and stores frozen ones in half.
        set_seed(options.seed)
        dtype = torch.float32 if accelerator.mixed_precision == "no" else "auto"
        model = run.adapt(run.load_model(options, config, tokenizer, dtype), options)
        if options.gradient_checkpointing:
            enable_activation_checkpointing(model)
        model, optimizer = accelerator.prepare(model, run.make_optimizer(model, options))

        run.keep_examples_apart(options, data, model)
        updates = run.count_updates(options, loader)
        scheduler = run.make_scheduler(optimizer.optimizer, options, updates)
        step = accelerator.make_step(
            causal_lm_loss,
            model,
            optimizer,
            scheduler,
            max_grad_norm=options.max_grad_norm or None,
            compile=run.SWITCH[options.compile],
            capture=run.SWITCH[options.capture],
        )
        set_seed(options.seed, device_specific=True)  # Each process drops out its own units.
        accelerator.print(run.describe_data(data, loader, updates))
        accelerator.print(run.describe_model(accelerator, model, step, options))

        state = run.RunState(run.settings_of(options, data))
        accelerator.register_for_checkpointing(state)
        evaluator = run.Evaluator(accelerator, model, tokenizer, held_out, options, state)
        if output.resume_from:
            accelerator.load_state(str(output.resume_from))
            run.refresh_rates(scheduler)
            accelerator.print(run.labelled("resuming", f"from {output.resume_from}, after update {state.step}"))
        else:
            evaluator.evaluate()
            evaluator.sample()
        accelerator.print(run.describe_start(state, tokenizer.decode(evaluator.prompt())))

        output.begin()
        flops = run.flops_per_token(skeleton, data.block_size)
        with (
            run.tracking(accelerator, options, output.folder, state.step),
            run.Progress(accelerator, state, output.folder, updates, flops) as progress,
            run.StopRequest(accelerator.num_processes) as stop,
            closing(loader.updates(state.position)) as coming,
        ):
            while state.step < updates and not state.out_of_patience(options.early_stopping_patience):
                update = next(coming)
                rate = optimizer.param_groups[0]["lr"]
                # An epoch's last update can have fewer micro-batches, so the step is told where each one ends.
                outputs = [step(batch, last=batch is update.batches[-1]) for batch in update.batches]
                state.step, state.position = state.step + 1, update.position
                progress.record(update, outputs, rate)

                if state.step == updates or update.is_due(state.step, options.eval_steps):
                    with progress.paused():
                        evaluator.evaluate()
                    progress.say(run.describe_evaluation(f"update {state.step}", state, state.step))
                signal = stop.received()
                if signal or update.is_due(state.step, options.checkpointing_steps):
                    with progress.paused():
                        progress.flush()
                        checkpoint = output.save_checkpoint(state.step)
                    if signal:
                        progress.say(f"Stopped. To go on, add --resume_from_checkpoint {checkpoint}")
                        return 128 + signal

        chosen, weights = evaluator.final_model()

    accelerator.state.destroy_process_group()  # The others need not wait for the export.
    if accelerator.is_main_process:
        run.check_converged(state, chosen, len(tokenizer))
        exported = run.export(weights, options, config, tokenizer, output.folder)
        run.write_results(state, chosen, output.folder, step_stats=dataclasses.asdict(step.stats))
        print(run.describe_end(state, chosen, updates, data, step))
        print(run.labelled("saved", f"{exported}, tokenizer, metrics and loss curve in {output.folder}"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
