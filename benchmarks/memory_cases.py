"""A run whose memory is of interest: its plan, and the run itself on random weights."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn

from accel_ext import Accelerator, PrecisionPolicy, Step
from accel_ext.causal_lm import causal_lm_loss, enable_activation_checkpointing, plan_memory
from accel_ext.causal_lm.plan.memory import PlanRow

from .workloads import SHAPES

_DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def llama_like(
    kind: str, vocabulary: int, width: int, inner: int, layers: int, heads: int, shared: int
) -> dict[str, Any]:
    """`shared` is the number of key and value heads."""
    return {
        **{"model_type": kind, "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner},
        **{"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": shared},
    }


GPT2_2_7B = SHAPES["gpt2-2.7b"]
LLAMA_8B = llama_like("llama", 128256, 4096, 14336, 32, 32, 8)


@dataclass(frozen=True)
class Case:
    shape: dict[str, Any]
    precision: str = "bf16"
    layout: Literal["fp32", "compact"] = "fp32"
    moments: Literal["auto", "int8"] = "auto"
    lora: bool = False  # of rank 16, on all linear layers
    in_4bit: bool = False
    checkpointing: bool = True
    rows: int = 1
    tokens: int = 1024

    def config(self) -> Any:
        return transformers.AutoConfig.for_model(**self.shape, bos_token_id=0, eos_token_id=0, use_cache=False)

    def adapt(self, model: Any) -> Any:
        if not self.lora:
            return model
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))

    def planned(self, device: str = "cuda") -> PlanRow:
        return plan_memory(
            self.config(),
            batch_size=self.rows,
            block_size=self.tokens,
            mixed_precision=self.precision,
            adapt=self.adapt,
            device=device,
            load_in_4bit=self.in_4bit,
            moments=self.moments,
            layouts=[self.layout],
            checkpointing=[self.checkpointing],
        ).rows[0]

    def _base(self, device: str) -> nn.Module:
        dtype = _DTYPES[self.precision]
        with torch.device("meta" if self.in_4bit else device):
            model = transformers.AutoModelForCausalLM.from_config(self.config(), dtype=dtype)
        if not self.in_4bit:
            return model
        # transformers quantises only as it loads. The blocks share their matrices until then, to spare main memory.
        drawn: dict[str, Tensor] = {}
        state = {}
        for name, weight in model.named_parameters():
            if (role := re.sub(r"\.\d+\.", ".", name)) not in drawn:
                drawn[role] = torch.empty(weight.shape, dtype=dtype).normal_(float(weight.ndim == 1), 0.02)
            state[name] = drawn[role] if weight.ndim == 2 else drawn[role].clone()
        settings = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
        return type(model).from_pretrained(
            None, config=self.config(), state_dict=state, dtype=dtype, quantization_config=settings, device_map=device
        )

    def step(self, device: str, compile: bool, capture: bool) -> Step:
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = Accelerator(
            cpu=device == "cpu",
            mixed_precision=self.precision,
            precision_policy=PrecisionPolicy(master_weights=self.layout, moments=self.moments),
            dynamo_plugin=TorchDynamoPlugin(options={"coordinate_descent_tuning": True}),
        )
        model = self.adapt(self._base(device)).train()
        if self.checkpointing:
            enable_activation_checkpointing(model)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5)
        model, optimizer = accelerator.prepare(model, optimizer)
        return accelerator.make_step(
            causal_lm_loss, model, optimizer, max_grad_norm=1.0, compile=compile, capture=capture
        )

    def train(self, step: Step, updates: int) -> None:
        for ids in torch.randint(1, 256, (updates, self.rows, self.tokens)):
            step({"input_ids": ids, "labels": ids})
