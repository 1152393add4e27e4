"""Chat data through the whole recipe."""

import sys

from tests.data.oracle import TEMPLATES
from tests.data.support import CHAT_CASES, read_jsonl, write_jsonl
from tests.finetune.support import assert_same_run

MESSAGES = CHAT_CASES / "messages.jsonl"


def test_a_mix_of_layouts_trains_like_the_same_messages(recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)  # Local files do not need it.
    turns = [[message["content"] for message in row["messages"]] for row in read_jsonl(MESSAGES)]
    named = write_jsonl(tmp_path / "named.jsonl", [{"q": question, "a": answer} for question, answer in turns])
    files = [CHAT_CASES / "sharegpt.jsonl", CHAT_CASES / "alpaca.json", CHAT_CASES / "preference.jsonl", named]
    mixed = recipe("mixed", train_file=files, columns=["prompt=q", "completion=a"])
    assert_same_run(mixed, recipe(train_file=write_jsonl(tmp_path / "all.jsonl", 4 * read_jsonl(MESSAGES))))


def test_what_is_left_out_is_told_in_the_summary_and_the_dry_run_and_from_the_cache(recipe, tmp_path):
    rows = [*read_jsonl(MESSAGES), {"prompt": "Why?", "completion": "No.", "label": False}]
    rows[1]["source"] = "A forum."
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    dry, real = recipe(train_file=path, dry_run=True), recipe(train_file=path)
    assert "(cached)" in real.out
    for run in (dry, real):
        assert f"left out 1 row marked as false or 0 in 'label' (first: {path}, line 5); " in run.out
        assert f"1 row without using the columns 'source' (first: {path}, line 2); " in run.out


def test_a_refusal_names_the_template_the_line_and_the_way_out(recipe):
    template = TEMPLATES / "smollm2.jinja"
    error = recipe(fails=True, train_file=CHAT_CASES / "tool-calls.jsonl", chat_template=template).error
    assert f"tool-calls.jsonl, line 1: the chat template of {template} drops tool calls" in error
    assert "--chat_template" in error


def test_the_named_token_ends_each_reply(recipe):
    assert "<|eos|>]]" in recipe(train_file=MESSAGES, eos_token="<|eos|>", dry_run=True).out
    assert "--eos_token '<|stop|>' is not a single token" in recipe(fails=True, eos_token="<|stop|>").error


def test_a_run_of_a_released_version_resumes_with_its_own_rows(recipe, chat_file, monkeypatch):
    options = {"train_file": chat_file, "checkpointing_steps": 1, "max_train_steps": 2}
    with monkeypatch.context() as released:
        released.setattr("accel_ext.finetune.run.inputs.has_split_of_0_2", lambda options: True)
        whole = recipe("whole", **options)
    resumed = recipe(resume_from_checkpoint=whole.folder / "step_1", **options)
    assert ": 40 examples" in resumed.out and "an earlier version began this run" in resumed.out
    assert_same_run(resumed, whole)


def test_a_resumed_stream_whose_end_has_changed_is_refused(recipe, chat_file, monkeypatch):
    monkeypatch.setattr("accel_ext.data.store.streaming.WINDOW_TOKENS", 300)
    monkeypatch.setattr("accel_ext.data.held_out.parting.SAMPLE_CHARS", 600)
    options = {"train_file": chat_file, "streaming": True, "checkpointing_steps": 1, "max_train_steps": 1}
    recipe(**options)
    write_jsonl(chat_file, read_jsonl(chat_file)[:-1])
    assert "the tokenised data" in recipe(fails=True, resume_from_checkpoint="latest", **options).error
