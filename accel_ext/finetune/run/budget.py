"""Holding a process to `--gpu_memory`."""

import ctypes
import platform

import torch

from accel_ext.precision.layout import card_memory

_MMAP_THRESHOLD = -3  # of glibc's mallopt


def hold_to(budget: int, device: torch.device) -> None:
    """A GPU's allocator refuses to go past the budget. On a CPU, freed tensors go back to the system at once."""
    if card := card_memory(device):
        torch.cuda.set_per_process_memory_fraction(min(budget / card, 1.0), device.index)
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 20)
