import itertools
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from accel_ext.data import DataError, Loader, Position
from accel_ext.data.batch.packing import best_fit
from accel_ext.data.held_out import parting
from accel_ext.data.store import streaming, tokenizing
from tests.data.support import CLEAN_ROWS, ODD_FILES, chats, write_jsonl

ROWS = ODD_FILES / "clean.jsonl"


@pytest.fixture(params=["text", "chat"])
def path(request, tmp_path):
    return ROWS if request.param == "text" else write_jsonl(tmp_path / "chat.jsonl", chats(90))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW_TOKENS", 500)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARS", 400)


def first_epoch(loader):
    for update in loader.updates(Position()):
        yield update
        if update.ends_epoch:
            return


def labelled_rows(batches):
    rows = (row for batch in batches for row in batch["labels"].tolist())
    return Counter(tuple(row) for row in rows if set(row) != {-100})


def labels_in(batches):
    return Counter(token for batch in batches for token in batch["labels"].flatten().tolist() if token != -100)


@pytest.mark.parametrize("seed", range(20))
def test_best_fit_places_each_item_once_and_leaves_no_two_bins_that_could_merge(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, rng.choice([10, 100])) for _ in range(rng.randint(1, 300))]
    bins = best_fit(lengths, 100)
    loads = sorted(sum(lengths[item] for item in items) for items in bins)
    assert sorted(itertools.chain(*bins)) == list(range(len(lengths))) and loads[-1] <= 100
    assert len(loads) == 1 or loads[0] + loads[1] > 100


@pytest.mark.parametrize("stream", [False, True])
def test_each_token_is_a_label_once_even_an_eos_that_is_also_padding(stream, split, as_documents, small_windows):
    loader = Loader(split(ROWS, streaming=stream), batch_size=5, accumulation=2)
    batches = [batch for update in first_epoch(loader) for batch in update.batches] + list(loader.held_out())
    assert labels_in(batches) == Counter(as_documents(CLEAN_ROWS))
    assert {(name, tensor.shape) for batch in batches for name, tensor in batch.items()} == {
        ("input_ids", (5, 64)),
        ("labels", (5, 64)),
    }


@pytest.mark.parametrize("stream", [False, True])
def test_packed_rows_hold_whole_examples_with_their_own_positions(stream, split, tokenizer, tmp_path, small_windows):
    records = chats(90)
    loader = Loader(split(write_jsonl(tmp_path / "a.jsonl", records), block_size=128, streaming=stream), 4)
    found = Counter()
    for batch in [*(batch for update in first_epoch(loader) for batch in update.batches), *loader.held_out()]:
        assert (batch["labels"][batch["position_ids"] == 0] == -100).all()
        starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
        for ids, labels in zip(
            *(batch[k].flatten().tensor_split(starts) for k in ("input_ids", "labels")), strict=True
        ):
            if (labels != -100).any():
                found[tokenizer.decode(ids)] += 1
    assert found == Counter(tokenizer.apply_chat_template(record["messages"], tokenize=False) for record in records)


@pytest.mark.parametrize("stream", [False, True])
def test_any_position_resumes_the_same_batches(stream, path, split, small_windows):
    def loader():
        return Loader(split(path, streaming=stream), batch_size=4, accumulation=3, seed=7)

    unbroken = list(itertools.islice(loader().updates(Position()), 20))
    assert unbroken[-1].position.epoch >= 2
    other = loader()
    for update, expected in itertools.pairwise(unbroken):
        resumed = next(other.updates(update.position))
        assert resumed.position == expected.position
        torch.testing.assert_close(resumed.batches, expected.batches, rtol=0, atol=0)


def test_the_order_changes_with_seed_and_epoch_and_leaves_the_global_generators_alone(split):
    data, before = split(ROWS), (torch.get_rng_state(), random.getstate())
    starts = [next(Loader(data, 8, seed=seed).updates(Position(epoch))) for seed, epoch in [(0, 0), (1, 0), (0, 1)]]
    assert len({frozenset(labelled_rows(update.batches)) for update in starts}) == 3
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def test_processes_share_out_the_rows_of_one_process(path, split):
    data = split(path, held_out_percent=25)
    one = Loader(data, batch_size=15, accumulation=2)
    many = [Loader(data, batch_size=5, accumulation=2, rank=rank, processes=3) for rank in range(3)]
    for whole, *shares in zip(*map(first_epoch, [one, *many]), strict=True):
        assert labelled_rows(batch for share in shares for batch in share.batches) == labelled_rows(whole.batches)
        assert {len(share.batches) for share in shares} == {len(whole.batches)}
    assert one.updates_per_epoch == len(list(first_epoch(one)))
    assert labelled_rows(batch for loader in many for batch in loader.held_out()) == labelled_rows(one.held_out())


def test_a_little_text_trains_and_too_little_says_how_much_is_needed(split, tmp_path):
    (tmp_path / "three.txt").write_text("\n".join(CLEAN_ROWS[:3]))
    data = split(tmp_path / "three.txt", block_size=1024)
    assert len(data.train) == data.held_out_count == 1
    (tmp_path / "word.txt").write_text("the")
    with pytest.raises(DataError, match="needs at least 32 tokens"):
        split(tmp_path / "word.txt")


def test_the_cache_is_used_until_something_changes(split, tokenizer, tmp_path):
    def cached(**options):
        return split(path, **options).read[0][1].from_cache

    (path := tmp_path / "a.txt").write_text("one two " * 40)
    assert [cached(), cached(), cached(block_size=32), cached(not_before=time.time())] == [False, True, True, False]
    first, stat = split(path).digest, path.stat()
    path.write_text("two one " * 40)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not cached() and split(path).digest != first
    tokenizer.add_tokens(["two"])
    assert [cached(), cached()] == [False, True]
    for file in (tmp_path / "cache").glob("*/tokens.bin"):
        os.truncate(file, 8)
    assert not cached()


def test_only_one_of_several_callers_tokenises(split):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(split, [ROWS] * 4))
    assert sorted(data.read[0][1].from_cache for data in results) == [False, True, True, True]


def test_a_stream_writes_nothing_and_reads_only_what_it_needs(split, tmp_path, small_windows, monkeypatch):
    monkeypatch.setattr(parting, "SAMPLE_CHARS", 2000)
    (tmp_path / "a.jsonl").write_text(ROWS.read_text("utf-8") * 5 + "{broken", "utf-8")
    loader = Loader(split(tmp_path / "a.jsonl", streaming=True), 2)
    assert next(loader.updates(Position())).tokens > 64
    assert not (tmp_path / "cache").exists()
    with pytest.raises(DataError, match="line 241"):
        list(first_epoch(loader))


@pytest.mark.parametrize("stream", [False, True])
def test_updates_made_ahead_on_a_thread_are_the_same(stream, split, small_windows, device):
    expected = list(itertools.islice(Loader(split(ROWS, streaming=stream), 5, 2)._host_updates(Position()), 12))
    threads = threading.active_count()
    updates = Loader(split(ROWS, streaming=stream), 5, 2, device=torch.device(device)).updates(Position())
    for theirs in expected:
        ours = next(updates)
        assert (ours.labels, ours.tokens, ours.position) == (theirs.labels, theirs.tokens, theirs.position)
        assert ours.batches[0]["input_ids"].device.type == device and threading.active_count() > threads
        torch.testing.assert_close(ours.batches, theirs.batches, check_device=False)
    updates.close()
    assert threading.active_count() <= threads


def test_evaluating_while_a_thread_reads_ahead_mixes_no_rows(split, monkeypatch):
    """Both kinds of rows come from one file. Here its reads are slow, as on a network drive."""
    data = split(ROWS)
    loader = Loader(data, 4)
    updates, held_out = list(itertools.islice(loader.updates(Position()), 5)), list(loader.held_out())
    tokens = data.read[0][1].corpus.tokens
    file = tokens._file
    slow = SimpleNamespace(seek=file.seek, read=lambda size: time.sleep(0.002) or file.read(size))
    monkeypatch.setattr(tokens, "_file", slow)
    for expected, update in zip(updates, loader.updates(Position()), strict=False):
        torch.testing.assert_close(update.batches, expected.batches)
        torch.testing.assert_close(list(loader.held_out()), held_out)
