"""What is trained. Models are built from configs and batches from a seed, so no network is needed."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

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

    @property
    def warm_up(self) -> int:
        """Updates before timing. Capture needs three calls, and two updates."""
        return 3 if self.accumulation == 1 else 2

    @property
    def updates_per_turn(self) -> int:
        return max(1, self.updates // 30) if self.device == "cpu" else self.updates

    def config(self) -> Any:
        return transformers.AutoConfig.for_model(**SHAPES[self.shape], bos_token_id=0, eos_token_id=0, use_cache=False)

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
        fields = {"input_ids": ids, "labels": ids}
        if self.packed:  # documents of 256 tokens on average
            starts, places = torch.rand(ids.shape, generator=generator) < 1 / 256, torch.arange(self.tokens)
            fields["labels"] = ids.masked_fill(starts, -100)
            fields["position_ids"] = places - (places * starts).cummax(dim=-1).values
        fields = {name: values.to(self.device) for name, values in fields.items()}
        return [{name: values[index] for name, values in fields.items()} for index in range(count)]


WORKLOADS = {
    "small-llama": Workload("small-llama", 4, 64, "no", 300, "cpu"),
    "distilgpt2": Workload("distilgpt2", 4, 256, "no", 5, "cpu"),
    "smollm2-cpu": Workload("smollm2", 1, 64, "no", 10, "cpu"),
    "smollm2-bf16": Workload("smollm2", 1, 512, "bf16", 60),
    "smollm2-fp16": Workload("smollm2", 1, 512, "fp16", 60),
    "smollm2-lora-bf16": Workload("smollm2", 1, 512, "bf16", 60, lora=True),
    "smollm2-lora-fp16": Workload("smollm2", 1, 512, "fp16", 60, lora=True),
    "gpt2": Workload("gpt2", 16, 1024, "bf16", 30),
    "qwen-0.5b": Workload("qwen-0.5b", 8, 1024, "bf16", 20),
    "qwen-0.5b-packed": Workload("qwen-0.5b", 8, 1024, "bf16", 20, packed=True),
    "qwen-0.5b-524k": Workload("qwen-0.5b", 16, 1024, "bf16", 2, accumulation=32),
    "qwen-1.5b-524k": Workload("qwen-1.5b", 8, 1024, "bf16", 2, accumulation=64),
}
