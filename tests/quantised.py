"""Tiny models that transformers has quantised with bitsandbytes, as a user loads them."""

import peft
import torch
import transformers

from tests.support import tiny_lm

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def quantised_lm(family="llama", dtype=torch.float32, device="cpu", seed=0, sizes=None, **settings):
    settings = settings if settings.get("load_in_8bit") else NF4 | {"bnb_4bit_compute_dtype": dtype} | settings
    model = tiny_lm(family, seed, **sizes or {})
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide a layer that ignores its own
            torch.nn.init.normal_(parameter, std=0.02)
    quantisation = {"quantization_config": transformers.BitsAndBytesConfig(**settings), "device_map": {"": device}}
    loaded = type(model).from_pretrained(
        None, config=model.config, state_dict=model.state_dict(), dtype=dtype, **quantisation
    )
    return loaded.train()


def with_lora(model, **options):
    """The adapters start away from zero, so that the first loss and every gradient depend on them."""
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}
