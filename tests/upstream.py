"""Run Accelerate's own CPU tests with our `Accelerator` in place of stock's: `python -m tests.upstream`."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import accelerate

FILES = [
    *("accelerator", "optimizer", "scheduler", "state_checkpointing", "data_loader", "kwargs_handlers"),
    *("tracking", "logging", "memory_utils", "utils"),
]
FORKING = ["cpu", "grad_sync", "metrics"]
SWAP = """import accelerate, accel_ext
accelerate.Accelerator = accelerate.accelerator.Accelerator = accel_ext.Accelerator
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip"]
        subprocess.run([*pip, "install", "-q", "--target", f"{folder}/extras", "parameterized"], check=True)
        source = ["--no-deps", "--no-binary", "accelerate", f"accelerate=={accelerate.__version__}"]
        subprocess.run([*pip, "download", "-q", "-d", folder, *source], check=True)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        tests = next(Path(folder).glob("accelerate-*/tests"))
        swap = "" if "--stock" in sys.argv else SWAP
        (tests / "conftest.py").write_text(f"import sys\nsys.path.append({f'{folder}/extras'!r})\n{swap}")
        # Each group gets a fresh process: the forking tests inherit whatever state an earlier test left behind.
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
        groups = [[f"test_{name}.py" for name in names] for names in (FILES, FORKING)]
        return max(subprocess.run([*command, *files], cwd=tests).returncode for files in groups)


if __name__ == "__main__":
    sys.exit(main())
