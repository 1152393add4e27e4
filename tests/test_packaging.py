"""An installed copy is whole, whether it comes from a wheel or from a git URL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.processes, pytest.mark.network]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the git repository")
def test_installed_from_a_git_url(tmp_path):
    """pip builds a wheel of the last commit, and installs that."""
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, f"git+file://{ROOT}"], check=True
    )
    tracked = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD"], cwd=ROOT, text=True).split()
    homes = {"accel_ext": "accel_ext", "recipes": "accel_ext/recipes", "accelerate_configs": "accel_ext/profiles"}
    shipped = [site / homes[top] / rest for top, _, rest in (name.partition("/") for name in tracked) if top in homes]
    assert len(shipped) > 50 and [path for path in shipped if not path.exists()] == []

    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", site / "accel_ext/profiles/cpu.yaml"]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    usage = subprocess.check_output(
        [*launch, "-m", "accel_ext.recipes.clm", "--help"], cwd=tmp_path, env=environment, text=True
    )
    assert "--model_name_or_path" in usage


def test_the_core_does_not_import_transformers_models():
    code = "import accel_ext, sys; assert 'transformers.modeling_utils' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
