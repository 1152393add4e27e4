"""The state of Python's, NumPy's and torch's generators, as plain data."""

import random
from typing import Any

import numpy as np
import torch


def get_random_state(device: torch.device | None) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (name, list(map(int, keys)), *rest), "torch": torch.get_rng_state()}
    if device is not None and device.type not in ("cpu", "xla"):
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device | None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device is not None and "device" in state and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state["device"], device)
