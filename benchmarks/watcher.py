"""The time that a step spends looking for changes to a model of 30 blocks.

python -m benchmarks.watcher
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from accelerate.state import AcceleratorState

from accel_ext import Accelerator
from accel_ext.capture.watch.python_state import PythonState
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.causal_lm.model import capabilities
from accel_ext.step.watcher import Watcher

from . import results

_LOOKS = [(Watcher, "change"), (PythonState, "settle"), (capabilities._Probed, "settings")]


def microseconds(lora: bool, capture: bool) -> int:
    """The layers are narrow, which changes nothing about the number of modules."""
    AcceleratorState._reset_state(reset_partial_state=True)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 64}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=30, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear")) if lora else model
    accelerator, optimizer = Accelerator(), torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    step = accelerator.make_step(causal_lm_loss, *accelerator.prepare(model, optimizer), compile=False, capture=capture)
    ids, spent = torch.arange(16).view(2, 8), [0.0]
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            spent[-1] += time.perf_counter() - began
            return result

        return call

    patches = [mock.patch.object(owner, name, timed(getattr(owner, name))) for owner, name in _LOOKS]
    for patch in patches:
        patch.start()
    for _ in range(45):
        spent.append(0.0)
        step(batch)
    mock.patch.stopall()
    return round(median(spent[6:]) * 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    output, device = parser.parse_args().output, "cuda" if torch.cuda.is_available() else "cpu"
    for name, lora in (("Llama", False), ("Llama with LoRA on every linear layer", True)):
        values = {f"microseconds, {mode}": microseconds(lora, mode == "replayed") for mode in ("replayed", "eager")}
        results.record(output, device, "watcher", name, values)
        print(name, values)


if __name__ == "__main__":
    main()
