"""Running the last block's MLP only at the positions that predict a label.

No attention comes after it, so its other outputs reach nothing but logits that the loss ignores. With short replies
that saves most of one block.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel_ext._swap import Swap
from accel_ext.causal_lm.recompute import changeable_blocks, in_both_passes


class LastMlp(NamedTuple):
    """The last block, and the part of it that treats each token alone."""

    block: nn.Module
    layer: nn.Module

    def only_at(self, places: Tensor) -> list[Swap]:
        """Return the swaps for one forward pass. `places` are flat positions, and may repeat."""
        forward = self.layer.forward

        def at_the_labels(hidden: Tensor) -> Tensor:
            tokens, index = hidden.flatten(0, 1), places.to(hidden.device)
            output = forward(tokens.index_select(0, index)[None])[0]
            # Every other position gets a copy of the first result, and sends back no gradient.
            numbers = torch.arange(len(index), device=index.device)
            slots = index.new_zeros(len(tokens)).scatter_reduce_(0, index, numbers, "amax")
            return output.index_select(0, slots).unflatten(0, hidden.shape[:2])

        return in_both_passes(self.block, [(self.layer, "forward", at_the_labels)])


def find(decoder: nn.Module) -> LastMlp | None:
    """Find a candidate for the probe. Experts are left alone, since one that gets no token may get no gradient."""
    for block in changeable_blocks(decoder)[-1:]:
        layer = getattr(block, "mlp", None) or getattr(block, "feed_forward", None)
        if isinstance(layer, nn.Module) and not hasattr(layer, "experts"):
            return LastMlp(block, layer)
    return None
