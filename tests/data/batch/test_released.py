"""A run that version 0.2.0 began goes on with the very rows that it had."""

import hashlib

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from accel_ext.data import Encoder, Files, Splits
from accel_ext.data.store import streaming, tokenizing
from tests.data.support import CHATML, exchange, write_jsonl


def fixed_tokenizer(template):
    """It is not trained, so no version of a library changes it."""
    vocab = {piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠS"])}
    inner = Tokenizer(models.BPE(vocab, [("Ġ", "S")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.add_special_tokens(["<|eos|>", "<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|eos|>", chat_template=template)


CASES = {
    "chat": (lambda n: exchange(f"{n}?", "No.", "Again?", "So."), CHATML),
    "text": (lambda n: {"text": f"Row {n} is here."}, None),
}
# Written by version 0.2.0: the digest in its checkpoints, and one of its held-out rows and its first epoch.
RELEASED = {
    ("chat", False): ("0c61484d2342cbb0", "49b405b42aeb134d"),
    ("chat", True): ("8938670eb1189976", "594344bcf3286ee7"),
    ("text", False): ("4c34ab40bc5ac221", "11d76b74b582b131"),
    ("text", True): ("2c6f135e313b3e54", "64d858987873def8"),
}


def rows_of(kind, stream, folder, **options):
    row, template = CASES[kind]
    names = [str(write_jsonl(folder / f"{name}.jsonl", map(row, range(25)))) for name in ("a", "b")]
    encoder = Encoder(fixed_tokenizer(template), 64)
    data = Splits(Files(names), None, encoder, streaming=stream, cache_dir=folder / "cache", **options)
    rows = [[stretch.tolist() for stretch in row] for row in (*data.held_out(), *data.epoch(42, 0))]
    return data.digest, hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


@pytest.mark.parametrize(("kind", "stream"), RELEASED)
def test_the_digest_the_share_and_the_order_are_the_released_ones(kind, stream, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW_TOKENS", 300)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARS", 200)
    assert rows_of(kind, stream, tmp_path, as_version_0_2=True) == RELEASED[kind, stream]
