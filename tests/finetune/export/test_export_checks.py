"""What would stop the export is found before the first step."""

import shutil
import types

import pytest
import torch
from transformers import AutoModelForCausalLM

from accel_ext.finetune.model.trained_weights import trained_weights
from tests.finetune.adapters import save_adapter
from tests.finetune.support import save_model
from tests.support import accelerator_on, tiny_lm


def refused(run):
    assert not run.folder.exists() and "held-out" not in run.out
    return run.error


def test_too_little_disk_is_an_error_and_in_a_dry_run_a_note(recipe, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=200_000))
    error = refused(recipe(fails=True))
    assert "after 1 checkpoint(s), needs" in error and "--checkpointing_steps off" in error
    assert "of disk" in recipe(dry_run="true").out
    assert "after 9 checkpoint(s)" in refused(recipe(fails=True, lora_rank=2, checkpointing_steps=1, max_train_steps=9))
    assert not recipe(checkpointing_steps="off", max_train_steps=1).checkpoints


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"alora_invocation_tokens": [5]}, "peft cannot merge this adapter"),
        ({"lora_bias": True}, "peft cannot merge this adapter"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "it repeats layers of the base"),
        ({"init_lora_weights": "pissa_niter_4"}, "had changed in a way that cannot be repeated"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_merge_that_would_fail_or_be_wrong_is_refused(config, words, recipe, llama, tmp_path):
    adapter, _ = save_adapter(llama, tmp_path / "adapter", **config)
    assert words in refused(recipe(fails=True, adapter=adapter, merge_lora="true"))


def test_a_generation_config_is_exported_as_it_loads_or_refused_early(recipe, tmp_path):
    path = save_model(tmp_path / "base") / "generation_config.json"
    path.write_text('{"temperature": 0.6, "do_sample": false}')  # transformers loads this, and refuses to save it
    done = recipe("odd", model_name_or_path=path.parent, max_train_steps=1)
    assert AutoModelForCausalLM.from_pretrained(done.folder).generation_config.temperature == 0.6
    path.write_text('{"max_new_tokens": -1}')
    assert "cannot load the generation config" in refused(recipe(fails=True, model_name_or_path=path.parent))


def test_a_layer_with_a_buffer_of_bytes_is_not_taken_for_a_quantised_one():
    """Some models keep their causal mask that way. The weights under such a layer were left out of the export."""
    model = tiny_lm()
    model.model.layers[0].self_attn.register_buffer("mask", torch.ones(4, 4, dtype=torch.uint8))
    assert trained_weights(accelerator_on("cpu"), model).keys() == model.state_dict().keys()
