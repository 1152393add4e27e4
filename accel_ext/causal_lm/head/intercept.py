"""Running a model's own `forward` with its output projection and loss taken over.

The call still goes through the whole model, so DDP, FSDP2, autocast, adapters and auxiliary losses all work.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accel_ext._private import hf_transformers, torch_fsdp, torch_nn
from accel_ext._swap import swapped


@dataclass
class HeadCall:
    """What reached the output projection."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def plain_projection(head: nn.Module) -> nn.Linear | None:
    """The `nn.Linear` that `head` amounts to, if it does. peft wraps the modules that it trains in full."""
    saved, active = getattr(head, "modules_to_save", None), getattr(head, "active_adapters", [])
    if saved is not None and len(active) == 1 and active[0] in saved and not getattr(head, "disable_adapters", False):
        head = saved[active[0]]
    return head if torch_fsdp.own_class(head) is nn.Linear else None  # type: ignore[return-value]


@contextlib.contextmanager
def intercepted(
    model: PreTrainedModel, logits: Callable[[Tensor], Tensor], loss: Callable[[HeadCall, Tensor], Tensor]
) -> Iterator[None]:
    """The head yields `logits(hidden)` instead of its product, and the model's loss is `loss(call, final_logits)`."""
    head, call = model.get_output_embeddings(), HeadCall()

    def pass_through(hidden: Tensor) -> Tensor:
        if (linear := plain_projection(head)) is not None:
            call.weight, call.bias = linear.weight, linear.bias  # FSDP2 has them gathered only now
        is_sharded = torch_fsdp.own_class(head) is not type(head)  # FSDP2 warns of an output that is a view
        return hidden.clone() if is_sharded else hidden.view_as(hidden)

    def take(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        call.hidden = output  # FSDP2 learns that backward has begun from the gradient of this tensor
        return logits(output)

    def loss_function(*args: Any, **kwargs: Any) -> Tensor:
        return loss(call, args[0] if args else kwargs["logits"])

    swaps = [(head, "forward", pass_through), (model, hf_transformers.LOSS_FUNCTION, loss_function)]
    with swapped([*swaps, torch_nn.last_forward_hook(head, take)]):
        yield


def no_logits(hidden: Tensor) -> Tensor:
    return torch.empty(len(hidden), 0, 0, dtype=torch.float32, device=hidden.device)
