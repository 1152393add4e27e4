"""A model, a tokenizer and data for the recipes, made with no network."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers
import transformers

from ..workloads import Workload

QLORA = ("--lora_rank", "16", "--load_in_4bit", "--gradient_checkpointing")
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)


def _record(prompt: str, reply: str, other: str, as_pair: bool) -> dict[str, Any]:
    user, chosen = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": reply}]
    if not as_pair:
        return {"messages": user + chosen}
    return {"prompt": user, "chosen": chosen, "rejected": [{"role": "assistant", "content": other[::-1]}]}


def write(folder: Path, work: Workload, as_pairs: bool = False) -> list[str]:
    """Returns a recipe's flags for training this workload's random model on chats of many lengths.

    Each is two paragraphs of Python's reference manual.
    """
    data, model = folder / "data.jsonl", folder / "model"
    texts = [text[: work.tokens // 2] for text in "\n\n".join(topics.values()).split("\n\n") if text.strip()][:1200]
    triples = zip(texts[::2], texts[1::2], texts[3::2], strict=False)
    data.write_text("".join(json.dumps(_record(*triple, as_pairs)) + "\n" for triple in triples))
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, vocab_size=1024, special_tokens=["<eos>"], show_progress=False)
    words = tokenizers.Tokenizer.from_str(pieces.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", chat_template=_TEMPLATE)
    tokenizer.save_pretrained(model)
    transformers.set_seed(0)
    # In bf16, as most checkpoints are.
    transformers.AutoModelForCausalLM.from_config(work.config(), dtype="bfloat16").save_pretrained(model)
    flags = {"model_name_or_path": model, "train_file": data, "cache_dir": folder / "cache", "packing": "off"}
    sizes = {"block_size": max(work.tokens, 64), "per_device_train_batch_size": 8, "max_eval_samples": 16}
    flags = {name: value for name, value in flags.items() if not (as_pairs and name == "packing")}
    return [word for name, value in (*flags.items(), *sizes.items()) for word in (f"--{name}", str(value))]
