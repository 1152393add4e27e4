"""Results files, named after the hardware that they come from."""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).with_name("results")


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.processor()}, {os.cpu_count()} cores"


def versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("torch", "accelerate", "transformers")}
    return {"python": platform.python_version(), **packages}


def record(folder: Path, device: str, section: str, name: str, values: dict[str, Any]) -> Path:
    return record_for(hardware(device), folder, section, name, values)


def record_for(machine: str, folder: Path, section: str, name: str, values: dict[str, Any]) -> Path:
    """Replace one entry of this machine's file, and leave the others."""
    path = folder / (re.sub(r"[^a-z0-9]+", "-", machine.lower().replace("(r)", "")) + ".json")
    content = json.loads(path.read_text()) if path.exists() else {}
    content |= {"hardware": machine, "versions": versions()}
    content.setdefault(section, {})[name] = values
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")
    return path
