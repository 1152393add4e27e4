"""The GPUs that are described, and starting a process that believes it has one."""

import importlib.util
import os
import subprocess
from pathlib import Path
from typing import NamedTuple


class Card(NamedTuple):
    """NVIDIA's published figures for the card."""

    name: str
    capability: int
    processors: int
    threads: int  # per processor
    shared_bytes: int  # per block
    gib: int

    @property
    def precisions(self) -> tuple[str, ...]:
        return ("bf16", "fp16") if self.capability >= 80 else ("fp16",)


CARDS = {
    "sm_75": Card("T4", 75, 40, 1024, 64 << 10, 15),
    "sm_80": Card("A100", 80, 108, 2048, 163 << 10, 40),
    "sm_90": Card("H100", 90, 132, 2048, 227 << 10, 80),
}


def _folder_of(package: str) -> Path:
    found = importlib.util.find_spec(package)
    if found is None or not found.submodule_search_locations:
        raise SystemExit(f"{package} is not installed. This needs the CUDA build of torch: run `make gpu-offline`.")
    return Path(next(iter(found.submodule_search_locations)))


def build_runtime(folder: Path) -> Path:
    """Compile `runtime.c` against the headers that came with torch. It takes the driver's name, which torch opens."""
    library = folder / "libcuda.so.1"
    headers = _folder_of("nvidia") / "cu13/include", _folder_of("triton") / "backends/nvidia/include"
    command = ["cc", "-shared", "-fPIC", "-O1", f"-Wl,-soname,{library.name}", *(f"-I{path}" for path in headers)]
    subprocess.run([*command, Path(__file__).with_name("runtime.c"), "-o", library], check=True)
    return library


def environment(card: Card, runtime: Path) -> dict[str, str]:
    described = {f"DESCRIBED_{name.upper()}": str(value) for name, value in card._asdict().items()}
    # Inductor's own caches would hand back kernels that were never built for this card. Triton's are by target.
    compiling = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "OMP_NUM_THREADS": "1"}
    return {**os.environ, **described, **compiling, "LD_PRELOAD": str(runtime), "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
