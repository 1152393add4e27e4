"""What is trained. Models are built from configs and batches from a seed, so no network is needed."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

# For each conversation: the tokens before its reply, and its tokens in all.
_CHAT_LENGTHS = json.loads(Path(__file__).with_name("chat_lengths.json").read_text())["lengths"]
_CHAT_TOKENS = 512  # with a smaller limit than this, the lengths shrink in proportion
_QWEN = {"model_type": "qwen2", "vocab_size": 151936, "num_key_value_heads": 2, "tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "small-llama": {
        **{"model_type": "llama", "vocab_size": 1024, "hidden_size": 64, "intermediate_size": 256},
        **{"num_hidden_layers": 4, "num_attention_heads": 4},
    },
    "distilgpt2": {"model_type": "gpt2", "n_layer": 6},
    "gpt2": {"model_type": "gpt2"},
    "gpt2-2.7b": {"model_type": "gpt2", "n_layer": 32, "n_embd": 2560, "n_head": 20, "vocab_size": 28896},
    "smollm2": {
        **{"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536},
        **{"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    },
    "qwen-0.5b": {
        **_QWEN,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
    },
    "qwen-1.5b": {
        **_QWEN,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
    },
}


@dataclass(frozen=True)
class Workload:
    shape: str
    rows: int
    tokens: int
    precision: str
    updates: int  # timed
    device: str = "cuda"
    lora: bool = False
    accumulation: int = 1
    packed: bool = False
    chat: bool = False  # examples of real lengths, padded to the longest of their batch
    system: int = 0  # tokens of one system message, put before every chat
    on_host: bool = False  # the batches are left for the step to move
    layers: int | None = None  # in place of the shape's own number

    @property
    def warm_up(self) -> int:
        """Updates before timing. Capture needs four calls, and two updates.

        On a GPU they take in the check at update 30, which would count for far more than its share of a real run.
        """
        is_long = self.device == "cuda" and self.updates >= 20
        if self.chat:  # long enough to have met most lengths
            return max(4, self.updates * (3 if is_long else 1) // 2)
        return 32 if is_long else 4 if self.accumulation == 1 else 2

    @property
    def updates_per_turn(self) -> int:
        return max(1, self.updates // 30) if self.device == "cpu" else self.updates

    def config(self) -> Any:
        shape = SHAPES[self.shape] | ({"num_hidden_layers": self.layers} if self.layers else {})
        return transformers.AutoConfig.for_model(**shape, bos_token_id=0, eos_token_id=0, use_cache=False)

    def model(self) -> Any:
        torch.manual_seed(0)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(self.config(), dtype=torch.float32)
        if self.lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        return model.train()

    def batches(self) -> list[dict[str, torch.Tensor]]:
        """Few distinct tokens, so that the loss falls, and a contender that skipped work would end elsewhere."""
        count = (self.warm_up + self.updates) * self.accumulation
        generator = torch.Generator().manual_seed(1)
        ids = torch.randint(1, 256, (count, self.rows, self.tokens), generator=generator)
        if self.chat:
            return [self._padded(rows, generator) for rows in ids]
        fields = {"input_ids": ids, "labels": ids}
        if self.packed:  # documents of 256 tokens on average
            starts, places = torch.rand(ids.shape, generator=generator) < 1 / 256, torch.arange(self.tokens)
            fields["labels"] = ids.masked_fill(starts, -100)
            fields["position_ids"] = places - (places * starts).cummax(dim=-1).values
        fields = {name: values.to("cpu" if self.on_host else self.device) for name, values in fields.items()}
        return [{name: values[index] for name, values in fields.items()} for index in range(count)]

    def _padded(self, ids: torch.Tensor, generator: torch.Generator) -> dict[str, torch.Tensor]:
        examples = torch.tensor(_CHAT_LENGTHS)[torch.randint(len(_CHAT_LENGTHS), (self.rows,), generator=generator)]
        prompts, lengths = (examples * self.tokens // _CHAT_TOKENS).clamp(max=self.tokens).unsqueeze(2).unbind(1)
        places = torch.arange(int(lengths.max()))
        ids, real = ids[:, : len(places)], places < lengths
        labels = ids.masked_fill(~real | (places < prompts), -100)
        ids = torch.cat([(torch.arange(self.system) % 255 + 1).expand(self.rows, -1), ids], dim=1)
        real, labels = F.pad(real, (self.system, 0), value=True), F.pad(labels, (self.system, 0), value=-100)
        fields = {"input_ids": ids * real, "attention_mask": real.long(), "labels": labels}
        return {name: values.to("cpu" if self.on_host else self.device) for name, values in fields.items()}

    def timed_tokens(self) -> int:
        """Padding does not count."""
        timed = self.batches()[self.warm_up * self.accumulation :]
        return sum(int(b["attention_mask"].sum()) if self.chat else b["input_ids"].numel() for b in timed)


class _Workloads(dict[str, Workload]):
    """Besides its own names, it answers to those that `variant` makes."""

    def __missing__(self, name: str) -> Workload:
        base, brace, changes = name.partition(" {")
        if not brace:
            raise KeyError(name)
        return dataclasses.replace(self[base], **json.loads(brace + changes))


def variant(name: str, **changes: Any) -> str:
    """A name for the workload with some fields changed, which can be passed to another process."""
    changes = {key: value for key, value in changes.items() if getattr(WORKLOADS[name], key) != value}
    return f"{name} {json.dumps(changes)}" if changes else name


WORKLOADS = _Workloads()
WORKLOADS |= {
    "small-llama": Workload("small-llama", 4, 64, "no", 300, "cpu"),
    "distilgpt2": Workload("distilgpt2", 4, 256, "no", 5, "cpu"),
    "smollm2-cpu": Workload("smollm2", 1, 64, "no", 10, "cpu"),
    "smollm2-lora-cpu": Workload("smollm2", 1, 64, "no", 20, "cpu", lora=True),
    "smollm2-chat-cpu": Workload("smollm2", 8, 512, "no", 8, "cpu", chat=True, layers=4),
    "smollm2-full-chat-cpu": Workload("smollm2", 4, 512, "no", 4, "cpu", chat=True),
    "smollm2-lora-chat-cpu": Workload("smollm2", 4, 512, "no", 12, "cpu", lora=True, chat=True),
    "smollm2-lora-system-cpu": Workload("smollm2", 4, 512, "no", 12, "cpu", lora=True, chat=True, system=128),
    "smollm2-bf16": Workload("smollm2", 1, 512, "bf16", 60),
    "smollm2-8k": Workload("smollm2", 8, 1024, "bf16", 30),  # the recipe's default batch
    "smollm2-fp16": Workload("smollm2", 1, 512, "fp16", 60),
    "smollm2-lora-bf16": Workload("smollm2", 1, 512, "bf16", 60, lora=True),
    "smollm2-lora-fp16": Workload("smollm2", 1, 512, "fp16", 60, lora=True),
    "gpt2": Workload("gpt2", 16, 1024, "bf16", 30),
    "qwen-0.5b": Workload("qwen-0.5b", 8, 1024, "bf16", 20),
    "qwen-0.5b-packed": Workload("qwen-0.5b", 8, 1024, "bf16", 20, packed=True),
    "qwen-0.5b-chat": Workload("qwen-0.5b", 8, 512, "bf16", 100, chat=True, on_host=True),
    "qwen-0.5b-524k": Workload("qwen-0.5b", 16, 1024, "bf16", 2, accumulation=32),
    "qwen-1.5b-524k": Workload("qwen-1.5b", 8, 1024, "bf16", 2, accumulation=64),
}
