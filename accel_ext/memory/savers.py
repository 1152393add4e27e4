"""Which savers a model uses, and the swaps that put them in place while a step runs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_ext._private import hf_transformers
from accel_ext._swap import Swap
from accel_ext.fast_paths import FastPath, use

from . import offload, tiles

USUAL_TILE = 2048
_ATTRIBUTE = "_accel_ext_savers"
_CHECKPOINT = functools.partial(checkpoint, use_reentrant=False)


@dataclass(frozen=True)
class Savers:
    """The savers of one model, from the cheapest."""

    checkpointed: int = 0  # blocks, from the first. The last blocks' activations are freed before any is recomputed.
    tile: int | None = None
    offload: bool = False

    @property
    def for_long_sequences(self) -> bool:
        return bool(self.tile or self.offload)

    def following(self, blocks: int, may_offload: bool) -> "Savers | None":
        """These and the next one, if there is another."""
        if self.checkpointed < blocks:
            return replace(self, checkpointed=half if self.checkpointed < (half := blocks // 2) else blocks)
        if blocks and not self.tile:
            return replace(self, tile=USUAL_TILE)
        return replace(self, offload=True) if blocks and may_offload and not self.offload else None

    def describe(self, blocks: int) -> list[str]:
        parts = [f"{self.checkpointed} of {blocks} blocks checkpointed"] * bool(self.checkpointed)
        parts += [f"the MLPs and norms in tiles of {self.tile} tokens"] * bool(self.tile)
        return parts + ["the blocks' inputs in main memory"] * self.offload


def blocks_in(modules: Sequence[nn.Module]) -> list[Any]:
    """The blocks that transformers can checkpoint. This does not import it."""
    return [m for m in modules if any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(m).__mro__)]


def save_memory(
    model: nn.Module, *, checkpointed_blocks: int | None = None, tile: int | None = None, offload: bool = False
) -> None:
    """Make a transformers model take more time and less memory. The gradients stay the same, within rounding.

    Checkpointing works in any loop. `tile` and `offload` act inside a step or one of our trainers, which then runs the
    model uncompiled and uncaptured.

    Args:
        checkpointed_blocks: How many blocks recompute their activations in backward. By default all do.
        tile: Run each MLP and norm on this many tokens at a time, and recompute them in backward.
        offload: Keep the inputs of the checkpointed blocks in main memory until backward needs them.
    """
    blocks = blocks_in(list(model.modules()))
    count = len(blocks) if checkpointed_blocks is None else checkpointed_blocks
    if not 0 <= count <= len(blocks) or (tile is not None and tile < 1) or not blocks:
        raise ValueError(
            f"checkpointed_blocks must be from 0 to the {len(blocks)} blocks that transformers can checkpoint in this "
            f"model, and tile positive, but they are {checkpointed_blocks} and {tile}."
        )
    if count:
        hf_transformers.checkpointing_switch(model)({"use_reentrant": False})
    for index, block in enumerate(blocks):
        block.gradient_checkpointing = index < count
        setattr(block, _ATTRIBUTE, (tile, offload))


class InUse:
    """The savers of some modules: those that `save_memory` set, or `more` once a step has run out of memory."""

    def __init__(self, modules: Sequence[nn.Module], more: Savers | None = None) -> None:
        self.blocks = blocks = blocks_in(modules)
        is_wrapped = any(map(hf_transformers.is_checkpoint_wrapper, modules))  # FSDP2 checkpoints those itself
        own = getattr(blocks[0], _ATTRIBUTE, ()) if blocks else ()
        count = len(blocks) if is_wrapped else sum(bool(block.gradient_checkpointing) for block in blocks)
        self.savers = savers = more or Savers(count, *own)
        functions = {b: vars(b).get(hf_transformers.CHECKPOINT_FUNCTION) for b in blocks if b.gradient_checkpointing}
        added = [block for block in blocks if block not in functions][: max(savers.checkpointed - count, 0)]
        functions |= dict.fromkeys(added, _CHECKPOINT)
        # The models around the blocks read the flag too, and then make no cache.
        around = [m for m in modules if "gradient_checkpointing" in vars(m) and m not in blocks] if added else []
        self._checkpoints: list[Swap] = [(module, "gradient_checkpointing", True) for module in (*around, *added)]
        self._checkpoints += [(m, hf_transformers.CHECKPOINT_FUNCTION, _CHECKPOINT) for m in (*around, *added)]
        self._tiles = tiles.swaps(blocks, modules, savers.tile) if savers.tile else []
        self._offloads = offload.swaps(functions) if savers.offload else []

    def swaps(self) -> list[Swap]:
        """They must stay in place through backward."""
        swaps = self._checkpoints + (self._tiles if self._tiles and use(FastPath.TILES) else [])
        return swaps + (self._offloads if self._offloads and use(FastPath.OFFLOAD) else [])
