"""Start the recipe in real processes, on loopback."""

import os
import socket
import subprocess
import sys

from tests.recipes.support import ROOT


def launch(script, *flags):
    """Run `accelerate launch` with two ranks, to its end. Return the exit status, the output and the errors."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    profile = ROOT / "accelerate_configs" / "cpu_2proc.yaml"
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", profile]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port), script, *flags]
    settings = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout, done.stderr
