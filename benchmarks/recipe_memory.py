"""The main memory of whole runs of the recipe on a CPU, from loading to the export. It needs Linux.

python -m benchmarks.recipe_memory sharded   # one process, and then four under FSDP2
python -m benchmarks.recipe_memory budget    # one long row, with no budget, and then with half of that run's peak

A peak is that of the resident size, less the peak of the same command on a model that has next to no weights.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

from recipes import clm

from . import report, results, whole_runs

GIB = 2**30
_PROFILE = Path(__file__).parents[1] / "accelerate_configs" / "cpu_fsdp2.yaml"
_MODEL = "HuggingFaceTB/SmolLM2-135M"
_LARGER = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 15}
_LARGER |= {"num_key_value_heads": 5}  # SmolLM2-360M
_EMPTY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
_EMPTY |= {"num_key_value_heads": 1}


class Run(NamedTuple):
    peak: int  # of the largest process
    tokens_per_second: float  # in the first update, without its check
    eval_loss: float


def _save(folder: Path, shape: dict[str, int]) -> str:
    config = transformers.AutoConfig.from_pretrained(_MODEL, **shape)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(_MODEL).save_pretrained(folder)
    return str(folder)


def _launcher(processes: int) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--num_processes {processes} --main_process_ip 127.0.0.1 --main_process_port {port}"
    return ["-m", "accelerate.commands.launch", "--config_file", str(_PROFILE), *flags.split()]


def _run(folder: Path, model: str, flags: str, processes: int = 1) -> Run:
    with tempfile.TemporaryDirectory(dir=folder) as own:
        output = Path(own, "run")
        command = [sys.executable, *_launcher(processes) * (processes > 1), "-m", __spec__.name, "worker", own]
        command += ["--model_name_or_path", model, "--train_file", str(folder / "text.txt"), *flags.split()]
        command += ["--output_dir", str(output), "--cache_dir", own, "--sample_tokens", "0", "--max_eval_samples", "1"]
        command += ["--checkpointing_steps", "2"]
        subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, stdout=sys.stderr)
        first = json.loads((output / "metrics.jsonl").read_text().splitlines()[0])
        return Run(
            max(int(path.read_text()) for path in Path(own).glob("peak_*")),
            first["tokens_per_second"],
            json.loads((output / "all_results.json").read_text())["trained_eval_loss"],
        )


def _row(run: Run, libraries: Run) -> dict[str, Any]:
    return {
        "peak GiB": round((run.peak - libraries.peak) / GIB, 2),
        "the libraries' GiB": round(libraries.peak / GIB, 2),
        "held-out loss": f"{run.eval_loss:.5f}",
    }


def sharded(folder: Path) -> dict[str, dict[str, Any]]:
    models, rows = (_save(folder / "model", _LARGER), _save(folder / "empty", _EMPTY)), {}
    for name, processes in {"one process": 1, "each of 4 under FSDP2": 4}.items():
        flags = f"--block_size 32 --max_train_steps 2 --per_device_train_batch_size {4 // processes}"
        rows[name] = _row(*(_run(folder, model, f"{flags} --gpu_memory 16GiB", processes) for model in models))
    return rows


def budget(folder: Path) -> dict[str, dict[str, Any]]:
    flags = "--lora_rank 16 --max_train_steps 2 --per_device_train_batch_size 1 --per_device_eval_batch_size 1"
    libraries = _run(folder, _save(folder / "empty", _EMPTY), f"{flags} --block_size 32")
    free = _run(folder, _MODEL, f"{flags} --block_size 8192")
    half = f"--gpu_memory {(free.peak - libraries.peak) / 2 / GIB:.2f}GiB"
    held = _run(folder, _MODEL, f"{flags} --block_size 8192 {half}")
    runs = {"no budget": free, half: held}
    return {name: _row(run, libraries) | {"tokens/s": round(run.tokens_per_second, 1)} for name, run in runs.items()}


def main() -> None:
    if sys.argv[1:2] == ["worker"]:
        status = clm.main(sys.argv[3:])
        Path(sys.argv[2], f"peak_{os.getpid()}").write_text(str(whole_runs.peak_bytes()))
        sys.exit(status)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=("sharded", "budget"))
    which = parser.parse_args().which
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text("\n".join(topics.values()))
        rows = {"sharded": sharded, "budget": budget}[which](Path(folder))
    print(report.table_of(rows, results.hardware("cpu")))
    for name, row in rows.items():
        results.record(results.FOLDER, "cpu", which, name, row)


if __name__ == "__main__":
    main()
