"""Changing a block for one forward pass, in a way that activation checkpointing repeats in backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from accel_ext._private import hf_transformers
from accel_ext._swap import Swap, swapped

Forward = Callable[..., Any]


def changeable_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the model's blocks, or none if FSDP2 checkpoints them: its second run is out of our reach."""
    modules = list(model.modules())
    if any(map(hf_transformers.is_checkpoint_wrapper, modules)):
        return []
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def in_both_passes(block: nn.Module, swaps: list[Swap]) -> list[Swap]:
    """Return the swaps of a block's parts, and one more that makes them again when the block is recomputed."""
    if (checkpoint := vars(block).get(hf_transformers.CHECKPOINT_FUNCTION)) is None:
        return swaps

    def with_swaps(forward: Forward, *args: Any) -> Any:
        if torch.compiler.is_compiling():  # The swaps are in place, and backward runs what is traced now.
            return forward(*args)
        with swapped(swaps):
            return forward(*args)

    def checkpoint_with_swaps(forward: Forward, *args: Any) -> Any:
        return checkpoint(partial(with_swaps, forward), *args)

    return [*swaps, (block, hf_transformers.CHECKPOINT_FUNCTION, checkpoint_with_swaps)]
