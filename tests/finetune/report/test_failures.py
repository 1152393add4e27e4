import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from transformers import BertConfig

from accel_ext.finetune.model import models
from recipes import clm
from tests.data.support import ODD_FILES


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"train_file": "missing.txt"}, "missing.txt: no such file"),
        ({"validation_file": ODD_FILES / "broken-line.jsonl"}, "broken-line.jsonl, line 17"),
        ({"model_name_or_path": "/no/such/model"}, "neither a folder nor a Hub repository"),
        ({"model_name_or_path": ODD_FILES}, "cannot load the model"),
        ({"block_size": 129}, "pass --block_size 128 or less"),
        ({"freeze": "layers.9"}, "matches no parameter"),
        ({"freeze": "*"}, "nothing to train"),
        ({"lora_rank": 2, "lora_target_modules": "q_proj,v_prj"}, "v_prj matches no module; this model has"),
        ({"report_to": "tensorbored"}, "no such tracker"),
        ({"chat_template": "missing.jinja"}, "cannot load the chat template"),
        ({"output_dir": ODD_FILES / "clean.txt" / "out"}, "is not a folder"),
        ({"resume_from_checkpoint": "step_7"}, "no such checkpoint"),
    ],
)
def test_a_mistake_is_one_line_before_any_weights_load(options, words, recipe, monkeypatch):
    monkeypatch.setattr(models, "load_model", lambda *_: pytest.fail("the weights were loaded"))
    run = recipe(fails=True, **options)
    assert words in run.error and not run.folder.exists()


def test_an_encoder_is_refused(recipe, tmp_path):
    BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "bert")
    assert "not a causal language model" in recipe(fails=True, model_name_or_path=tmp_path / "bert").error


def test_a_finished_run_is_replaced_only_on_request_and_only_by_a_run_that_starts(recipe):
    first = recipe(lora_rank=2, checkpointing_steps=2)
    (first.folder / "README.md").write_text("mine")
    before = files_in(first.folder)
    assert "holds an adapter" in recipe("next", fails=True, model_name_or_path=first.folder).error
    assert "--overwrite_output_dir" in recipe(fails=True).error
    assert "is empty" in recipe(fails=True, overwrite_output_dir=True, train_file=ODD_FILES / "empty.txt").error
    assert files_in(first.folder) == before
    second = recipe(overwrite_output_dir=True, max_train_steps=1)
    assert (
        second.column("step") == [1] and second.checkpoints == ["step_1"] and not list(second.folder.glob("adapter*"))
    )
    assert (first.folder / "README.md").read_text() == "mine"


def test_the_model_is_not_trained_over_itself(recipe, llama):
    assert "holds the model to be trained" in recipe(fails=True, output_dir=llama, overwrite_output_dir=True).error


@pytest.mark.parametrize("rate", [30, 1e30])
def test_a_diverged_run_exports_nothing(rate, recipe):
    run = recipe(fails=True, learning_rate=rate)
    assert "diverged" in run.error and run.column("step") == [1, 2, 3, 4]
    assert {path.name for path in run.folder.iterdir()} == {"metrics.jsonl"}


def test_a_run_of_skipped_updates_has_diverged(recipe, monkeypatch):
    def spoilt(model, batch):
        return model(**batch).loss * torch.nan

    monkeypatch.setattr(clm, "causal_lm_loss", spoilt)
    run = recipe(fails=True)
    assert "all 4 updates were skipped" in run.error and run.column("loss") == [None] * 4


def test_out_of_memory_is_followed_by_advice(recipe, monkeypatch):
    def exhausted(model, batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(clm, "causal_lm_loss", exhausted)
    with pytest.warns(UserWarning, match="memory ran out, so the step goes on"):
        error = recipe(fails=True, per_device_train_batch_size=2048, gpu_memory="1GiB").error
    assert "out of memory" in error and "pass a lower --gpu_memory" in error


def test_a_gated_model_says_to_log_in(recipe, monkeypatch):
    def gated(*_, **__):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", gated)
    assert "accept its terms on its Hub page, and log in" in recipe(fails=True).error
