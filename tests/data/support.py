"""A tokenizer that needs no download, and the sample files."""

import functools
import itertools
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

ODD_FILES = Path(__file__).with_name("odd-files")
CHAT_CASES = ODD_FILES.with_name("chat-cases")
CLEAN_TEXT = (ODD_FILES / "clean.txt").read_text(encoding="utf-8")
CLEAN_ROWS = [json.loads(line)["text"] for line in (ODD_FILES / "clean.jsonl").read_text("utf-8").splitlines()]

# Like SmolLM2's, it has no generation markers.
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@functools.cache
def _trained() -> str:
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(CLEAN_ROWS, trainer)
    return bpe.to_str()


def make_tokenizer(chat_template=CHATML):
    """Its padding token is its EOS, as is common."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        eos_token="<|eos|>",
        pad_token="<|eos|>",
        chat_template=chat_template,
    )


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def trained(tokenizer, stored):
    """The text of each run of labels."""
    runs = itertools.groupby(stored, key=lambda token: token >= 0)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


def exchange(*turns):
    """A record whose turns alternate between the user and the assistant."""
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]}


def chats(count):
    """Conversations of many lengths."""
    rows = (CLEAN_ROWS[i % len(CLEAN_ROWS)].split() for i in range(count))
    return [exchange(" ".join(words[: 2 + i % 3]), " ".join(words[2 : 3 + i * 7 % 11])) for i, words in enumerate(rows)]
