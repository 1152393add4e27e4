"""Running the layers that treat each token alone on a few tokens at a time.

An MLP's inner activations are several times its input, and a norm keeps fp32 copies. In tiles, only the input is kept.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from accel_ext._private import torch_nn
from accel_ext._swap import Swap

_NORM = re.compile("(RMS|Layer)Norm$")


def _in_tiles(forward: Callable[..., Any], size: int, *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if len(args) == 1 and not kwargs else None
    if not isinstance(hidden, Tensor) or hidden.ndim != 3 or hidden.shape[0] * hidden.shape[1] <= size:
        return forward(*args, **kwargs)
    run = functools.partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    return torch.cat([run(tile[None])[0] for tile in hidden.flatten(0, 1).split(size)]).unflatten(0, hidden.shape[:2])


def _treats_tokens_alone(layer: nn.Module) -> bool:
    """Experts are left out, as their router may count the tokens, and so is a layer whose parts have hooks."""
    name, parts = type(layer).__name__, [part for part in layer.modules() if part is not layer]
    is_mlp = name.endswith("MLP") and not hasattr(layer, "experts") and not any(map(torch_nn.has_hooks, parts))
    return is_mlp or bool(_NORM.search(name))


def swaps(blocks: Sequence[nn.Module], modules: Sequence[nn.Module], size: int) -> list[Swap]:
    """For the MLPs and norms of the blocks, and the norm that follows them."""
    stacks = [m for m in modules if any(isinstance(c, nn.ModuleList) and blocks[-1] in c for c in m.children())]
    layers = [layer for owner in (*blocks, *stacks) for layer in owner.children() if _treats_tokens_alone(layer)]
    return [(layer, "forward", functools.partial(_in_tiles, layer.forward, size)) for layer in layers]
