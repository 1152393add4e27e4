import csv
import json
import random

import pytest
import torch

from accel_ext.data import DataError, Encoder, Files, Position, Source, Splits, open_dataset
from accel_ext.data.batch.pairs import PairEncoder, PairLoader, PairSplits
from accel_ext.data.tally import Tally
from tests.data.support import exchange, make_tokenizer, trained, write_jsonl

PLAIN = {"prompt": "Why?", "chosen": "So, it is.", "rejected": "No."}
ASKED, GOOD = exchange("Why?", "So, it is.")["messages"]
BAD = GOOD | {"content": "No."}


@pytest.fixture
def read(tmp_path):
    def read(rows, block_size=64, tokenizer=None, **options):
        path = write_jsonl(tmp_path / "pairs.jsonl", rows) if isinstance(rows, list) else rows
        source = path if isinstance(path, Source) else Files([str(path)], pairs=True, **options)
        other = Files([str(write_jsonl(tmp_path / "other.jsonl", [PLAIN | {"prompt": "Else?"}]))], pairs=True)
        encoder = PairEncoder(tokenizer or make_tokenizer(), block_size)
        return PairSplits(source, other, encoder, cache_dir=tmp_path / "cache")

    return read


def sides(data):
    return [[[x.tolist() for x in side] for side in (pair.chosen, pair.rejected)] for pair in data.train]


def labels(data):
    return [[text for x in side for text in trained(make_tokenizer(), x)] for side in sides(data)[0]]


def test_every_layout_gives_the_tokens_that_each_side_has_as_chat(read, tmp_path):
    rows = [
        PLAIN,
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"Prompt": "Why?", "CHOSEN": GOOD, "rejected ": "No."},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"chosen": [ASKED, GOOD], "rejected": "No."},
        {"prompt": "Why?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            "chosen": GOOD,
            "rejected": {"from": "gpt", "value": "No."},
        },
        {"instruction": "Why?", "input": "", "chosen": "So, it is.", "rejected": "No."},
        {"chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "conversation": [{"input": "Why?", "output": "So."}]},
        {"input": {"messages": [ASKED], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"chosen_messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
    ]
    chat = Files([str(write_jsonl(tmp_path / "chat.jsonl", [{"messages": [ASKED, last]} for last in (GOOD, BAD)]))])
    expected = [[example.tolist()] for example in Encoder(make_tokenizer(), 64).encode(chat, Tally())]
    assert sides(read(rows)) == [expected] * len(rows)

    with (tmp_path / "pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Export"], ["q", "better", "worse"], [], PLAIN.values()])
    names = {"prompt": "q", "chosen": "better", "rejected": "worse"}
    assert sides(read(tmp_path / "pairs.csv", columns=names)) == [expected]


def test_the_two_recipes_do_not_read_each_others_cache(read, tmp_path):
    assert len(sides(read([PLAIN]))[0]) == 2
    sources = [Files([str(tmp_path / name)]) for name in ("pairs.jsonl", "other.jsonl")]
    assert not Splits(*sources, Encoder(make_tokenizer(), 64), cache_dir=tmp_path / "cache").read[0][1].from_cache


def test_only_replies_after_the_shared_start_are_labels(read):
    start = exchange("One?", "Earlier.", "Why?")["messages"]
    data = read([{"system": "Be brief.", "chosen": [*start, GOOD, ASKED, GOOD], "rejected": [*start, BAD]}], 256)
    assert labels(data) == [["So, it is.<|end|>"] * 2, ["No.<|end|>"]]
    for (example,) in sides(data)[0]:
        assert make_tokenizer().decode([~x for x in example if x < 0]).startswith("<|start|>system\nBe brief.")


@pytest.mark.parametrize("prompt", [{}, {"prompt": "Why?"}, {"prompt": None}], ids=str)
def test_whole_conversations_may_open_with_the_assistant(read, prompt):
    start = [GOOD | {"content": "Hello."}, ASKED]
    data = read([prompt | {"chosen": [*start, GOOD], "rejected": [*start, BAD]}], 256)
    assert sides(data) == sides(read([{"prompt": start, "chosen": [GOOD], "rejected": [BAD]}], 256))
    assert not data.tally.remarks()


def test_sides_that_open_with_a_tools_result_keep_their_prompt(read):
    start, result = [ASKED, GOOD | {"content": "Wait."}], {"role": "tool", "content": "7"}
    data = read([{"prompt": start, "chosen": [result, GOOD], "rejected": [result, BAD]}], 256)
    assert sides(data) == sides(read([{"prompt": [*start, result], "chosen": [GOOD], "rejected": [BAD]}], 256))


@pytest.mark.parametrize("missing", [None, "", " ", float("nan"), [], {}], ids=repr)
def test_a_missing_side_is_no_empty_reply_where_no_template_is_applied(read, missing):
    texts = {"chosen": "Human: Why? Assistant: So.", "rejected": "Human: Why? Assistant: "}
    rows = [PLAIN, PLAIN | {"chosen": missing}, PLAIN | {"rejected": missing}, texts, texts | {"rejected": missing}]
    data = read(rows, tokenizer=make_tokenizer(None))
    assert len(data.train) == 1 and data.tally.counts == {"one_sided": 4}


def test_messages_that_pandas_wrote_to_csv_are_not_taken_for_text(read, tmp_path):
    import datasets

    row = {"prompt": "Why?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "pairs.csv")
    with pytest.raises(DataError, match="line 2: holds messages as Python prints them"):
        read(tmp_path / "pairs.csv")
    assert len(read([PLAIN | {"chosen": repr([ASKED])}]).train) == 1  # One reply may well be such code.


def test_two_whole_texts_are_split_between_words_and_get_no_template(read):
    texts = {"chosen": "Human: Why?\nAssistant: Since.", "rejected": "Human: Why?\nAssistant: Silence."}
    data = read([texts])
    assert labels(data) == [[" Since.<|end|>"], [" Silence.<|end|>"]]
    assert make_tokenizer().decode([~x for x in sides(data)[0][0][0] if x < 0]) == "Human: Why?\nAssistant:"
    assert "as two whole texts" in data.tally.remarks()[0]
    assert sides(read([texts | {"source": "a forum"}], columns={"prompt": ""})) == sides(data)


@pytest.mark.parametrize(
    ("row", "told"),
    [
        (PLAIN | {"rejected": PLAIN["chosen"]}, "whose two sides are equal (first"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED, GOOD]}, "whose two sides are equal (first"),
        (PLAIN | {"chosen": [GOOD | {"id": 1}], "rejected": [GOOD | {"id": 2}]}, "whose two sides are equal (first"),
        (PLAIN | {"chosen": "x " * 99 + "a", "rejected": "x " * 99 + "b"}, "equal once cut to the block size"),
        (PLAIN | {"prompt": "x " * 99}, "starts beyond the block size"),
        (PLAIN | {"rejected": ""}, "no reply on one side"),
        (PLAIN | {"chosen": None}, "no reply on one side"),
        ({"prompt": [ASKED], "chosen": [], "rejected": [BAD]}, "no reply on one side"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED]}, "no reply on one side"),
        ({"prompt": "", "chosen": "It is so.", "rejected": "It is not."}, "do not answer one prompt"),
        (PLAIN | {"prompt": "", "system": "Be brief."}, "do not answer one prompt"),
        ({"prompt": None, "chosen": [GOOD], "rejected": [BAD]}, "do not answer one prompt"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED | {"content": "How?"}, BAD]}, "do not answer one prompt"),
        ({"messages": [ASKED, GOOD]}, "no chosen or rejected reply"),
        (PLAIN | {"weight": 0}, "marked as false"),
    ],
)
def test_a_pair_that_teaches_nothing_is_left_out_and_told(read, row, told):
    data = read([PLAIN, row])
    (remark,) = data.tally.remarks()
    assert len(data.train) == data.tally.documents == 1 and told in remark and "line 2" in remark


def test_a_pair_that_still_differs_when_cut_is_kept_and_told_once(read):
    data = read([PLAIN | {"chosen": "a " * 99, "rejected": "b " * 99}])
    assert [len(side[0]) for side in sides(data)[0]] == [64, 64] and data.tally.counts == {"truncated": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASKED, GOOD]}, "needs the columns chosen and rejected.*recipes/clm.py"),
        ({"question": "Why?", "chosen": "It is so.", "rejected": "It is not."}, "--columns prompt=NAME"),
        ({"chosen": "So.", "rejected": "No."}, "--columns prompt=NAME"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "--columns prompt=NAME"),
        (PLAIN | {"rejected": PLAIN["chosen"]}, "nothing is left to train on.*equal"),
        (PLAIN | {"rejected": None}, "nothing is left to train on.*no reply on one side"),
        (PLAIN | {"rejected": 1.5}, "line 1: 'rejected' holds float"),
    ],
)
def test_data_with_no_usable_pair_is_refused(read, row, message):
    with pytest.raises(DataError, match=message):
        read([row])


def test_a_data_set_gives_pairs(tmp_path, read, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    (tmp_path / "set").mkdir()
    write_jsonl(tmp_path / "set" / "train.jsonl", [{"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}])
    source, _ = open_dataset(str(tmp_path / "set"), pairs=True)
    assert sides(read(source)) == sides(read([PLAIN]))


@pytest.mark.parametrize("seed", range(8))
def test_an_epoch_deals_each_pair_out_once_and_whole(read, seed):
    draw, tokenizer = random.Random(seed).randint, make_tokenizer()
    count, size, accumulation, processes = draw(1, 30), draw(1, 4), draw(1, 3), draw(1, 4)
    data = read([{"prompt": "?", "chosen": f"{i}" + "+" * draw(0, 9), "rejected": f"{i}-"} for i in range(count)])
    for index in range(count):
        data.train[index].reference[:] = index, -index
    loaders = [PairLoader(data, size, accumulation, seed, rank, processes) for rank in range(processes)]
    seen = []
    for _, *shares in zip(
        range(loaders[0].updates_per_epoch), *(loader.updates(Position()) for loader in loaders), strict=False
    ):
        assert len({len(share.batches) for share in shares}) == 1
        lengths, batches = [], [batch for share in shares for batch in share.batches]
        for batch in batches:
            for row in torch.nonzero(batch["is_pair"]).flatten().tolist():
                chosen, rejected = (ids[ids >= 0] for ids in batch["labels"][[row, size + row]])
                seen.append(index := int(tokenizer.decode(chosen[:-1]).rstrip("+")))
                assert tokenizer.decode(rejected[:-1]) == f"{index}-"
                assert batch["reference_logprobs"][[row, size + row]].tolist() == [index, -index]
                lengths.append(len(chosen))
        assert sum(sum(share.labels) for share in shares) == len(lengths)
        assert [float(batch["chosen_tokens"]) for batch in batches] == pytest.approx(
            [sum(lengths) / len(lengths)] * len(batches)
        )
    assert sorted(seen) == list(range(count))
