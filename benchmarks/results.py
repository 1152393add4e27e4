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


def record(folder: Path, device: str, section: str, name: str, values: dict[str, Any]) -> Path:
    """Replace one entry of this hardware's file, and leave the others."""
    path = folder / (re.sub(r"[^a-z0-9]+", "-", hardware(device).lower().replace("(r)", "")) + ".json")
    content = json.loads(path.read_text()) if path.exists() else {}
    versions = {package: importlib.metadata.version(package) for package in ("torch", "accelerate", "transformers")}
    content |= {"hardware": hardware(device), "versions": {"python": platform.python_version(), **versions}}
    content.setdefault(section, {})[name] = values
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")
    return path
