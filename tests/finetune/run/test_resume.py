import os
import shutil

import pytest

from accel_ext.finetune.run.state import RunState
from tests.data.support import CHAT_CASES, ODD_FILES, exchange, read_jsonl, write_jsonl
from tests.finetune.support import assert_same_run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"streaming": True, "capture": "on"},
        {"mixed_precision": "fp16", "master_weights": "compact"},
        {"lora_rank": 2, "mixed_precision": "bf16", "keep_best": True, "eval_steps": 2, "learning_rate": 0.3},
    ],
    ids=["plain", "streamed-captured", "compact", "lora-best"],
)
def test_a_resume_in_any_epoch_equals_the_unbroken_run(options, recipe, gpt2):
    options = options | {"model_name_or_path": gpt2, "gradient_accumulation_steps": 3, "max_train_steps": 10}
    unbroken = recipe("unbroken", checkpointing_steps=1, **options)
    for step in (2, 4, 7):
        path = unbroken.folder / f"step_{step}"
        assert_same_run(unbroken, recipe(f"from{step}", resume_from_checkpoint=path, **options))


def test_each_way_to_name_a_checkpoint(recipe):
    unbroken = recipe("unbroken", checkpointing_steps=2)
    for index, form in enumerate(["{}/step_2/", "step_2", "latest", "{}", "{}/step_4"]):
        folder = shutil.copytree(unbroken.folder, unbroken.folder.with_name(f"out{index}"))
        resumed = recipe(folder.name, checkpointing_steps=2, resume_from_checkpoint=form.format(folder))
        assert f"after update {2 if 'step_2' in form else 4}" in resumed.out
        assert_same_run(unbroken, resumed)


def test_checkpoints_by_epoch_are_pruned(recipe):
    options = {"per_device_train_batch_size": 16, "max_train_steps": None, "num_train_epochs": 4}
    assert recipe(checkpointing_steps="epoch", save_total_limit=2, **options).checkpoints == ["step_6", "step_8"]


def test_latest_passes_over_a_damaged_checkpoint(recipe):
    unbroken, run = recipe("unbroken"), recipe(checkpointing_steps=2)
    os.truncate(run.folder / "step_4" / "model.safetensors", 100)
    assert "step_4" in recipe(fails=True, resume_from_checkpoint="step_4").error
    assert_same_run(unbroken, run)
    resumed = recipe(resume_from_checkpoint="latest")
    assert "after update 2" in resumed.out
    assert_same_run(unbroken, resumed)


def test_a_resume_with_other_data_or_batches_is_refused(recipe):
    run = recipe(checkpointing_steps=2)
    for change, words in (
        ({"per_device_train_batch_size": 2}, "x processes) was 4, is 2"),
        ({"block_size": 32}, "--block_size was 64, is 32"),
        ({"train_file": ODD_FILES / "clean.jsonl"}, "the tokenised data"),
    ):
        assert words in recipe(fails=True, resume_from_checkpoint="step_2", **change).error
    assert run.results["steps"] == 4
    # The same text under another name is the same data.
    assert recipe(resume_from_checkpoint="step_2", train_file=ODD_FILES / "crlf.txt").column("step") == [1, 2, 3, 4]


def test_resuming_over_another_run_leaves_none_of_its_checkpoints(recipe):
    source, _ = recipe("source", checkpointing_steps=2), recipe(checkpointing_steps=3, seed=1)
    resumed = recipe(resume_from_checkpoint=source.folder / "step_2", overwrite_output_dir=True)
    assert resumed.checkpoints == ["step_4"] and source.checkpoints == ["step_2", "step_4"]


def test_a_finished_run_can_be_made_longer(recipe):
    recipe(checkpointing_steps=4)
    rates = recipe(resume_from_checkpoint="latest", max_train_steps=6).column("learning_rate")
    assert rates[4:] == pytest.approx([2e-3 / 2, 1e-3 / 2])


def test_a_resume_with_other_clipping_or_precision_is_refused(recipe, monkeypatch):
    recipe(checkpointing_steps=2, mixed_precision="no")
    for change, words in (
        ({"max_grad_norm": 0.5, "mixed_precision": "no"}, "--max_grad_norm was 1.0, is 0.5"),
        ({"mixed_precision": "bf16"}, 'the mixed precision was "no", is "bf16"'),
    ):
        assert words in recipe(fails=True, resume_from_checkpoint="step_2", **change).error
    # What counts is the precision in effect, whether the flag or the launcher set it.
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert 'is "bf16"' in recipe(fails=True, resume_from_checkpoint="step_2").error
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert recipe(resume_from_checkpoint="step_2").results["steps"] == 4


@pytest.mark.parametrize("length", [{"max_train_steps": 2}, {"max_train_steps": None, "num_train_epochs": 1}])
def test_a_checkpoint_past_the_end_of_the_run_is_told(length, recipe):
    recipe(checkpointing_steps=4, per_device_train_batch_size=16)
    options = {"resume_from_checkpoint": "step_4", "per_device_train_batch_size": 16}
    assert "past the end" not in recipe(**options).out
    assert "past the end of this run, after update 4 of 2" in recipe(**options, **length).out


@pytest.fixture
def released_recipe(recipe, monkeypatch):
    """Run the recipe, and save only the settings that version 0.1.0 saved."""

    def state_dict(self, usual=RunState.state_dict):
        later = ("--max_grad_norm", "the mixed precision", "the version of the labels")
        assert set(later) <= self.settings.keys()
        return usual(self) | {"settings": {name: value for name, value in self.settings.items() if name not in later}}

    def released_recipe(*name, **options):
        with monkeypatch.context() as patch:
            patch.setattr(RunState, "state_dict", state_dict)
            patch.setattr("accel_ext.finetune.run.inputs.has_split_of_0_2", lambda options: True)
            return recipe(*name, checkpointing_steps=2, **options)

    return released_recipe


def test_a_released_checkpoint_whose_labels_were_right_resumes_exactly(released_recipe, recipe, chat_file):
    old = released_recipe("old", train_file=chat_file, max_grad_norm=0.5)
    resumed = recipe(resume_from_checkpoint=old.folder / "step_2", train_file=chat_file, max_grad_norm=0.5)
    assert "labels have changed" not in resumed.out
    assert_same_run(old, resumed)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_released_checkpoint_whose_labels_were_wrong_says_so(streaming, released_recipe, recipe, tmp_path):
    # That version trained on a reply of weight 0, so its labels are today's for the same rows with no weights.
    weighted, rows = CHAT_CASES / "weights.jsonl", read_jsonl(CHAT_CASES / "weights.jsonl")
    unweighted = [exchange(*(message["content"] for message in row["messages"])) for row in rows]
    options = {"block_size": 128, "streaming": streaming, "keep_best": True, "eval_steps": 1, "learning_rate": 1e-9}
    released_recipe(train_file=write_jsonl(tmp_path / "old.jsonl", unweighted), **options)

    options |= {"resume_from_checkpoint": "step_2", "checkpointing_steps": 3}
    resumed = recipe(train_file=weighted, **options)
    assert "the labels have changed" in resumed.out and resumed.column("step") == [1, 2, 3, 4]
    assert resumed.results["exported_step"] > 2
    options["resume_from_checkpoint"] = "step_3"  # which is of the new labels
    assert "the tokenised data" in recipe(fails=True, train_file=tmp_path / "old.jsonl", **options).error
    assert "labels have changed" not in recipe(train_file=weighted, **options).out


def test_a_released_checkpoint_of_other_plain_text_is_refused(released_recipe, recipe):
    released_recipe()
    other = ODD_FILES / "clean.jsonl"
    assert "the tokenised data" in recipe(fails=True, train_file=other, resume_from_checkpoint="step_2").error


def test_marking_a_reply_as_bad_makes_other_data_for_a_new_checkpoint(recipe, tmp_path):
    rows = read_jsonl(CHAT_CASES / "weights.jsonl")
    unweighted = [exchange(*(message["content"] for message in row["messages"])) for row in rows]
    recipe(train_file=write_jsonl(tmp_path / "a.jsonl", unweighted), block_size=128, checkpointing_steps=2)
    options = {"train_file": CHAT_CASES / "weights.jsonl", "block_size": 128, "resume_from_checkpoint": "step_2"}
    assert "the tokenised data" in recipe(fails=True, **options).error


def test_a_dry_run_says_what_a_resume_would(recipe):
    resume = {"resume_from_checkpoint": recipe("first", checkpointing_steps=4).folder / "step_4", "dry_run": "true"}
    assert "already past the end" in recipe(max_train_steps=2, **resume).out
    assert "--max_grad_norm was 1.0" in recipe(max_grad_norm=2, fails=True, **resume).error
