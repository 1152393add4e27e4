"""The token cache, and what `Splits` knows of the examples in it."""

import random

import pytest

from accel_ext.data import Encoder, Files, Splits
from accel_ext.data.store import cache, streaming
from tests.data.oracle import ids, tokenizer_for
from tests.data.support import chats, exchange, write_jsonl


def everything_in(data):
    rows = [*data.epoch(0, 0), *data.held_out()]
    return [[example.tolist() for example in row] for row in rows], data.tally, data.digest


@pytest.mark.parametrize("damage", ["zeros", "one bit", "one digit", "gone"])
def test_damage_to_any_file_is_noticed_and_repaired(damage, split, tmp_path):
    path, rng = write_jsonl(tmp_path / "a.jsonl", chats(30)), random.Random(0)
    expected = everything_in(split(path))
    index = next(file for file in (tmp_path / "cache").glob("*/index.json") if '"documents": 28' in file.read_text())
    files = sorted(index.parent.iterdir())
    assert len(files) == 5
    for file in files:
        content = bytearray(before := file.read_bytes())
        if damage == "zeros":
            content = bytearray(len(content))
        elif damage == "one bit":
            content[rng.randrange(len(content))] ^= 1
        else:
            content = content.replace(b'"documents": 28', b'"documents": 29')
        file.unlink() if damage == "gone" else file.write_bytes(content)
        data = split(path)
        assert data.read[0][1].from_cache == (damage != "gone" and content == before), file.name
        assert everything_in(data) == expected


def test_an_entry_of_an_older_format_is_not_used(split, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", chats(4))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_FORMAT", 1)
        split(path)
    assert [split(path).read[0][1].from_cache for _ in range(2)] == [False, True]


def test_the_new_options_make_new_entries(tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": word, "completion": "b", "other": "c"} for word in "xy"])
    digests = {
        Splits(
            Files([str(path)], columns=names), None, Encoder(tokenizer, 64, eos_token=eos), cache_dir=tmp_path
        ).digest
        for names, eos in [({}, None), ({"completion": "other"}, None), ({}, "<|eos|>")]
    }
    assert len(digests) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_the_examples_of_one_conversation_are_held_out_together(stream, tmp_path):
    tokenizer = tokenizer_for("qwen3")
    path = write_jsonl(tmp_path / "a.jsonl", [exchange(f"Topic {number}", *"abcde") for number in range(10)])
    for _ in range(2):
        options = {"held_out_percent": 22, "pack": False, "streaming": stream, "cache_dir": tmp_path / "cache"}
        data = Splits(Files([str(path)]), None, Encoder(tokenizer, 256), **options)
        topics = [tokenizer.decode(ids(example)).partition("Topic ")[2][0] for (example,) in data.held_out()]
        assert topics == [topics[0]] * 3 + [topics[3]] * 3 and len(data.train) == 24


@pytest.mark.parametrize("stream", [False, True])
def test_the_label_ids_are_those_of_the_training_rows_read_so_far(stream, split, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW_TOKENS", 30)
    rows = [{"input_ids": [1, 2, 100 + number], "labels": [-100, -100, 100 + number]} for number in range(40)]
    held_out = write_jsonl(tmp_path / "b.jsonl", rows[:1])
    data = split(write_jsonl(tmp_path / "a.jsonl", rows), held_out, block_size=8, streaming=stream)
    assert data.label_ids() == set(range(101, 111 if stream else 140))
    list(data.epoch(0, 0))
    assert data.label_ids() == set(range(101, 140))
