"""Atomic checkpoints and exact resume."""

from .folders import FORMAT_VERSION, latest_checkpoint, prune_checkpoints

__all__ = ["FORMAT_VERSION", "latest_checkpoint", "prune_checkpoints"]
