"""Each layout gives the tokens of the same conversation in `messages`, and what is not used is told."""

import csv
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from accel_ext.data import DataError, Encoder, open_dataset
from tests.data.oracle import ids, tokenizer_for
from tests.data.support import CHAT_CASES, exchange, read_jsonl, trained, write_jsonl

MESSAGES = CHAT_CASES / "messages.jsonl"
QUESTION, ANSWER = exchange("Why?", "So.")["messages"]
SYSTEM = {"role": "system", "content": "Be brief."}
WRONG = {"role": "assistant", "content": "No idea."}


@pytest.mark.parametrize("name", ["sharegpt.jsonl", "alpaca.json", "preference.jsonl"])
def test_a_sample_file_equals_its_messages(name, read):
    assert read(CHAT_CASES / name) == read(MESSAGES)


def in_every_layout(system, question, answer):
    turns = exchange(question, answer)["messages"]
    shared = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    rows = [
        {"messages": turns},
        {"conversations": shared},
        {"conversation": turns},
        {"messages": shared},
        {"instruction": question, "input": "", "output": answer},
        {"prompt": question, "completion": answer},
        {"prompt": turns[:1], "completion": turns[1:]},
        {"prompt": question, "chosen": answer, "rejected": "No."},
        {"prompt": question, "chosen": turns, "rejected": [turns[0], WRONG]},
        {"chosen": turns, "rejected": [turns[0], WRONG]},
        {"instruction": question, "chosen": answer, "rejected": "No."},
        {"conversations": shared[:1], "chosen": shared[1], "rejected": {"from": "gpt", "value": "No."}},
        {"instruction": question, "output": answer, "text": f"### {question} ### {answer}"},
        {"messages": [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in turns]},
        {"input": {"messages": turns[:1], "tools": []}, "preferred_output": turns[1:], "non_preferred_output": [WRONG]},
    ]
    bedrock = {"messages": [turn | {"content": [{"text": turn["content"]}]} for turn in turns]}
    return [*(row | {"system": system} for row in rows), bedrock | {"system": [{"text": system}]}]


@pytest.mark.parametrize("seed", range(8))
def test_any_text_in_any_layout_mixed_in_json_or_csv(seed, read, encode, tokenizer, tmp_path):
    rng = random.Random(seed)
    words = ['"', ",", ";", "\n", "\\", "None", "007", "[", "{", "é", "漢", " ", "<|end|>", "end", "false"]
    system, question, answer = ("".join(rng.choices(words, k=rng.randrange(8))) + rng.choice("e|7") for _ in range(3))
    messages = [{"role": "system", "content": system}, *exchange(question, answer)["messages"]]
    expected = encode({"messages": messages})
    assert tokenizer.decode(ids(expected)) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert trained(tokenizer, expected) == [answer + "<|end|>"]

    rows = in_every_layout(system, question, answer)
    assert encode(*rows) == expected * len(rows)
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    assert read(tmp_path / "a.csv") == expected * len(rows)


def test_the_chosen_column_alone_still_gets_its_question(read):
    assert read(CHAT_CASES / "preference.jsonl", text_column="chosen") == read(MESSAGES)


def test_values_as_people_and_pandas_write_them(encode, tally):
    expected, missing = encode(exchange("Why?", "So.")), float("nan")
    assert encode({"messages": [QUESTION | {"role": "User:"}, ANSWER | {"weight": missing}]}) == expected
    assert encode({"instruction": "Why?", "input": missing, "output": "So.", "system": missing}) == expected
    assert encode({"input_ids": [5.0, 6.0]}) == [~5, 6] and not tally.counts
    encode({"instruction": None, "output": "So."}, {"prompt": "", "completion": "So."})
    assert tally.counts == {"empty_turn": 2}


def test_alpacas_input_and_history(encode):
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]]}
    assert encode(row) == encode(exchange("Hi", "Hello", "Add.\n\n1 2", "3"))


def test_only_the_turns_in_which_a_pair_differs_are_trained(encode, tokenizer, tally):
    shared = exchange("Hi", "Hello", "Why?")["messages"]
    assert trained(tokenizer, encode({"chosen": [*shared, ANSWER], "rejected": [*shared, WRONG]})) == ["So.<|end|>"]
    assert "'rejected'" in tally.remarks()[0]
    with pytest.raises(DataError, match=r"line 1: 'chosen' holds an answer, but .*--columns prompt=NAME"):
        encode({"question": "Why?", "chosen": "So.", "rejected": "No."})


def test_other_names_are_mapped_and_mix_with_the_usual_ones(encode):
    expected = encode({"messages": [SYSTEM, QUESTION, ANSWER]})
    row = {"Question": "Why?", "answer": "So.", "rules": "Be brief.", "text": "Why? So."}
    columns = {"prompt": "question", "completion": "answer", "system": "rules"}
    assert encode(row, {"messages": [SYSTEM, QUESTION, ANSWER]}, columns=columns) == 2 * expected
    dialog = [{"speaker": turn["role"], "said": turn["content"]} for turn in (SYSTEM, QUESTION, ANSWER)]
    assert encode({"dialog": dialog}, columns={"messages": "dialog", "role": "speaker", "content": "said"}) == expected
    with pytest.raises(DataError, match="--columns prompt=NAME completion=NAME"):
        encode({"question": "Why?", "answer": "So."})
    with pytest.raises(DataError, match="'promt' is no part of a layout"):
        encode(row, columns={"promt": "question"})


def test_a_system_column_is_the_system_message(read, encode, tally):
    rows = read_jsonl(CHAT_CASES / "system-column.jsonl")
    inside = [{"messages": [{"role": "system", "content": row["system"]}, *row["messages"]]} for row in rows]
    assert read(CHAT_CASES / "system-column.jsonl") == encode(*inside) and not tally.counts
    assert encode(inside[0] | {"system": "Another."}) == encode(inside[0])
    assert tally.names == {"unused_columns": ["'system'"]}


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": "0.0"}, {"train": False}, {"Train": "FALSE"}])
def test_a_reply_marked_as_bad_is_read_but_is_no_label(mark, encode, tokenizer, tally):
    stored = encode({"messages": [QUESTION | mark, WRONG | mark, QUESTION, ANSWER | {"weight": 1}]})
    assert trained(tokenizer, stored) == ["So.<|end|>"] and "No idea." in tokenizer.decode(ids(stored))
    assert tally.counts == {"masked_reply": 1}


@pytest.mark.parametrize(
    ("question", "answer", "words"),
    [
        ({}, {"weight": "low"}, "a message's 'weight' is 'low'"),
        ({}, {"weight": 0.5}, "a message's 'weight' is 0.5"),
        ({}, {"Loss_Weight": "2"}, "a message's 'loss_weight' is '2'"),
        ({}, {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}, "a message's 'train_detail'"),
        ({}, {"mask": True}, "a message's 'mask' cannot be honoured"),
        ({"loss_weight": 1.0}, {}, "'loss_weight' asks to train on a user message"),
        ({"content": [{"text": "Why?", "train": True}]}, {}, "'train' asks to train on a user message"),
        ({"images": ["aGk="]}, {}, r".* not text \(images"),
        ({"content": [{"image": {"format": "png"}}]}, {}, r".* not text \(image"),
        ({"content": [{"type": "image_url", "value": "a.png"}]}, {}, r".* not text \(image_url"),
        ({}, {"content": [{"toolUse": {"name": "f"}}]}, "a message has a toolUse part"),
    ],
    ids=str,
)
def test_a_key_of_a_message_that_cannot_be_honoured_is_refused(question, answer, words, encode):
    with pytest.raises(DataError, match=f"line 1: {words}"):
        encode({"messages": [QUESTION | question, ANSWER | answer]})


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ({"weight": 0.5}, "weight"),
        ({"sample_weight": "3"}, "weight"),
        ({"weight": 1, "loss_weight": 0}, "weight"),
        ({"loss_mask": [0, 1]}, "weight"),
        ({"train_on_inputs": True}, "weight"),
        ({"labels": [-100, 7]}, "weight"),
        ({"position_ids": [0, 1, 0, 1]}, "weight"),
        ({"images": ["a"]}, "images"),
        ({"Image URL": "https://example.org/7"}, "images"),
        ({"audio": {"path": "a"}}, "images"),
        ({"scan": "pages/7.PNG"}, "images"),
    ],
    ids=str,
)
def test_a_column_that_cannot_be_honoured_is_refused_until_it_is_ignored(extra, name, encode):
    for row in (exchange("Why?", "So."), {"text": "So."}):
        with pytest.raises(DataError, match=f"line 1: {list(extra)[-1]!r} .*--columns {name}="):
            encode(row | extra)
        assert encode(row | extra, columns={name: ""}) == encode(row)
    with pytest.raises(DataError, match=f"--columns {name}="):
        encode({"prompt": "Why?", "chosen": "So.", "rejected": "No."} | extra, pairs=True)


def test_columns_that_only_sound_like_those_are_passed(encode):
    extra = {"images": [], "image": None, "image_id": "a7", "num_images": 0, "attention_mask": [1], "weight_kg": 7}
    assert encode({"text": "So.", "masked": "S_."} | extra) == encode({"text": "So."})


def test_pictures_in_parquet_are_refused_whatever_their_column_is_called(read, tmp_path):
    table = pyarrow.Table.from_pylist([{"text": "A cat.", "seen": {"bytes": b"\x89PNG", "path": None}}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(DataError, match="row 1: 'seen' holds images"):
        read(tmp_path / "a.parquet")


def test_reasoning_and_calls_as_parts_equal_their_keys(encode):
    options, call = {"tokenizer": tokenizer_for("qwen3")}, {"name": "tide", "arguments": {"port": "Brest"}}
    expected = encode({"messages": [QUESTION, ANSWER | {"reasoning": "Hm.", "tool_calls": [call]}]}, **options)
    for thought in ({"type": "reasoning", "value": "Hm."}, {"reasoningContent": {"reasoningText": {"text": "Hm."}}}):
        parts = [thought, {"text": "So."}, {"type": "tool_call", "value": json.dumps(call)}]
        assert encode({"messages": [QUESTION, ANSWER | {"content": parts}]}, **options) == expected


@pytest.mark.parametrize(("good", "bad"), [(True, False), ("TRUE", "False"), (1, 0)])
def test_a_row_marked_as_bad_is_left_out_and_told(good, bad, encode, tally):
    rows = [{"prompt": "Why?", "completion": "So.", "label": good}, {"prompt": "?", "completion": "No", "label": bad}]
    assert encode(*rows) == encode(exchange("Why?", "So."))
    (remark,) = tally.remarks()
    assert "left out 1 row" in remark and "line 2" in remark and "--columns label=" in remark
    assert encode(*rows, columns={"label": ""}) == encode(exchange("Why?", "So."), exchange("?", "No"))
    with pytest.raises(DataError, match="nothing is left to train on: left out 1 row"):
        encode(rows[1])


def test_a_class_label_beside_plain_text_leaves_nothing_out(encode, as_documents):
    assert encode({"text": "dull", "label": 0}, {"text": "fine", "label": 1}) == as_documents(["dull", "fine"])


def test_text_that_is_not_used_is_told(encode, tally):
    plain = exchange("Why?", "So.")
    keyed = {"messages": [QUESTION | {"context": "A report."}, ANSWER]}
    stored = encode(plain | {"id": 7, "score": "0.5"}, plain | {"notes": ["A note."]}, keyed, {"question": "Who?"})
    assert stored == 3 * encode(plain)
    unknown, columns, keys = tally.remarks()
    assert "1 row" in columns and "'notes'" in columns and "line 2" in columns and "--columns" in columns
    assert "1 example" in keys and "'context'" in keys and "line 3" in keys
    assert "'question'" in unknown and "line 4" in unknown


def test_token_ids_are_trained_on_as_they_are(encode):
    assert encode({"input_ids": [5, 6, 7]}) == [~5, 6, 7]
    assert encode({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}) == [~5, ~6, 7]
    assert encode({"input_ids": "[5, 6, 7]", "completion_mask": [0, 0, 1]}) == [~5, ~6, 7]
    assert encode({"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}) == [~5, 6]
    stored = encode(exchange("Why?", "So."))
    row = {"input_ids": ids(stored), "labels": [token if token >= 0 else -100 for token in stored]}
    assert encode(row, exchange("Why?", "So.")) == 2 * stored


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"input_ids": [5, 384]}, "token 384, which is outside the model's vocabulary"),
        ({"input_ids": [5, -1]}, "token -1, which is outside"),
        ({"input_ids": [5, 2**32 + 6]}, "outside"),
        ({"input_ids": [5, 2**70]}, "whole numbers"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"input_ids": [[5, 6]]}, "flat list of whole numbers"),
        ({"input_ids": [5, 6], "labels": [6]}, "1 entries for 2 tokens"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "its own token or -100"),
        ({"messages": [QUESTION | {"content": [{"type": "image_url", "image_url": "a"}]}]}, r"not text \(image_url"),
        ({"messages": [QUESTION | {"content": [{"type": "image", "text": ""}]}]}, r"not text \(image"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{a"}]}]}, "not valid JSON"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"arguments": {}}]}]}, 'needs a "name"'),
        ({"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "pairs"),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(row, words, encode):
    with pytest.raises(DataError, match=f"line 2: .*{words}"):
        encode(exchange("Why?", "So."), row)


def calling(*arguments):
    calls = [{"type": "function", "function": {"name": "order", "arguments": given}} for given in arguments]
    turns = [{"role": "assistant", "content": None, "tool_calls": calls}, {"role": "tool", "content": '{"ok": 1}'}]
    properties = {key: {"type": "string", "description": "A name."} for key in ("port", "cake") if key in str(calls)}
    function = {"name": "order", "description": "Order.", "parameters": {"type": "object", "properties": properties}}
    return {"messages": [QUESTION, *turns, ANSWER], "tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("template", ["qwen2_5", "gemma4", "deepseekv3", "gptoss"])
def test_every_spelling_of_a_tool_call_gives_the_same_tokens(template, encode):
    options = {"tokenizer": tokenizer_for(template), "block_size": 4096}
    record = calling({"port": "Brèst"})
    function, result = record["messages"][1]["tool_calls"][0]["function"], record["messages"][2]
    sharegpt = [
        ("human", "Why?"),
        ("function_call", json.dumps(function)),
        ("observation", '{"ok": 1}'),
        ("gpt", "So."),
    ]
    legacy = [{"role": "assistant", "function_call": function}, result | {"role": "function", "content": {"ok": 1}}]
    expected = encode(record, **options)
    for other in (
        calling(json.dumps({"port": "Brèst"})),
        {
            "conversations": [{"from": role, "value": value} for role, value in sharegpt],
            "tools": json.dumps([record["tools"][0]["function"]]),
        },
        {"messages": [QUESTION, *legacy, ANSWER], "functions": [record["tools"][0]["function"]]},
    ):
        assert encode(other, **options) == expected


def test_a_tools_output_inside_the_assistants_message_is_no_label(encode):
    tokenizer, record = tokenizer_for("gemma4"), calling({"port": "Brest"})
    responses = [{"name": "order", "response": {"tide": "Secret"}}]
    record["messages"] = [QUESTION, record["messages"][1] | {"tool_responses": responses, "content": "So."}]
    stored = encode(record, tokenizer=tokenizer, block_size=4096)
    call, answer = trained(tokenizer, stored)
    assert "Secret" in tokenizer.decode(ids(stored)) and "Secret" not in call and answer == "So.<turn|>"


@pytest.mark.parametrize("route", ["parquet", "data set", "stream"])
def test_the_nulls_that_arrow_fills_in_are_not_trained_on(route, read, tally, tmp_path, monkeypatch):
    tokenizer, records = tokenizer_for("qwen2_5"), [calling({"port": "Brest"}), calling({"cake": "plum"})]
    expected = read(write_jsonl(tmp_path / "a.jsonl", records), tokenizer=tokenizer, block_size=4096)
    (folder := tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(records), folder / "train.parquet")
    assert "'port': None" in str(table.to_pylist())
    if route == "parquet":
        assert read(folder, tokenizer=tokenizer, block_size=4096) == expected
    else:
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        source, _ = open_dataset(str(folder), streaming=route == "stream")
        assert [int(token) for part in Encoder(tokenizer, 4096).encode(source, tally) for token in part] == expected


def test_a_null_that_json_holds_is_kept_and_told(encode, tally):
    tokenizer = tokenizer_for("qwen2_5")
    stored = encode(calling({"port": None, "cake": "plum"}), tokenizer=tokenizer, block_size=4096)
    assert '{"port": null, "cake": "plum"}' in trained(tokenizer, stored)[0]
    assert tally.counts == {"null_argument": 1}


def test_parts_are_joined_as_the_template_does_or_by_a_newline(read, encode, tokenizer):
    first = read_jsonl(CHAT_CASES / "parts.jsonl")[0]
    assert encode(first) == encode(exchange("Be brief.\nName a grain.", "Barley."))
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "m.content", "m.content if m.content is string else m.content | map(attribute='text') | join(' + ')"
    )
    assert encode(first) == encode(exchange("Be brief. + Name a grain.", "Barley."))


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"loss_mask": 0}, {"masked": True}, {"loss_weight": 0.0}, {"trainable": False}], ids=str
)
def test_other_trainers_marks_on_a_reply_are_obeyed(mark, encode, tokenizer, tally):
    opposite = {name: not value for name, value in mark.items()}
    stored = encode({"messages": [QUESTION, WRONG | mark, QUESTION, ANSWER | opposite]})
    assert trained(tokenizer, stored) == ["So.<|end|>"] and tally.counts == {"masked_reply": 1}


def test_a_mark_on_one_part_of_a_reply_is_refused(encode):
    parts = [{"type": "text", "text": "No idea.", "train": False}, {"type": "text", "text": "So."}]
    with pytest.raises(DataError, match="line 1: one part of a reply is marked"):
        encode({"messages": [QUESTION, ANSWER | {"content": parts}]})


@pytest.mark.parametrize("mark", [{"kto_tag": False}, {"label": -1}, {"weight": -0.5}, {"loss_weight": 0}], ids=str)
def test_other_marks_of_a_bad_conversation(mark, encode, tally):
    good = exchange("Why?", "So.")
    assert encode(good, exchange("Why?", "No idea.") | mark) == encode(good) and tally.counts == {"marked_bad": 1}


@pytest.mark.parametrize("name", ["weight", "train"])
def test_plain_text_is_left_out_by_a_zero_that_is_no_class(name, encode, as_documents, tally):
    assert encode({"text": "Good.", name: 1}, {"text": "Bad.", name: 0}) == as_documents(["Good."])
    assert tally.counts == {"marked_bad": 1}


@pytest.mark.parametrize("row", [{"text": "So."}, exchange("Why?", "So.")], ids=["text", "chat"])
def test_unused_lists_and_formulas_are_told_but_not_numbers_or_dates(row, encode, tally):
    encode(row | {"labels": [3, 7], "context": "2 + 2 = ?", "id": "17", "score": "-1.5", "day": "2024-01-02 10:30"})
    assert tally.names["unused_columns"] == ["'labels'", "'context'"]


@pytest.mark.parametrize(
    "call",
    [
        {"type": "function", "function": {"name": "tide", "input": {"port": "Brest"}}},
        {"type": "function", "function": {"name": "tide"}, "arguments": {"port": "Brest"}},
    ],
)
def test_arguments_in_an_unusual_place_are_not_lost(call, encode):
    tokenizer = tokenizer_for("qwen2_5")
    stored = encode({"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]}]}, tokenizer=tokenizer)
    assert '"arguments": {"port": "Brest"}' in trained(tokenizer, stored)[0]


def test_a_templates_own_reasoning_tags_are_not_told_as_spelled_out(read, tally):
    tokenizer = tokenizer_for("deepseek_r1_distill")
    stored = read(CHAT_CASES / "think-inline.jsonl", tokenizer=tokenizer)
    assert tokenizer.convert_tokens_to_ids("</think>") in stored and not tally.counts


def test_labels_that_are_classes_are_not_taken_for_marks(encode):
    rows = [{"prompt": f"Text {n}", "completion": "a", "label": label} for n, label in enumerate([1, 0, 2])]
    with pytest.raises(DataError, match=r"line 3: 'label' holds classes.*--columns label="):
        encode(*rows)
