import re
from dataclasses import fields

import pytest

from accel_ext.finetune import Options, RecipeError, parse_options
from accel_ext.finetune.report.hardware import peak_flops
from tests.finetune.support import ROOT

CONFIGS = ROOT / "recipes" / "configs"

RUN_CLM_NO_TRAINER = """
    --dataset_name d; --dataset_name d --dataset_config_name c; --train_file a; --train_file a --validation_file b;
    --validation_split_percentage 10; --model_name_or_path m; --config_name c --tokenizer_name t; --tokenizer_name t;
    --per_device_train_batch_size 3; --per_device_eval_batch_size 3; --learning_rate 1e-3; --weight_decay 0.1;
    --num_train_epochs 2; --max_train_steps 9; --gradient_accumulation_steps 2; --lr_scheduler_type cosine;
    --num_warmup_steps 2; --output_dir o; --seed 1; --model_type gpt2 --tokenizer_name t; --block_size 16;
    --overwrite_cache; --no_keep_linebreaks; --trust_remote_code; --checkpointing_steps epoch;
    --resume_from_checkpoint step_5; --with_tracking; --report_to tensorboard; --low_cpu_mem_usage
"""


@pytest.fixture
def with_yaml(tmp_path):
    def parse(text, *flags):
        (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
        return parse_options(["--config", str(tmp_path / "c.yaml"), *flags])

    return parse


def test_the_flags_of_run_clm_no_trainer_are_taken():
    for line in RUN_CLM_NO_TRAINER.split(";"):
        assert parse_options(line.split()) != parse_options([]), line


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--hub_model_id me/model", "needs --push_to_hub"),
        ("--hub_token=secret", "^--hub_token is not supported; run `hf auth login`"),
        ("--use_slow_tokenizer", "leave it out"),
        ("--preprocessing_num_workers 4", "RAYON_NUM_THREADS"),
        ("--learning-rate 1", "did you mean --learning_rate"),
        ("--save_steps 5", "pass --checkpointing_steps$"),
        ("--lora_r 8", "pass --lora_rank$"),
        ("--load_in_8bit", "--help lists them"),
        ("--eval_accumulation_steps 2", "--help lists them"),
        (
            "--max_steps 3 --seed x --logging_steps=1",
            "3 mistakes: .*--seed: .*--max_train_steps.*--logging_steps is not",
        ),
        ("--merge_lora --train_file a --streaming", "2 mistakes: .*--max_train_steps.*--lora_rank"),
        ("--learning_rate nan", "--learning_rate: expected a number"),
        ("--max_train_steps -1", "whole number from 0"),
        ("--per_device_train_batch_size 2000000000", "from 1 to 65536"),
        ("--compile maybe", "one of auto, on, off"),
        ("--encoding base64", "text encoding"),
        ("--columns question", "expected NAME=COLUMN"),
        ("--columns question=prompt", "NAME is one of messages, prompt"),
        ("--columns prompt=q,completion=a", "a value of its own"),
        ("--columns prompt=q prompt=a", "gives a name twice"),
        ("--merge_lora", "needs --lora_rank"),
        ("--train_file a --streaming", "pass --max_train_steps"),
        ("--train_file a --dataset_name b", "not both"),
        ("--resume_from_checkpoint latest", "needs the run's --output_dir"),
        ("--config nowhere.yaml", "no such config file; pass a path, or one of 2.7b_on_40gb"),
    ],
)
def test_a_refusal_says_what_to_do(line, words):
    with pytest.raises(RecipeError, match=words):
        parse_options(line.split(), CONFIGS)


def test_no_option_of_trl_is_taken_for_a_typo():
    trl = pytest.importorskip("trl")
    theirs = {item.name for kind in (trl.SFTConfig, trl.DPOConfig, trl.ModelConfig) for item in fields(kind)}
    with pytest.raises(RecipeError, match="mistakes") as caught:
        parse_options([f"--{name}" for name in theirs - {item.name for item in fields(Options)}])
    assert "did you mean" not in str(caught.value)


def test_flags_override_the_file(with_yaml):
    text = "dataset_name: d\nseed: 3\nmax_train_steps: 5\nfreeze: [a, b]\ngradient_checkpointing: true\n"
    options = with_yaml(
        text, *["--train_file", "a", "--freeze", "c,d", "--gradient_checkpointing", "false", "--num_train_epochs", "2"]
    )
    assert (options.train_file, options.dataset_name, options.freeze) == (("a",), None, ("c", "d"))
    assert (options.seed, options.max_train_steps, options.gradient_checkpointing) == (3, None, False)


def test_yaml_values_mean_what_they_would_as_flags(with_yaml):
    text = "\ufefflearning_rate: 1e-4\r\ncompile: off\r\ncapture: true\r\nmixed_precision: no\r\n"
    text += "output_dir: 007\r\nblock_size: ~\r\ntrain_file: 2024-01-02\r\ngpu_memory: 24 GB\r\n"
    flags = "--learning_rate 0.0001 --compile off --capture on --mixed_precision no --output_dir 007"
    assert with_yaml(text) == parse_options([*flags.split(), "--train_file=2024-01-02", "--gpu_memory=24576MiB"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nlerning_rate: 1\n", "line 2: unknown key lerning_rate; did you mean learning_rate"),
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("seed: [1]\n", "line 1: seed: expected one plain value"),
        ("learning_rate: 0,1\n", "expected a number"),
        ("sede: 1\nseed: x\n[a]: 1\n", "3 mistakes: .*line 1: unknown key.*line 2: seed: .*line 3: expected the name"),
        pytest.param("seed: " + "[" * 3000 + "]" * 3000, "is nested too deeply", id="nested"),
        ("- seed\n", "option: value"),
        ("seed: 'open\n", "cannot be read as YAML"),
    ],
)
def test_a_bad_file_names_the_line(text, words, with_yaml):
    with pytest.raises(RecipeError, match=words):
        with_yaml(text)


def test_columns_are_a_list_or_a_mapping_in_yaml(with_yaml):
    expected = parse_options(["--columns", "Prompt = the question", "label="])
    assert expected.columns == ("prompt=the question", "label=")
    assert with_yaml("columns:\n  prompt: the question\n  label:\n") == expected
    assert with_yaml("columns: [prompt=the question, label=]\n") == expected


def test_the_shipped_configs_load_by_name():
    options = {
        path.stem: parse_options(["--config", path.stem, "--train_file", "a"], CONFIGS) for path in CONFIGS.iterdir()
    }
    assert options["lora_chat"].lora_rank and not options["full_finetune"].lora_rank
    assert options["2.7b_on_40gb"].master_weights == "compact"
    assert options["int8_moments"].moments == "int8" and options["qlora_chat"].load_in_4bit


def test_only_a_run_with_no_data_is_the_short_demonstration():
    assert parse_options([]).max_train_steps == 20
    assert parse_options(["--train_file", "a"]).max_train_steps is None


def test_every_option_is_in_the_manual():
    documented = set(re.findall(r"--(\w+)", (ROOT / "docs" / "recipe.md").read_text()))
    assert {option.name for option in fields(Options)} <= documented


def test_gpus_are_known_by_whole_words():
    names = ["NVIDIA A100-SXM4-40GB", "NVIDIA H100 PCIe", "NVIDIA L40", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "CPU"]
    assert list(map(peak_flops, names)) == [312e12, 756e12, None, None, None]
