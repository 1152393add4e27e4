"""`--dry_run` names the cheapest flags that fit, and with those flags it says that the run fits."""

import re

import pytest
from accelerate.state import AcceleratorState
from transformers import AutoConfig

from accel_ext.finetune.report.memory_advice import Fitting
from tests.data.support import make_tokenizer


@pytest.fixture
def dry_run(recipe, tmp_path):
    """Of a model with 100 million weights, of which there are no files."""
    shape = {"hidden_size": 2048, "intermediate_size": 13312, "num_hidden_layers": 1, "num_attention_heads": 16}
    AutoConfig.for_model("llama", vocab_size=384, **shape).save_pretrained(tmp_path / "large")
    make_tokenizer().save_pretrained(tmp_path / "large")
    usual = {"model_name_or_path": tmp_path / "large", "dry_run": "true", "mixed_precision": "bf16", "block_size": 128}
    return lambda **options: recipe(**usual | options).out.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"gpu_memory": "2600MiB", "per_device_train_batch_size": 64},
            r"--per_device_train_batch_size (32 --gradient_accumulation_steps 2|16 --gradient_accumulation_steps 4)",
        ),
        ({"gpu_memory": "1000MiB", "per_device_train_batch_size": 1}, "--moments int8"),
        ({"gpu_memory": "200MiB", "per_device_train_batch_size": 1}, "--lora_rank 16 --load_in_4bit"),
    ],
)
def test_the_flags_that_are_named_fit(options, expected, dry_run):
    size, named = re.fullmatch(r".*will not fit. It would fit in (.*) GiB with: (.*)", dry_run(**options)).groups()
    assert re.fullmatch(expected, named)
    advised = {name: value or "true" for name, value in re.findall(r"--(\w+) ?(\w*)", named)}
    assert re.fullmatch(f"This run needs {size} GiB, with .* masters, and fits.", dry_run(**options | advised))


def test_a_run_that_nothing_would_fit_is_told_so(dry_run):
    assert "even with every flag" in dry_run(gpu_memory="20MiB", per_device_train_batch_size=1, lora_rank=2)


def test_a_sharded_run_is_not_told_of_flags_that_fsdp2_refuses(dry_run, monkeypatch):
    verdict = Fitting.verdict

    def sharded(fitting):
        with monkeypatch.context() as patch:  # Accelerate picks FSDP only on an accelerator.
            patch.setattr(AcceleratorState, "is_fsdp2", True)
            return verdict(fitting)

    monkeypatch.setattr(Fitting, "verdict", sharded)
    said = dry_run(gpu_memory="1000MiB", per_device_train_batch_size=1)
    assert "FSDP2 divides" in said and "int8" not in said
