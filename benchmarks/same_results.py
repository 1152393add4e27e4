"""Check that short training runs give the same bits here as at another commit. Run it before and after a refactor.

python -m benchmarks.same_results 5104c27

The runs cover precision, masters, optimizer, loss, step mode and accumulation, in one process and in two.
"""

import hashlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

import accel_ext
from accel_ext.causal_lm import causal_lm_loss

ROOT = Path(__file__).parents[1]
LAYOUTS = [("no", "fp32"), ("bf16", "fp32"), ("fp16", "fp32"), ("bf16", "compact"), ("fp16", "compact")]


class Run(NamedTuple):
    precision: str
    masters: str
    mode: str
    accumulation: int
    optimizer: str = "AdamW"
    loss: str = "built in"


def runs(processes: int) -> Iterator[Run]:
    for layout, mode, accumulation in itertools.product(LAYOUTS, ("stock loop", "eager", "capture"), (1, 3)):
        yield Run(*layout, mode, accumulation)
    if processes == 1:
        for mode, loss in itertools.product(("eager", "capture"), ("built in", "wrapped")):
            yield from (Run("bf16", "fp32", mode, 3, optimizer, loss) for optimizer in ("SGD", "RMSprop"))
        for layout, mode in itertools.product((LAYOUTS[0], LAYOUTS[-1]), ("compile", "both")):
            yield Run(*layout, mode, 3)
        yield Run("no", "fp32", "both", 3, "SGD", "wrapped")


def wrapped(model: Any, batch: Any) -> accel_ext.WeightedLoss:
    result = causal_lm_loss(model, batch)
    return accel_ext.WeightedLoss(result.loss + 0.1 * model.lm_head.weight.square().mean(), result.weight)


def digest(run: Run) -> str:
    """Of every loss, and of the final masters."""
    AcceleratorState._reset_state()
    GradientState._reset_state()
    policy = accel_ext.PrecisionPolicy(master_weights="compact" if run.masters == "compact" else "fp32")
    accelerator = accel_ext.Accelerator(
        cpu=True, mixed_precision=run.precision, gradient_accumulation_steps=run.accumulation, precision_policy=policy
    )
    torch.manual_seed(0)
    shape = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**shape, num_attention_heads=4, num_key_value_heads=2, attention_dropout=0.1)
    model = transformers.LlamaForCausalLM(config)
    options = {"lr": 0.01, "weight_decay": 0.1} | ({} if run.optimizer == "AdamW" else {"momentum": 0.9})
    model, optimizer = accelerator.prepare(model, getattr(torch.optim, run.optimizer)(model.parameters(), **options))
    modes: dict[str, Any] = {"compile": run.mode in ("compile", "both"), "capture": run.mode in ("capture", "both")}
    loss_fn = wrapped if run.loss == "wrapped" else causal_lm_loss
    step = accelerator.make_step(loss_fn, model, optimizer, max_grad_norm=1.0, **modes)

    def stock_loop(batch: Any) -> torch.Tensor:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    torch.manual_seed(1 + accelerator.process_index)
    batches = [{"input_ids": x, "labels": x.masked_fill(x < 40, -100)} for x in torch.randint(128, (12, 2, 16))]
    losses = [stock_loop(batch) if run.mode == "stock loop" else step(batch).loss for batch in batches]
    tensors = (*losses, *accelerator.get_state_dict(model).values())
    return hashlib.sha256(b"".join(tensor.float().numpy().tobytes() for tensor in tensors)).hexdigest()


def digests_of(source: Path) -> dict[str, str]:
    """This very file runs in new processes, on the package in the folder `source`."""
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    two = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    found: dict[str, str] = {}
    for launcher in ([], two):
        output = subprocess.check_output([sys.executable, *launcher, __file__, "--here"], env=environment, text=True)
        found |= json.loads(output.splitlines()[-1])
    return found


def main(commit: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "accel_ext"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        before, now = digests_of(Path(folder)), digests_of(ROOT)
    changed = [name for name in now if now[name] != before[name]]
    print(*changed, f"{len(now) - len(changed)} of {len(now)} runs have the same bits as at {commit}.", sep="\n")
    return int(bool(changed))


if __name__ == "__main__":
    if sys.argv[1:] != ["--here"]:
        sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
    assert Path(accel_ext.__file__).is_relative_to(os.environ["PYTHONPATH"])
    world = int(os.environ.get("WORLD_SIZE", 1))
    results = {f"{world} process(es), {run}": digest(run) for run in runs(world)}
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(results))
