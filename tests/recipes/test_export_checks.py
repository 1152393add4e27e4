"""What would stop the export is found before the first step, and a failed export loses nothing."""

import json
import shutil
import tempfile
import types

import peft
import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from accel_ext.finetune import Training
from accel_ext.finetune.trained import trained_weights
from tests.recipes.adapters import loss_of, save_adapter
from tests.recipes.support import save_model
from tests.support import accelerator_on, tiny_lm


def refused(run):
    assert not run.folder.exists() and "held-out" not in run.out
    return run.error


def test_too_little_disk_or_memory_is_an_error_and_in_a_dry_run_a_note(recipe, monkeypatch):
    with monkeypatch.context() as small:
        small.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=100_000))
        assert "the export needs" in refused(recipe(fails=True)) and "--save_dtype bf16" in recipe(fails=True).error
        assert "of disk" in recipe(dry_run="true", lora_rank=2, merge_lora="true").out
        assert "after 4 checkpoint(s)" in refused(recipe(fails=True, lora_rank=2, checkpointing_steps=1))
        recipe("adapter", lora_rank=2, max_train_steps=1)
    for name, total in (("virtual_memory", 100_000), ("swap_memory", 0)):
        monkeypatch.setattr(psutil, name, lambda total=total: types.SimpleNamespace(total=total))
    assert "of main memory" in refused(recipe(fails=True, lora_rank=2, merge_lora="true"))


@pytest.mark.parametrize("config", [{"alora_invocation_tokens": [5]}, {"lora_bias": True}], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_merge_that_peft_cannot_do_is_refused(config, recipe, llama, tmp_path):
    adapter, _ = save_adapter(llama, tmp_path / "adapter", **config)
    assert "peft cannot merge this adapter" in refused(recipe(fails=True, adapter=adapter, merge_lora="true"))


def test_a_generation_config_is_exported_as_it_loads_or_refused_early(recipe, tmp_path):
    path = save_model(tmp_path / "base") / "generation_config.json"
    path.write_text('{"temperature": 0.6, "do_sample": false}')  # transformers loads this, and refuses to save it
    done = recipe("odd", model_name_or_path=path.parent, max_train_steps=1)
    assert json.loads((done.folder / path.name).read_text())["temperature"] == 0.6
    path.write_text('{"max_new_tokens": -1}')
    assert "cannot load the generation config" in refused(recipe(fails=True, model_name_or_path=path.parent))


@pytest.fixture
def vanishing(tmp_path, monkeypatch):
    """A base model whose weights are deleted while the run trains."""
    base, finish = save_model(tmp_path / "base"), Training.finish

    def finish_without_it(training):
        (base / "model.safetensors").unlink()
        return finish(training)

    return base, lambda: monkeypatch.setattr(Training, "finish", finish_without_it)


def test_a_failed_merge_leaves_an_adapter(vanishing, short, llama):
    base, vanish = vanishing
    options = {"model_name_or_path": base, "lora_rank": 2, "merge_lora": "true", "add_tokens": "<a>"}
    whole = short("whole", **options)
    vanish()
    run = short(fails=True, **options)
    assert f"the trained weights are in {run.folder / 'unexported'}, as an adapter" in run.error
    shutil.copy(llama / "model.safetensors", base)
    kept = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "unexported")
    assert whole.results["eval_loss"] == loss_of(kept, run.folder / "unexported")
    assert not (whole.folder / "unexported").exists() and not (run.folder / "all_results.json").exists()
    # A second attempt in the same folder would remove the only copy.
    assert "whose export failed" in short(fails=True, **options).error
    again = short(fails=True, adapter=run.folder / "unexported", overwrite_output_dir="true")
    assert "holds the adapter to be trained" in again.error


def test_a_layer_with_a_buffer_of_bytes_is_not_taken_for_a_quantised_one():
    """Some models keep their causal mask that way. The weights under such a layer were left out of the export."""
    model = tiny_lm()
    model.model.layers[0].self_attn.register_buffer("mask", torch.ones(4, 4, dtype=torch.uint8))
    assert trained_weights(accelerator_on("cpu"), model).keys() == model.state_dict().keys()


@pytest.mark.parametrize("blocked", [False, True])
def test_a_failed_export_leaves_the_weights(blocked, vanishing, recipe, llama, tmp_path, monkeypatch):
    base, vanish = vanishing
    whole = recipe("whole", model_name_or_path=base, max_train_steps=1)
    vanish()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if blocked:
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "unexported").touch()
    error = recipe(fails=True, model_name_or_path=base, max_train_steps=1).error
    path = error.partition("the trained weights are in ")[2].partition(", for")[0]
    assert path.startswith(str(tmp_path / "out")) != blocked
    (model := AutoModelForCausalLM.from_pretrained(llama)).load_state_dict(load_file(path))
    torch.testing.assert_close(model.state_dict(), whole.weights, rtol=0, atol=0)
