"""A short run that takes its settings from the launch profile alone, and writes down what they turned out to be."""

import json
import sys
from pathlib import Path

import torch

from accel_ext import Accelerator
from tests.support import assert_ranks_agree, mlp, mse, regression_batches, weights


def main(folder):
    accelerator, model = Accelerator(), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))
    step = accelerator.make_step(mse, model, optimizer)
    if step._compiler is not None and accelerator.num_processes == 1:  # The run on two ranks builds real kernels.
        assert step._compiler.backend == "inductor"
        step._compiler.backend = "eager"
    for index, batch in enumerate(regression_batches(4, seed=accelerator.process_index)):
        if "--raise" in sys.argv and (index, accelerator.process_index) == (2, 1):
            raise RuntimeError("rank 1 gives up")
        step(batch)
    accelerator.save_state(folder / "checkpoint")
    accelerator.load_state(folder / "checkpoint")
    if accelerator.num_processes > 1:
        assert_ranks_agree(weights(model))
    facts = [accelerator.num_processes, accelerator.mixed_precision, step.stats.compiles > 0, step.stats.replays > 0]
    (folder / f"facts_{accelerator.process_index}.json").write_text(json.dumps(facts))
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
