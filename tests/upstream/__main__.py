"""List the tests of Accelerate, transformers and TRL that pass on the stock classes and fail on ours."""

import argparse
import ast
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

ACCELERATE = "accelerator optimizer scheduler state_checkpointing data_loader kwargs_handlers tracking logging"
TRAINER = ["", "_optimizers", "_checkpointing", "_evaluation", "_callback", "_accelerator", "_data"]
# Each group gets a fresh process: Accelerate's forking tests inherit whatever state an earlier test left behind.
SUITES = {
    "accelerate": [
        [f"tests/test_{name}.py" for name in names.split()]
        for names in (f"{ACCELERATE} memory_utils utils", "cpu grad_sync metrics")
    ],
    "transformers": [[f"tests/trainer/test_trainer{name}.py" for name in TRAINER]],
    "trl": [["tests/test_sft_trainer.py"], ["tests/test_dpo_trainer.py"], ["tests/test_grpo_trainer.py"]],
}
EXTRAS = "parameterized pytest-datadir sentencepiece galore-torch tensorly scipy apollo-torch schedulefree lomo-optim"
EXTRAS += " grokadamw torch-optimi"
PIP = [sys.executable, "-m", "pip", "-q"]
SWAP = """import accelerate, accel_ext
accelerate.Accelerator = accelerate.accelerator.Accelerator = accel_ext.Accelerator
"""
# Most tests that ask for an accelerator do not need one, and TRL's default of bf16 is refused without `use_cpu`.
ON_CPU = """from transformers import TrainingArguments, testing_utils
def post_init(self, stock=TrainingArguments.__post_init__):
    self.use_cpu = self.use_cpu or bool(self.bf16)
    stock(self)
if testing_utils.torch_device == "cpu":
    TrainingArguments.__post_init__ = post_init
    testing_utils.require_torch_accelerator = lambda test: test
"""


def swap_trainers(file):
    """Follow each import of a stock trainer with ours. The libraries, and our own code, still see the stock class."""
    lines = file.read_bytes().splitlines(keepends=True)
    for node in ast.walk(ast.parse(b"".join(lines))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] in ("transformers", "trl"):
            for name in (
                ast.unparse(alias)
                for alias in node.names
                if alias.name in ("Trainer", "SFTTrainer", "DPOTrainer", "GRPOTrainer")
            ):
                row, end, ours = node.end_lineno - 1, node.end_col_offset, f"; from accel_ext.trainers import {name}"
                lines[row] = lines[row][:end] + ours.encode() + lines[row][end:]
    file.write_bytes(b"".join(lines))


def run(tree, files, report, results, *more):
    report.unlink(missing_ok=True)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(results / "extras")]))
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": path, "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-m", "not slow", *more]
    with open(log := report.with_suffix(".log"), "w") as output:
        command += [f"--junitxml={report}", *files]
        status = subprocess.run(command, cwd=tree, env=environment, stdout=output, stderr=output).returncode
    if status not in (0, 1, 5) or not report.exists():  # 5 is for a selection that matches nothing
        report.unlink(missing_ok=True)
        sys.exit(f"pytest did not finish its run. See {log}")


def outcomes(report):
    """For each test, why it did not pass, or "" if it did."""
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}.{case.get('name')}"
        faults = [f"{e.tag}: {e.get('message')}" for e in case if e.tag in ("failure", "error", "skipped")]
        found[name] = found.get(name) or "".join(faults).partition("\n")[0][:200]
    return found


def compare(suite, source, tree, options):
    """Run one suite on a copy of its tests, print the comparison, and return whether it went well."""
    shutil.copytree(source / "tests", tree / "tests")
    (tree / "pytest.ini").touch()
    (tree / "conftest.py").write_text("" if suite == "accelerate" else ON_CPU)
    if absent := [file for files in SUITES[suite] for file in files if not (tree / file).exists()]:
        print(f"{suite}: {source} lacks {', '.join(absent)}")
    groups = [present for files in SUITES[suite] if (present := [file for file in files if file not in absent])]
    code = sorted({file for files in groups for file in (tree / files[0]).parent.glob("*.py")})
    inputs = [ON_CPU, *map(version, ("torch", *SUITES)), *(file.read_text() for file in code)]
    if options.stand_ins and suite != "accelerate":
        builder = Path(__file__).with_name("stand_ins.py")
        subprocess.run([sys.executable, builder, *(file for files in groups for file in files)], cwd=tree, check=True)
        inputs.append(builder.read_text())
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]
    stock, ours = {}, {}
    for number, files in enumerate(groups):
        report = options.results / f"{suite}-{number}-stock-{key}.xml"
        if not (options.reuse_stock and report.exists()):
            print(f"{suite}: running the stock class", flush=True)
            run(tree, files, report, options.results)
        stock |= outcomes(report)
    if suite == "accelerate":
        (tree / "conftest.py").write_text(SWAP)
    else:
        for file in code:
            swap_trainers(file)
    for number, files in enumerate(groups):
        print(f"{suite}: running ours", flush=True)
        run(tree, files, report := options.results / f"{suite}-{number}-ours.xml", options.results, "-k", options.k)
        ours |= outcomes(report)
    chosen = [name for name in stock if name in ours or not options.k]
    passed = [name for name in chosen if not stock[name]]
    lost = {name: why for name in passed if (why := ours.get(name, "did not run"))}
    print(f"{suite}: {len(passed)} of {len(chosen)} pass on stock, and {len(passed) - len(lost)} of those pass on ours")
    for name, why in lost.items():
        print(f"  {name}\n      {why}")
    return bool(passed) and not lost


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.upstream", description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="run only this suite; may be repeated")
    for suite in SUITES:
        parser.add_argument(f"--{suite}", type=Path, metavar="FOLDER", help=f"a clone of {suite} at v{version(suite)}")
    parser.add_argument("--stand-ins", action="store_true", help="build the tiny models and data sets locally")
    parser.add_argument("--reuse-stock", action="store_true", help="take the stock results of an earlier run")
    parser.add_argument("--results", type=Path, default="runs/upstream", help="the folder for results and logs")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="run only the matching tests on our classes")
    options = parser.parse_args()
    options.results = options.results.resolve()
    for suite in SUITES:
        if (source := getattr(options, suite)) and not (source / "tests").is_dir():
            parser.error(f"{source} has no folder of tests")
    if not (options.results / "extras").exists():
        subprocess.run([*PIP, "install", "--no-deps", "-t", options.results / "extras", *EXTRAS.split()], check=True)
    good = []
    for suite in options.suite or SUITES:
        with tempfile.TemporaryDirectory() as folder:
            source = getattr(options, suite)
            if suite == "accelerate" and not source:
                release = ["--no-deps", "--no-binary", suite, f"{suite}=={version(suite)}"]
                subprocess.run([*PIP, "download", "-d", folder, *release], check=True)
                shutil.unpack_archive(next(Path(folder).glob("*.tar.gz")), folder, filter="data")
                source = next(Path(folder).glob("accelerate-*/tests")).parent
            if source:
                good.append(compare(suite, source, Path(folder, "copy"), options))
            else:
                print(f"{suite}: LEFT OUT. Its releases lack the tests, so give --{suite} a clone at v{version(suite)}")
                good.append(not options.suite)
    print(f"The logs are in {options.results}")
    return 0 if all(good) else 1


if __name__ == "__main__":
    sys.exit(main())
