"""Build the tiny models and data sets that some test files name, as folders that take the place of their Hub ids."""

import codecs
import contextlib
import json
import re
import sys
from importlib.resources import files
from pathlib import Path

import torch
import transformers

with contextlib.redirect_stdout(None):
    import this

LINES = codecs.decode(this.s, "rot13").splitlines()[2:]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4, "num_local_experts": 4}
SIZES |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_embd": 16, "n_layer": 2, "n_head": 4}


def rows(line):
    """One line of text, in each of TRL's formats."""
    prompt, rest = line[: line.index(" ")], line[line.index(" ") :]
    user, answer = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": rest}]
    tools = json.dumps([{"type": "function", "function": {"name": "recite", "description": line}}])
    return {
        "standard_language_modeling": {"text": line},
        "standard_prompt_completion": {"prompt": prompt, "completion": rest},
        "standard_implicit_prompt_preference": {"chosen": line, "rejected": prompt},
        "conversational_language_modeling": {"messages": user + answer},
        "conversational_prompt_completion": {"prompt": user, "completion": answer},
        "language_modeling": {"messages": user + answer, "tools": tools},
        "prompt_completion": {"prompt": user, "completion": answer},
    }


def build_data(folder):
    folder.mkdir(parents=True)
    configs = [{"config_name": name, "data_dir": name} for name in rows(LINES[0])]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name in rows(LINES[0]):
        (folder / name).mkdir()
        for split, lines in (("train", LINES[:-2]), ("test", LINES[-2:])):
            (folder / name / f"{split}.jsonl").write_text("\n".join(json.dumps(rows(line)[name]) for line in lines))


def build_model(folder, model_class):
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(LINES, 512, show_progress=False)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"], "eos_token": "<|im_end|>"})
    template = "qwen3" if "Qwen3" in folder else "qwen2_5"
    tokenizer.chat_template = (files("trl") / f"chat_templates/{template}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    known = model_class.config_class().to_dict()
    config = model_class.config_class(**{name: size for name, size in SIZES.items() if name in known})
    config.update({"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None})
    torch.manual_seed(0)
    # TRL's tiny models are stored in bf16, and those of transformers in fp32.
    model_class(config).to(torch.bfloat16 if folder.startswith("trl") else torch.float32).save_pretrained(folder)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    text = "".join(Path(file).read_text() for file in sys.argv[1:])
    for name in ("zen", "harmony", "toolcall"):
        build_data(Path("trl-internal-testing", name))
    ids = r"(\w+-internal-testing/tiny-(?:random-)?(\w+(?:ForCausalLM|LMHeadModel))[\w.-]*)"
    for folder, architecture in set(re.findall(ids, text)):
        if hasattr(transformers, architecture):
            build_model(folder, getattr(transformers, architecture))
