"""The commands of docs/post-training.md, as they are written, take a tiny base model to one that answers and stops."""

import importlib
import json
import re
import shlex
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.support import make_tokenizer, write_jsonl
from tests.finetune.support import ROOT, Run, save_model
from tests.support import reset_accelerate

GUIDE = (ROOT / "docs" / "post-training.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def test_the_guide(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    # A folder of the Hub model's name takes its place. Like that model, it has ChatML's tokens but no template.
    tokenizer = make_tokenizer(chat_template=None)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    base = save_model(Path("HuggingFaceTB/SmolLM2-135M"), tie_word_embeddings=True, hidden_size=64)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)

    chat, pair = map(json.loads, blocks("json"))
    # The last row of each is held out, since the others are copies.
    write_jsonl(Path("chat.jsonl"), [*[chat] * 114, chat | {"system": "Be brief."}])
    write_jsonl(Path("pairs.jsonl"), [*[pair] * 8, pair | {"system": "Be brief."}])
    Path("chatml.jinja").write_text(*blocks("jinja"))
    *launches, (_, _, code) = (shlex.split(command.replace("\\\n", " ")) for command in blocks("sh"))
    for launcher, verb, script, *flags in launches:
        assert (launcher, verb) == ("accelerate", "launch")
        reset_accelerate()
        assert importlib.import_module(script.removesuffix(".py").replace("/", ".")).main(flags) == 0

    results = Run(Path("runs/final")).results
    assert results["eval_accuracy"] == 1 and results["eval_loss"] < results["initial_eval_loss"]
    assert not Path("runs/final/adapter_config.json").exists()
    assert AutoTokenizer.from_pretrained("runs/final").eos_token == "<|im_end|>"
    capsys.readouterr()
    exec(code, {})
    assert capsys.readouterr().out == "Blue.\n"
