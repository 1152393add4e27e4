"""Held-out rows never reach training, are chosen from the whole data, and streams mix their files."""

import gzip
import itertools
import json
import random
import re
import shutil
from collections import Counter

import pytest

from accel_ext.data import DataError, Encoder, Files, Splits, open_dataset
from accel_ext.data.batch.pairs import PairEncoder, PairSplits
from accel_ext.data.held_out import mixing, parting
from accel_ext.data.held_out.passages import lines
from accel_ext.data.store import streaming, tokenizing
from tests.data.oracle import ids
from tests.data.support import exchange, make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer()
ROWS = {
    "text": lambda n: {"text": f"Locker #{n}# is shut."},
    "chat": lambda n: exchange(f"Locker #{n}#?", "Shut."),
    "pairs": lambda n: {"prompt": "Which?", "chosen": f"Locker #{n}#", "rejected": "None."},
}
# DPO takes no stream.
EVERY_WAY = pytest.mark.parametrize(("kind", "stream"), [*itertools.product(ROWS, [False, True])][:-1])


@pytest.fixture
def write(tmp_path):
    def write(name, numbers, kind="chat"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return write_jsonl(path, map(ROWS[kind], numbers))

    return write


@pytest.fixture
def parted(tmp_path):
    def parted(train, validation=(), kind="chat", stream=False, **options):
        splits, encoder = (PairSplits, PairEncoder) if kind == "pairs" else (Splits, Encoder)
        sources = [Files([*map(str, names)], pairs=kind == "pairs") if names else None for names in (train, validation)]
        return splits(*sources, encoder(TOKENIZER, 128), streaming=stream, cache_dir=tmp_path / "cache", **options)

    return parted


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW_TOKENS", 600)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARS", 200)
    monkeypatch.setattr(mixing, "TURN_CHARS", 100)
    monkeypatch.setattr(parting, "SAMPLE_CHARS", 2000)


def text_of(rows):
    return TOKENIZER.decode([token for row in rows for stretch in row for token in ids(stretch)])


def numbers(rows):
    return sorted(int(number) for number in re.findall(r"#(\d+)#", text_of(rows)))


def told(data):
    return "\n".join(data.tally.remarks())


@EVERY_WAY
def test_no_row_of_the_validation_data_is_trained_on(kind, stream, write, parted, tmp_path):
    train = write("set/a.jsonl", [*range(12), 20, 21, 20], kind)
    validation = write("set/b.jsonl", range(20, 24), kind)
    for names, count in (([train], 3), ([tmp_path / "set"], 7), ([train, validation], 7)):
        for _ in range(2):  # The second time, from the cache.
            data = parted(names, [validation], kind, stream)
            assert numbers(data.train) == [*range(12)] and numbers(data.held_out()) == [20, 21, 22, 23]
            assert f"left out {count} rows that the held-out data has too" in told(data)
    with pytest.raises(DataError, match=r"nothing is left to train on: left out 15 rows.*leave out --validation_file"):
        parted([train], [train], kind, stream)
    write("set/b.jsonl", [0], kind)
    assert numbers(parted([train], [validation], kind, stream).train) == [*range(1, 12), 20, 20, 21]


def test_a_copy_is_known_in_another_layout_or_spacing_and_with_its_sides_swapped(write, parted, tmp_path):
    copies = [
        {"prompt": "Locker #1#? ", "completion": "Shut.\n", "id": 7},
        {"instruction": "Locker #2#?", "output": "Shut."},
    ]
    assert numbers(parted([write("a.jsonl", range(4))], [write_jsonl(tmp_path / "b.jsonl", copies)]).train) == [0, 3]
    swapped = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "Which?", "chosen": "None.", "rejected": "Locker #1#"}])
    assert numbers(parted([write("a.jsonl", range(3), "pairs")], [swapped], "pairs").train) == [0, 2]


def test_a_stream_keeps_out_the_validation_rows_beyond_its_first_window(write, parted, small_windows):
    data = parted([write("a.jsonl", range(60))], [write("b.jsonl", range(10, 60))], stream=True)
    assert len(numbers(data.held_out())) < 30 and numbers(data.epoch(0, 0)) == [*range(10)]


@pytest.mark.parametrize("name", ["test.jsonl", "Val.JSONL", "chat_dev-00001.jsonl", "eval/0.jsonl", "held-out.json"])
def test_a_file_of_a_folder_that_is_named_as_held_out_is_kept_out_with_its_copies(name, write, parted, tmp_path):
    write("tests/latest.jsonl", [*range(6), 20])
    write("tests/train_val.jsonl", [6])
    aside = write(f"tests/{name}", [20, 21, 22])
    for names in ([tmp_path / "tests"], [tmp_path / "tests/**/*.*"]):
        data = parted(names)
        assert numbers([*data.train, *data.held_out()]) == [*range(7)]
        assert "left out 3 documents of files" in told(data) and "left out 1 row that" in told(data)
    data = parted([tmp_path / "tests", aside])
    assert numbers([*data.train, *data.held_out()]) == [*range(7), 20, 20, 21, 22]


def test_which_names_mark_held_out_files(tmp_path):
    def kept(*names):
        shutil.rmtree(folder := tmp_path / "dev", ignore_errors=True)
        folder.mkdir()
        for name in names:
            (folder / name).touch()
        return [path.name for path in Files([str(folder)]).for_training()[0].paths]

    assert kept("a.md", "blood-test.txt", "test.txt", "testing.md") == ["a.md", "blood-test.txt", "testing.md"]
    assert kept("wiki.test.txt", "wiki.train.txt", "wiki.valid.txt") == ["wiki.train.txt"]
    assert kept("test-0.csv", "test-1.csv") == ["test-0.csv", "test-1.csv"] and kept("test.csv") == ["test.csv"]


def test_a_test_file_with_no_answers_and_rows_of_a_test_split_are_left_out(write, parted, tmp_path):
    rows = [ROWS["chat"](n) | {"split": "test" if n > 3 else "train"} for n in range(6)]
    write_jsonl(write("set/all.jsonl", []), rows)
    write_jsonl(tmp_path / "set/test.jsonl", [{"question": "Which?"}])
    data = parted([tmp_path / "set"], [write_jsonl(tmp_path / "b.jsonl", rows[5:])])
    assert numbers(data.train) == [0, 1, 2, 3] and numbers(data.held_out()) == [5]
    assert "left out 1 file named as held-out" in told(data) and "left out 2 rows whose 'split' is 'test'" in told(data)


def test_a_text_file_loses_the_held_out_lines_but_not_a_heading_that_they_share(parted, tmp_path):
    text = ["Notes\n", *(f"Locker #{n}# is shut.\n" for n in range(30))]
    (tmp_path / "a.txt").write_text("".join(text))
    (tmp_path / "b.txt").write_text("".join([text[0], *text[11:21]]))
    data = parted([tmp_path / "a.txt"], [tmp_path / "b.txt"])
    assert text_of(data.train) == "".join(text[:11] + text[21:]) + "<|eos|>" and "left out 10 lines" in told(data)
    (tmp_path / "b.txt").write_text("Notes")
    with pytest.raises(DataError, match="nothing is left to train on: left out 1 line"):
        parted([tmp_path / "b.txt"], [tmp_path / "a.txt"])


@EVERY_WAY
def test_the_share_is_from_the_whole_with_all_copies_on_one_side_in_any_order(kind, stream, write, parted):
    rng, chosen = random.Random(0), []
    rows = sorted([*range(80), *rng.choices(range(80), k=40)])
    for order in (rows, rng.sample(rows, len(rows))):
        data = parted([write("a.jsonl", order, kind)], (), kind, stream, held_out_percent=20)
        trained, held = numbers(data.train), numbers(data.held_out())
        assert not set(trained) & set(held) and sorted(trained + held) == rows
        chosen.append(sorted(held))
    assert chosen[0] == chosen[1] and 22 <= len(held) <= 26 and {n // 20 for n in held} == {0, 1, 2, 3}


@pytest.mark.parametrize("stream", [False, True])
def test_beyond_the_sample_no_row_is_lost_or_on_both_sides(stream, write, parted, small_windows):
    rows = [*range(300)] * 2
    data = parted([write("a.jsonl", rows, "text")], stream=stream, held_out_percent=10)
    trained = numbers(itertools.chain(*data._windows(0)) if stream else data.train)
    held = numbers(data.held_out())
    assert not set(trained) & set(held) and set(trained + held) == set(rows)
    assert stream or (40 < len(held) < 80 and max(held) > 250)


def test_a_limited_evaluation_is_spread_over_the_share(write, parted):
    data = parted([write("a.jsonl", range(40))], held_out_percent=50, max_held_out_rows=4, pack=False)
    assert len(held := numbers(data.held_out())) == 4 and max(held) > 20


def test_one_text_file_gives_passages_from_all_over_and_a_repeated_one_is_not_trained_on(parted, tmp_path):
    order = [*range(200), *random.Random(0).sample(range(200), 200)]
    (tmp_path / "a.txt").write_text("".join(f"Locker #{n}# is shut{', and so it will stay' * 4}.\n" for n in order))
    data = parted([tmp_path / "a.txt"], held_out_percent=20)
    trained, held = numbers(data.train), numbers(data.held_out())
    assert set(trained + held) == set(order) and not set(trained) & set(held)
    assert f"left out {400 - len(trained + held)} lines" in told(data)
    assert 60 < len(held) < 100 and len({n // 50 for n in held}) > 2 and text_of(data.train).count("<|eos|>") == 1


@pytest.mark.parametrize("distinct", [1, 8])
def test_a_text_of_a_few_lines_over_and_over_is_still_trained_on(distinct, parted, tmp_path):
    order = random.Random(0).choices(range(distinct), k=300)
    (tmp_path / "a.txt").write_text("".join(f"Locker #{n}# is shut.\n" for n in order))
    data = parted([tmp_path / "a.txt"])
    assert len(numbers(data.train)) > 260 and len(numbers(data.held_out())) > 3


def test_short_files_are_held_out_whole_and_the_others_keep_their_common_footer(parted, tmp_path):
    footer = "Write to the clerk if you have lost your key, and he will have another one made for you by noon.\n"
    for n in range(20):
        (tmp_path / f"{n}.md").write_text(f"#{n}#\n{footer}#{n}#\n")
    data = parted([tmp_path / "*.md"])
    assert len(numbers(data.held_out())) == 2 and text_of(data.train).count(footer) == 19


def test_each_side_gets_an_example_that_is_not_dropped(write, parted, tmp_path):
    rows = [*(exchange(f"Unanswered {n}") for n in range(60)), ROWS["chat"](1), ROWS["chat"](2)]
    data = parted([write_jsonl(tmp_path / "a.jsonl", rows)])
    assert len(numbers(data.train)) == len(numbers(data.held_out())) == 1
    with pytest.raises(DataError, match="needs at least 2 examples that differ"):
        parted([write("a.jsonl", [1] * 9)])


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_named_twice_counts_twice(stream, write, parted):
    once, twice = write("a.jsonl", range(10)), write("b.jsonl", range(10, 20))
    data = parted([twice, once, twice], stream=stream)
    trained, held = numbers(data.train), numbers(data.held_out())
    assert Counter(trained + held) == {n: 1 + n // 10 for n in range(20)} and not set(trained) & set(held)


@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_a_stream_mixes_its_files_by_size_and_loses_no_token(suffix, parted, tmp_path, small_windows, monkeypatch):
    monkeypatch.setattr(parting._Cut.__new__, "__defaults__", (40, 100, 4096, False))
    for name, span in (("a", range(100)), ("b", range(100, 400)), ("c", [999])):
        rows = [ROWS["text"](n) for n in span]
        text = "".join((row["text"] if suffix == "txt" else json.dumps(row)) + "\n" for row in rows)
        (tmp_path / f"{name}.{suffix}").write_text(text)
    sides = [[tmp_path / f"{name}.{suffix}" for name in names] for names in ("ab", "c")]
    windows = list(parted(*sides, stream=True)._windows(0))
    assert len(windows) > 6
    for window in map(numbers, windows[:-2]):
        assert 0.05 < sum(n < 100 for n in window) / len(window) < 0.5
    assert Counter(text_of(itertools.chain(*windows))) == Counter(text_of(parted(*sides).train))


def test_files_that_each_repeat_one_text_are_all_trained_on_from_the_start(parted, tmp_path, small_windows):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "aaaa bbbb " * 20}] * 30)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes().replace(b"b", b"y"), 0))
    data = parted([tmp_path / "*.jsonl*"], stream=True)
    assert all(word in text_of(data.train) for word in ("bbbb", "yyyy")) and data.held_out_count


@pytest.mark.parametrize("seed", range(5))
def test_mixing_keeps_each_parts_order_and_opens_few_at_once(seed):
    rng, opened, counts = random.Random(seed), set(), []

    def part(index, count):
        opened.add(index)
        yield from ((index, item) for item in range(count))
        opened.remove(index)

    sizes = [rng.choice([0, 1, 5, 40]) for _ in range(300)]
    parts = [(part(index, size), size * mixing.TURN_CHARS) for index, size in enumerate(sizes)]
    items = list(mixing.mixed(parts, lambda item: counts.append(len(opened)) or mixing.TURN_CHARS))
    assert sorted(items, key=lambda item: item[0]) == [(i, n) for i, size in enumerate(sizes) for n in range(size)]
    assert max(counts) < 50 and {index // 100 for index, _ in items[: len(items) // 10]} == {0, 1, 2}


@pytest.mark.parametrize("seed", range(10))
def test_lines_do_not_depend_on_how_the_text_arrives(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices("ab \n", [9, 9, 2, 1], k=300))
    cuts = [0, *sorted(rng.sample(range(300), 40)), 300]
    found = list(lines((text[start:end] for start, end in itertools.pairwise(cuts)), 12))
    assert found == list(lines([text], 12)) and "".join(found) == text and max(map(len, found)) <= 13


def test_a_change_anywhere_in_a_stream_changes_its_digest_but_a_move_does_not(write, parted, small_windows):
    def digest(name, last, last_held_out):
        sides = (
            write(f"{name}/a.jsonl", [*range(100), last]),
            write(f"{name}/b.jsonl", [*range(200, 240), last_held_out]),
        )
        return parted(sides[:1], sides[1:], stream=True).digest

    assert digest("here", 500, 600) == digest("there", 500, 600)
    assert len({digest("here", 500, 600), digest("here", 501, 600), digest("here", 500, 601)}) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_data_set_is_parted_mixed_and_known_as_files_are(stream, write, tmp_path, small_windows, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    for name, rows in (("train-0", range(50)), ("train-1", range(50, 100)), ("test", [1]), ("validation", [2])):
        write(f"set/{name}.jsonl", rows)

    def load():
        sources = open_dataset(str(tmp_path / "set"), streaming=stream)
        return Splits(*sources, Encoder(TOKENIZER, 128), streaming=stream, cache_dir=tmp_path / "cache")

    data = load()
    assert {n // 50 for n in numbers(data.train)} == {0, 1}
    assert numbers(data.epoch(0, 0)) == [0, *range(3, 100)]
    if stream:
        write("set/train-1.jsonl", [*range(50, 99), 10])
        assert load().digest != data.digest
