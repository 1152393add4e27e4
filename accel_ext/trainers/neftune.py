"""NEFTune's noise, drawn for the padded batch as transformers draws it, so that the batch can then be unpadded."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from accel_ext._swap import swapped

NOISE = "neftune_noise"


def draw_noise(embedding: nn.Module, ids: Tensor) -> dict[str, Tensor]:
    """An entry for the batch, if NEFTune is on."""
    if (alpha := getattr(embedding, "neftune_noise_alpha", None)) is None or not embedding.training:
        return {}
    weight: Tensor = embedding.weight  # type: ignore[assignment]
    bound = alpha / math.sqrt(ids.shape[1] * weight.shape[1])
    return {NOISE: torch.empty(*ids.shape, weight.shape[1], device=weight.device).uniform_(-bound, bound)}


def own_noise_off(embedding: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Turn off transformers' own noise for a while.

    transformers' hook adds noise only to an embedding that is in training mode.
    """
    return swapped([(embedding, "training", False)] if hasattr(embedding, "neftune_noise_alpha") else [])


@contextlib.contextmanager
def adding(embedding: nn.Module, noise: Tensor | None) -> Iterator[None]:
    if noise is None:
        yield
        return
    with own_noise_off(embedding), embedding.register_forward_hook(lambda _, __, x: x + noise.to(x.dtype)):
        yield
