"""The ways to train one workload. Run as a module, it measures one of them for `benchmarks.speed`."""

import functools
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, Literal

import accelerate
import torch
import transformers
from accelerate.utils import GradScalerKwargs, TorchDynamoPlugin
from torch.nn.utils.rnn import pad_sequence

import accel_ext.trainers
from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, unpad
from accel_ext.finetune.report.hardware import flops_per_token

from . import turns
from .workloads import WORKLOADS, Workload

RATE, DECAY, CLIP = 1e-4, 0.01, 1.0
Tick = Callable[[Any, Any], None]  # called after each update, with its loss and gradient norm


def _adamw(model: Any, **options: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, weight_decay=DECAY, **options)


def _arguments(work: Workload) -> dict[str, Any]:
    return {
        "cpu": work.device == "cpu",
        "mixed_precision": work.precision,
        "gradient_accumulation_steps": work.accumulation,
        "kwargs_handlers": [GradScalerKwargs(init_scale=1024.0)],  # so that no contender skips an update
    }


def stock(work: Workload, model: Any, tick: Tick, kind: type = accelerate.Accelerator, **dynamo: Any) -> None:
    accelerator = kind(**_arguments(work), dynamo_plugin=TorchDynamoPlugin(**dynamo))
    model, optimizer = accelerator.prepare(model, _adamw(model, fused=True))
    for batch in work.batches():
        with accelerator.accumulate(model):
            torch.compiler.cudagraph_mark_step_begin()
            loss = model(**{name: x.to(work.device, non_blocking=True) for name, x in batch.items()}).loss
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(model.parameters(), CLIP) if accelerator.sync_gradients else None
            optimizer.step()
            optimizer.zero_grad()
        if norm is not None:
            tick(loss, norm)


def ours(
    work: Workload,
    model: Any,
    tick: Tick,
    compile: bool,
    capture: bool,
    layout: str = "fp32",
    moments: Literal["auto", "int8"] = "auto",
    checkpointing: bool = False,
    **options: Any,
) -> Any:
    if checkpointing:
        enable_activation_checkpointing(model)
    policy = accel_ext.PrecisionPolicy(master_weights="compact" if layout == "compact" else "fp32", moments=moments)
    accelerator = accel_ext.Accelerator(**_arguments(work), precision_policy=policy)
    model, optimizer = accelerator.prepare(model, _adamw(model))
    step = accelerator.make_step(
        options.pop("loss_fn", causal_lm_loss),
        model,
        optimizer,
        max_grad_norm=CLIP,
        compile=compile,
        capture=capture,
        **options,
    )
    for batch in work.batches():
        if (out := step(batch)).updated:
            tick(out.loss, out.grad_norm)
    return step


def _wrapped(model: Any, batch: Any) -> accel_ext.WeightedLoss:
    result = causal_lm_loss(model, batch)
    return accel_ext.WeightedLoss(result.loss + 0 * result.metrics["accuracy"], result.weight)


def _flattened(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The batch that TRL's padding-free collator makes of the same examples."""
    real = batch["attention_mask"].bool()
    fields = {"input_ids": batch["input_ids"], "labels": batch["labels"], "position_ids": real.cumsum(dim=1) - 1}
    return {name: values[real][None] for name, values in fields.items()}


def _in_bins(batch: dict[str, torch.Tensor], size: int) -> dict[str, torch.Tensor]:
    """The same examples packed into rows of `size`, which keeps a dense mask far smaller than one long row's."""
    real = batch["attention_mask"].bool()
    bins: list[list[int]] = []
    for index in real.sum(dim=1).argsort(descending=True).tolist():
        home = next((rows for rows in bins if real[[*rows, index]].sum() <= size), None)
        bins.append([index]) if home is None else home.append(index)
    flat = [_flattened({name: values[rows] for name, values in batch.items()}) for rows in bins]
    fills = {"input_ids": 0, "labels": -100, "position_ids": 0}
    return {name: pad_sequence([row[name][0] for row in flat], True, fill) for name, fill in fills.items()}


def _one_by_one(batch: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    lengths = batch["attention_mask"].sum(dim=1).tolist()
    return [{name: values[[row], :length] for name, values in batch.items()} for row, length in enumerate(lengths)]


def trainer(
    work: Workload,
    model: Any,
    tick: Tick,
    sft: bool = False,
    liger: bool = False,
    layout: str = "padded",
    mixin: bool = False,
    **settings: Any,
) -> Any:
    """`layout` is for chat workloads. Every layout has the same examples in each update, so the losses must agree."""
    base: Any = transformers.Trainer
    arguments: Any = transformers.TrainingArguments
    extras: dict[str, Any] = {"train_dataset": [0]}
    options = {"use_liger_kernel": liger, "gradient_checkpointing": False} | settings
    options = {name: value for name, value in options.items() if value is not None}
    if sft:
        import datasets
        import tokenizers
        import trl

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0}, unk_token="<eos>"))
        base, arguments = trl.SFTTrainer, trl.SFTConfig
        extras["train_dataset"] = datasets.Dataset.from_dict({"input_ids": [[1, 2]]})
        extras["processing_class"] = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    if mixin:
        base = accel_ext.trainers.SFTTrainer if sft else accel_ext.trainers.Trainer
    latest: dict[str, Any] = {}

    class Timed(base):
        def get_train_dataloader(self) -> Any:
            ones = torch.ones(work.rows, work.tokens, dtype=torch.long)
            masks = {"attention_mask": ones} if sft and not (work.packed or work.chat) else {}
            batches: Any = [batch | masks for batch in work.batches()]
            if work.chat and layout == "single":
                batches = [example for batch in batches for example in _one_by_one(batch)]
            elif work.chat and layout != "padded":
                batches = [
                    _flattened(b) if layout == "flat" else _in_bins(b, work.tokens + work.system) for b in batches
                ]
            return self.accelerator.prepare(torch.utils.data.DataLoader(batches, batch_size=None))

    class Ticks(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if not latest:  # only the first update is logged, because logging reads from the device
                latest.update(logs)
                tick(logs["loss"], logs["grad_norm"])

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if latest:
                tick(None, None)

    with tempfile.TemporaryDirectory() as folder:
        chosen = arguments(
            output_dir=folder,
            max_steps=work.warm_up + work.updates,
            gradient_accumulation_steps=work.accumulation * (work.rows if work.chat and layout == "single" else 1),
            lr_scheduler_type="constant",
            max_grad_norm=CLIP,
            bf16=work.precision == "bf16",
            fp16=work.precision == "fp16",
            use_cpu=work.device == "cpu",
            logging_first_step=True,
            logging_steps=10**6,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **{name: value for name, value in options.items() if value or sft},
        )
        optimizers = _adamw(model, fused=True), None
        timed = Timed(model=model, args=chosen, callbacks=[Ticks()], optimizers=optimizers, **extras)
        timed.train()
    return timed.step if mixin else None


CONTENDERS: dict[str, Callable[[Workload, Any, Tick], Any]] = {
    "stock eager": stock,
    "stock compiled": functools.partial(stock, backend="inductor"),
    "stock reduce-overhead": functools.partial(stock, backend="inductor", mode="reduce-overhead"),
    "stock regional": functools.partial(stock, backend="inductor", use_regional_compilation=True),
    "Trainer": trainer,
    "Trainer, compiled": functools.partial(trainer, torch_compile=True),
    "SFTTrainer": functools.partial(trainer, sft=True),
    "SFTTrainer, defaults": functools.partial(trainer, sft=True, gradient_checkpointing=None),
    "SFTTrainer, padding-free": functools.partial(trainer, sft=True, layout="flat"),
    "SFTTrainer, packed": functools.partial(trainer, sft=True, layout="bins"),
    "SFTTrainer, one at a time": functools.partial(trainer, sft=True, layout="single"),
    "SFTTrainer, one at a time, compiled": functools.partial(trainer, sft=True, layout="single", torch_compile=True),
    "SFTTrainer, compiled": functools.partial(trainer, sft=True, torch_compile=True),
    "SFTTrainer, padding-free, compiled": functools.partial(trainer, sft=True, layout="flat", torch_compile=True),
    "SFTTrainer, packed, compiled": functools.partial(trainer, sft=True, layout="bins", torch_compile=True),
    "Trainer with Liger": functools.partial(trainer, liger=True),
    "Trainer with Liger, compiled": functools.partial(trainer, liger=True, torch_compile=True),
    "import only": functools.partial(stock, kind=accel_ext.Accelerator),
    "our Trainer": functools.partial(trainer, mixin=True),
    "our SFTTrainer, defaults": functools.partial(trainer, sft=True, mixin=True, gradient_checkpointing=None),
    "our SFTTrainer": functools.partial(trainer, sft=True, mixin=True),
    "our SFTTrainer, compiled": functools.partial(trainer, sft=True, mixin=True, torch_compile=True),
    "eager": functools.partial(ours, compile=False, capture=False),
    "eager, checkpointing": functools.partial(ours, compile=False, capture=False, checkpointing=True),
    "compile": functools.partial(ours, compile=True, capture=False),
    "capture": functools.partial(ours, compile=False, capture=True),
    "both": functools.partial(ours, compile=True, capture=True),
    "both, padded": functools.partial(ours, compile=True, capture=True, prepare_batch=lambda model, batch: batch),
    "both, wrapped loss": functools.partial(ours, compile=True, capture=True, loss_fn=_wrapped, prepare_batch=unpad),
    "both, compact": functools.partial(ours, compile=True, capture=True, layout="compact"),
    "both, int8": functools.partial(ours, compile=True, capture=True, layout="compact", moments="int8"),
}
# The CPU workloads are fp32.
LIGER = ("Trainer with Liger", "Trainer with Liger, compiled")
NEED_A_GPU = ("stock reduce-overhead", *LIGER, "both, compact", "both, int8")
# These are left out if the package is not installed.
PACKAGES = dict.fromkeys(LIGER, "liger_kernel") | {name: "trl" for name in CONTENDERS if "SFT" in name}


class Clock:
    """Times the updates after warm-up, in turns. It stands still while the other contenders have theirs."""

    def __init__(self, work: Workload, wait_for_turn: Callable[[], None]) -> None:
        self._work, self._wait_for_turn = work, wait_for_turn
        self._updates = 0
        self._began = time.perf_counter()
        self.first: dict[str, float] = {}
        self.spans: list[float] = []  # the warm-up's, then each turn's

    def tick(self, loss: Any, norm: Any) -> None:
        work = self._work
        if not self.first:
            self.first = {"first_loss": float(torch.as_tensor(loss).detach()), "first_norm": float(norm)}
        self._updates += 1
        timed = self._updates - work.warm_up
        if timed >= 0 and timed % work.updates_per_turn == 0:
            if work.device == "cuda":
                torch.cuda.synchronize()
            self.spans.append(time.perf_counter() - self._began)
            if timed < work.updates:
                self._wait_for_turn()
            self._began = time.perf_counter()


def measure(
    work: Workload, contender: str, wait_for_turn: Callable[[], None] = turns.wait_for_turn
) -> dict[str, float]:
    model = work.model()
    flops = flops_per_token(model, work.tokens)
    torch.manual_seed(2)
    clock = Clock(work, wait_for_turn)
    CONTENDERS[contender](work, model, clock.tick)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_reserved() if work.device == "cuda" else resident
    speed = work.timed_tokens() / sum(clock.spans[1:])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        ids = work.batches()[0]["input_ids"][:1].to(work.device)
        final_loss = model.eval()(input_ids=ids, labels=ids).loss.item()
    return clock.first | {
        "final_loss": final_loss,
        "tokens_per_second": speed,
        "peak_bytes": peak,
        "seconds_to_steady": clock.spans[0],
        "flops": speed * flops,
    }


if __name__ == "__main__":
    print("\n" + json.dumps(measure(WORKLOADS[sys.argv[1]], sys.argv[2])))
