import json
import time
from pathlib import Path

import pytest
import torch
from accelerate import DistributedType
from accelerate.commands.config.config_args import load_config_from_file

from accel_ext import Accelerator, PrecisionError, PrecisionPolicy
from tests.distributed import ranks
from tests.distributed.launching import PROFILES, finish, free_port, start
from tests.support import mlp, mse

pytestmark = pytest.mark.processes
TWO_GPUS = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")]
)


@pytest.mark.parametrize("kind", ["cpu", TWO_GPUS])
@pytest.mark.parametrize("suite", ["ddp", "fsdp2"])
def test_two_ranks(suite, kind, tmp_path):
    profile, *on_gpus = ["cpu_2proc"] if kind == "cpu" else ["multi_gpu_bf16", "--cuda"]
    code, output = finish(start(profile, "ranks", suite, tmp_path, *on_gpus, flags=["--dynamo_backend", "no"]))
    results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("results_*.json"))]
    failures = [f"{name}\n{error}" for result in results for name, error in result.items() if error]
    assert not failures, "\n".join(failures)
    assert code == 0, output
    assert [list(result) for result in results] == [list(ranks.checks(suite, Path()))] * 2


def facts(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("facts_*.json"))]


@pytest.mark.parametrize("path", sorted(PROFILES.glob("*.yaml")), ids=lambda path: path.stem)
def test_profile_loads_and_says_when_to_use_it(path):
    config = load_config_from_file(str(path))
    assert path.read_text().startswith("# ")
    assert (config.num_processes > 1) == (config.distributed_type != DistributedType.NO)
    assert config.mixed_precision == ("fp16" if "fp16" in path.stem else "no" if "cpu" in path.stem else "bf16")


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ("cpu", [1, "no", False, False]),
        ("gpu_eager", [1, "bf16", False, False]),
        ("gpu_fp16", [1, "fp16", True, True]),
        ("multi_gpu_bf16", [2, "bf16", True, True]),
    ],
)
def test_profile_sets_the_precision_and_the_mode(profile, expected, tmp_path):
    forced = {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    code, output = finish(start(profile, "with_profile", tmp_path, **forced))
    assert code == 0, output
    assert facts(tmp_path) == [expected] * expected[0]


def test_two_nodes_on_loopback(tmp_path):
    port, flags = free_port(), ["--num_processes", "2", "--dynamo_backend", "cudagraphs", "--machine_rank"]
    launchers = [
        start("multi_node", "with_profile", tmp_path, flags=[*flags, rank], port=port, ACCELERATE_USE_CPU="true")
        for rank in "01"
    ]
    for code, output in map(finish, launchers):
        assert code == 0, output
    assert facts(tmp_path) == [[2, "bf16", False, True]] * 2


def test_hybrid_sharding_over_two_nodes_on_loopback(tmp_path):
    port, flags = free_port(), ["--num_processes", "4", "--parallelism_config_dp_shard_size", "2"]
    flags += ["--dynamo_backend", "eager", "--mixed_precision", "no", "--machine_rank"]
    launchers = [
        start("multi_node_fsdp2", "hybrid", tmp_path, flags=[*flags, rank], port=port, ACCELERATE_USE_CPU="true")
        for rank in "01"
    ]
    for code, output in map(finish, launchers):
        assert code == 0, output
    assert facts(tmp_path) == [[4, 2]] * 4


@pytest.mark.parametrize("profile", ["cpu_2proc", "cpu_fsdp2"])
def test_one_rank_raises_and_all_exit(profile, tmp_path):
    began = time.monotonic()
    code, output = finish(start(profile, "with_profile", tmp_path, "--raise"))
    assert code != 0 and "rank 1 gives up" in output and not facts(tmp_path)
    assert time.monotonic() - began < 300  # a hang would last gloo's 30 minutes


def test_ranks_that_form_no_group_are_refused(tmp_path):
    code, output = finish(start("multi_gpu_fp16", "with_profile", tmp_path, CUDA_VISIBLE_DEVICES=""))
    assert code != 0 and "ACCELERATE_USE_CPU=true" in output and not facts(tmp_path)


@pytest.mark.parametrize("engine", ["DEEPSPEED", "MEGATRON_LM"])
def test_engines_that_own_precision_are_left_alone_and_refused_by_name(engine):
    """Only the accelerator's type is set: this shows our routing, and nothing about the engines."""
    accelerator, model = Accelerator(cpu=True), mlp().half()
    accelerator.state.distributed_type = DistributedType[engine]
    name = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}[engine]
    assert accelerator.prepare_model(model)[0].weight.dtype == torch.float16
    with pytest.raises(NotImplementedError, match=name):
        accelerator.make_step(mse, model, None)
    accelerator.free_memory()
    with pytest.raises(PrecisionError, match=name):
        Accelerator.adopt(accelerator, PrecisionPolicy(master_weights="compact"))
