"""Held-out loss with each layout of the masters and the moments, after fine-tuning on Python's reference manual.

python -m benchmarks.quality                                # a byte-level Llama, pretrained on half of the manual
python -m benchmarks.quality --model EleutherAI/pythia-70m  # a pretrained model; also gives the largest update
"""

import argparse
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import GradScalerKwargs

from accel_ext import Accelerator, PrecisionPolicy
from accel_ext._private import torch_ops
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.precision import compact
from accel_ext.precision.policy import AUTOCAST_DTYPES

from . import results

UPDATES, RATE, TOKENS = 300, 1e-4, 32
FIRST_SCALE = 1024.0
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MANUAL = "".join(topics[name] for name in sorted(topics))
# The precision and the policy of each run of a pretrained model. With no policy, it is a plain PyTorch loop.
WAYS = {
    "fp32": ("no", None),
    "fp32, int8": ("no", PrecisionPolicy(master_weights="fp32", moments="int8")),
    "fp16": ("fp16", None),
    "fp16, compact": ("fp16", PrecisionPolicy(master_weights="compact")),
    "fp16, compact, int8": ("fp16", PrecisionPolicy(master_weights="compact", moments="int8")),
}


def batches(blocks: torch.Tensor, count: int, rows: int) -> list[dict[str, torch.Tensor]]:
    picks = torch.randint(len(blocks), (count, rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": x, "labels": x} for x in blocks[picks].to(DEVICE)]


def plain_loop(model: Any, data: list[dict[str, torch.Tensor]], rate: float, accumulation: int = 1) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for index, batch in enumerate(data, 1):
        (model(**batch).loss / accumulation).backward()
        if index % accumulation == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def with_masters(model: Any, data: list[Any], precision: str, accumulation: int, layout: Any) -> dict[str, Any]:
    AcceleratorState._reset_state(reset_partial_state=True)
    policy = PrecisionPolicy(master_weights=layout)
    accelerator = Accelerator(
        mixed_precision=precision, gradient_accumulation_steps=accumulation, precision_policy=policy
    )
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), RATE))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, max_grad_norm=1.0, compile=False)
    for batch in data:
        step(batch)
    return accelerator.get_state_dict(model)


def small_model(output: Path) -> None:
    text = torch.tensor(list(MANUAL.encode()))
    first, second = text[: len(text) // TOKENS * TOKENS].view(-1, TOKENS).chunk(2)
    is_held_out = torch.arange(len(second)) % 20 == 0
    held_out = second[is_held_out].to(DEVICE)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    start = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).to(DEVICE)
    plain_loop(start, batches(first, 400, 8), 3e-3)

    @torch.no_grad()
    def score(state: dict[str, Any]) -> float:
        judge = copy.deepcopy(start)
        judge.load_state_dict(state)
        return judge(input_ids=held_out, labels=held_out).loss.item()

    for precision, dtype in AUTOCAST_DTYPES.items():
        for accumulation, rows in ((1, 4), (16, 1)):
            data = batches(second[~is_held_out], UPDATES * accumulation, rows)
            full, small = (
                score(with_masters(copy.deepcopy(start), data, precision, accumulation, layout))
                for layout in ("fp32", "compact")
            )
            half = score(plain_loop(copy.deepcopy(start).to(dtype), data, RATE, accumulation))
            values = {"before": f"{score(start.state_dict()):.4f}", "fp32 masters": f"{full:.4f}"}
            values |= {
                name: f"{loss:.4f} ({loss / full - 1:+.3%})" for name, loss in (("compact", small), ("pure half", half))
            }
            results.record(output, DEVICE, "quality", f"{precision}, accumulation {accumulation}", values)
            print(precision, accumulation, values, flush=True)


class WideProducts(torch_ops.TorchDispatchMode):
    """Sums a product of half matrices in fp32 and rounds the result, as a GPU does. A CPU's own way is very slow."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
        if name not in ("mm", "bmm", "addmm", "addmm_") or args[0].dtype != torch.float16:
            return func(*args, **kwargs)
        out = args[0] if name == "addmm_" else kwargs.pop("out", None)
        result = getattr(torch, name.rstrip("_"))(*(x.float() for x in args), **kwargs)
        return result.half() if out is None else out.copy_(result)


@contextlib.contextmanager
def passes(precision: str) -> Iterator[None]:
    """Around the forward and backward passes."""
    with contextlib.ExitStack() as stack:
        if (DEVICE, precision) == ("cpu", "fp16"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(WideProducts())
        yield


def trainable(model: Any) -> list[torch.Tensor]:
    return [p for p in model.parameters() if p.requires_grad]


def training_step(model: Any, precision: str, policy: PrecisionPolicy | None, rate: float) -> Callable[[Any], bool]:
    """It returns whether the update was skipped. With no weight decay, a weight's change is Adam's update alone."""
    optimizer = torch.optim.AdamW(trainable(model), rate, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, FIRST_SCALE, enabled=precision == "fp16")

    def plain_step(batch: dict[str, torch.Tensor]) -> bool:
        with passes(precision):
            with torch.autocast(DEVICE, torch.float16, enabled=precision == "fp16"):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        return not norm.isfinite()

    if policy is None:
        return plain_step
    AcceleratorState._reset_state(reset_partial_state=True)
    handlers = [GradScalerKwargs(init_scale=FIRST_SCALE)]
    accelerator = Accelerator(mixed_precision=precision, precision_policy=policy, kwargs_handlers=handlers)
    prepared = accelerator.prepare(model, optimizer)
    step = accelerator.make_step(causal_lm_loss, *prepared, max_grad_norm=1.0, compile=True, capture=False)

    def our_step(batch: dict[str, torch.Tensor]) -> bool:
        with passes(precision):
            step.accumulate(batch, last=True)
        return bool(step.update()[1])

    return our_step


@functools.partial(torch.compile, dynamic=True)
def _follow(master: torch.Tensor, weight: torch.Tensor, remainder: torch.Tensor | None) -> torch.Tensor:
    now = weight if remainder is None else compact.join(weight, remainder)
    change = (now - master).abs().amax()
    master.copy_(now)
    return change


def follow(master: torch.Tensor, parameter: torch.Tensor) -> float:
    """Bring a copy of the parameter's master up to date, and return the largest change."""
    bits = compact.remainder_of(parameter).bits.view(-1).data if compact.is_compact(parameter) else None
    return _follow(master.view(-1).data, parameter.view(-1).data, bits).item()


def pretrained_model(args: argparse.Namespace) -> None:
    name, rate = args.model, args.rate
    text = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(MANUAL, verbose=False)["input_ids"])
    blocks = text[: len(text) // TOKENS * TOKENS].view(-1, TOKENS)
    is_held_out = torch.arange(len(blocks)) % 20 == 0
    data = batches(blocks[~is_held_out], args.updates, args.rows)
    start = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    for module in (start.get_input_embeddings(), start.get_output_embeddings()) if args.blocks_only else ():
        module.requires_grad_(False)
    label = f"{Path(name).name}, {'blocks only' if args.blocks_only else 'all weights'}"

    @torch.no_grad()
    def score(model: Any) -> float:
        held_out = blocks[is_held_out].to(DEVICE)
        return sum(model(input_ids=x, labels=x).loss.item() * len(x) for x in held_out.split(16)) / len(held_out)

    before, losses = score(start), []
    for way in dict.fromkeys(["fp32", *args.only]):
        torch.manual_seed(0)
        model, masters = copy.deepcopy(start).train(), copy.deepcopy(start)
        changes: list[float] = []
        step = training_step(model, *WAYS[way], rate)
        for batch in data:
            if all(step(batch) for _ in range(10)):  # an overflow is tried again, so that all runs see the same data
                raise SystemExit(f"{way}: the gradients are not finite.")
            changes += map(follow, trainable(masters), trainable(model))
        losses.append(score(masters))
        values = {
            "before": f"{before:.4f}",
            "held-out loss": f"{losses[-1]:.4f} ({losses[-1] / losses[0] - 1:+.3%})",
            "largest update / rate": f"{torch.tensor(changes).max() / rate:.2f}",
        }
        results.record(args.output, DEVICE, "pretrained", f"{label}: {way}", values)
        print(way, values, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a pretrained causal LM; the next five options apply to it")
    parser.add_argument("--only", nargs="+", choices=WAYS, default=list(WAYS), help="fp32 always runs")
    parser.add_argument("--blocks_only", action="store_true", help="freeze the embeddings and the head")
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--rows", type=int, default=2, help=f"of {TOKENS} tokens, in each update")
    parser.add_argument("--rate", type=float, default=2e-5)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    args = parser.parse_args()
    if args.model:
        pretrained_model(args)
    else:
        small_model(args.output)


if __name__ == "__main__":
    main()
