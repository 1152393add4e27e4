from collections import Counter

import pytest

from accel_ext.data import Encoder, Files, Splits
from accel_ext.data.store import streaming as streams
from accel_ext.data.store.tokenizing import token_ids
from tests.data.support import chats, make_tokenizer, write_jsonl


def splits_of(tmp_path, *files, **options):
    sources = [Files([str(file)]) for file in files]
    return Splits(sources, None, Encoder(make_tokenizer(), 128), pack=False, cache_dir=tmp_path / "cache", **options)


def texts(rows):
    return [make_tokenizer().decode(token_ids(row[0])) for row in rows]


def numbered(word, count):
    return [{"prompt": f"{word} {index}?", "completion": "Yes."} for index in range(count)]


@pytest.mark.parametrize("streaming", [False, True])
def test_weights_say_how_often_an_epoch_sees_each_source_and_it_resumes_anywhere(tmp_path, streaming):
    files = [write_jsonl(tmp_path / f"{word}.jsonl", numbered(word, 20)) for word in ("often", "seldom")]
    data = splits_of(tmp_path, *files, weights=[2.5, 0.5], held_out_percent=0, streaming=streaming)
    first, second = (texts(data.epoch(1, epoch)) for epoch in (0, 1))
    assert len(first) == len(data.train) == 60 and not data.holds_out
    assert all(sum("seldom" in text for text in first[at : at + 6]) == 1 for at in range(0, 60, 6))
    assert {("seldom" in text, count) for text, count in Counter(first + second).items()} == {(False, 5), (True, 1)}
    assert all(texts(data.epoch(1, 0, skip)) == first[skip:] for skip in (1, 31, 59))
    assert data.label_shares() == pytest.approx([5 / 6, 1 / 6])


def test_a_long_stream_keeps_its_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_TOKENS", 300)
    files = [write_jsonl(tmp_path / f"{word}.jsonl", numbered(word, 100)) for word in ("often", "seldom")]
    seen = texts(splits_of(tmp_path, *files, weights=[2, 1], held_out_percent=0, streaming=True).epoch(0, 0))
    assert len(seen) == 300 and 25 < sum("seldom" in text for text in seen[:100]) < 42


def test_what_one_source_holds_out_no_other_trains_on(tmp_path):
    files = [write_jsonl(tmp_path / f"{count}.jsonl", numbered("shared", count)) for count in (12, 60)]
    data = splits_of(tmp_path, *files, held_out_percent=20)
    assert len(data.held_out_counts) == 2 and set(texts(data.held_out())).isdisjoint(texts(data.epoch(0, 0)))


def test_a_header_that_every_file_has_is_still_trained_on(tmp_path):
    header = "Every one of these files begins with the very same long notice about its terms and conditions.\n"
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        for index in range(30):
            (folder / f"{index}.txt").write_text(f"{header}This is file {index} of {folder.name}.\n")
    tallies = splits_of(tmp_path, tmp_path / "a", tmp_path / "b", held_out_percent=10).tallies
    assert [tally.counts.get("copied_lines", 0) for tally in tallies] == [0, 0]


def test_chat_keeps_its_labels_beside_plain_text(tmp_path):
    plain = write_jsonl(tmp_path / "plain.jsonl", [{"text": f"Plain line number {index}."} for index in range(60)])
    data = splits_of(tmp_path, write_jsonl(tmp_path / "chat.jsonl", chats(20)), plain)
    rows = list(data.epoch(0, 0))
    assert {("Plain" in text, bool((row[0] >= 0).all())) for text, row in zip(texts(rows), rows, strict=True)} == {
        (True, True),
        (False, False),
    }
