"""Starting real processes on loopback, through `accelerate launch`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROFILES = ROOT / "accelerate_configs"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(profile, script, *arguments, flags=(), port=None, **environment):
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(PROFILES / f"{profile}.yaml")]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port or free_port()), *flags]
    command += ["-m", script if "." in script else f"tests.distributed.{script}", *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    env = {**os.environ, **loopback, **environment}
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, timeout=420):
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        process.terminate()  # the launcher passes it on to its ranks
        raise AssertionError(f"The ranks hung:\n{process.communicate()[0][-4000:]}") from None
    return process.returncode, output
