"""A tiny model on disk, and a run's files read back."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.data.support import ODD_FILES, make_tokenizer

ROOT = Path(__file__).parents[2]
TEXT = ODD_FILES / "clean.txt"


def save_model(folder, model_type="llama", dtype=torch.float32, **changes):
    tokenizer = make_tokenizer()
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
    if model_type != "gpt2":
        shape |= {"intermediate_size": 64, "num_key_value_heads": 2}
    special = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    # Weights larger than usual make the loss depend on the context, so a leak between examples shows.
    config = AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), initializer_range=0.1, **shape | special | changes
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def put_on_the_hub(folder, name, cache, monkeypatch):
    """As if it had been downloaded to this cache, on a machine that is now offline."""
    repository = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return name


def as_flags(options):
    words = []
    for name, value in options.items():
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def mean_loss(model, examples):
    """The mean over all label tokens of (ids, labels) pairs, each run alone through plain transformers."""
    total = count = 0
    for ids, labels in examples:
        logits = model(torch.tensor([ids])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
        count += sum(label != -100 for label in labels[1:])
    return total / count


def blocks_of(text, tokenizer, size):
    ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    return [(ids[at : at + size],) * 2 for at in range(0, len(ids) - 1, size)]


@dataclass
class Run:
    folder: Path
    status: int = 0
    out: str = ""
    err: str = ""

    @property
    def results(self):
        return json.loads((self.folder / "all_results.json").read_text())

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def column(self, name):
        return [line[name] for line in self.metrics if name in line]

    @property
    def weights(self):
        (path,) = self.folder.glob("*.safetensors")
        return load_file(path)

    @property
    def checkpoints(self):
        return sorted(path.name for path in self.folder.glob("step_*"))

    @property
    def error(self):
        """The one line that a failed run ends with."""
        last = self.err.splitlines()[-1]
        assert self.status != 0 and last.startswith("error: ") and "Traceback" not in self.err
        return last


def assert_same_run(one, other):
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=0)
    for name in ("step", "loss", "learning_rate", "grad_norm", "eval_loss"):
        assert one.column(name) == other.column(name), name
    assert one.results["eval_loss"] == other.results["eval_loss"]
