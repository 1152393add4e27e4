"""Adapters as stock peft saves them, and the loss that stock libraries give on one short text."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.support import CHATML, make_tokenizer

WORDS = "The model reads <a> one line, and <b> then it writes the next one down. " * 2


def loss_of(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([[*tokenizer(WORDS).input_ids, tokenizer.eos_token_id]])
    with torch.no_grad():
        return pytest.approx(model.eval()(input_ids=ids, labels=ids).loss.item(), rel=2e-5)


def save_adapter(base, folder, rows=None, saving=None, **config):
    """As another tool would: with trained-looking weights, and with `rows`, grown embeddings and a tokenizer."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base)
    if rows:
        tokenizer = make_tokenizer(CHATML.replace("\n", "\n\n"))
        tokenizer.add_tokens(["<a>", "<b>"])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(rows, mean_resizing=False)
    usual = {"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM", "target_modules": ["q_proj", "down_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | config))
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder, **saving or {})
    return folder, loss_of(model, folder if rows else base)
