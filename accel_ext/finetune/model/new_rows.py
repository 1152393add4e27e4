"""Train a few rows of a frozen embedding or head. Importing this module imports peft."""

import dataclasses
from collections.abc import Sequence

import peft
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState, is_initialized
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor, nn
from transformers import PreTrainedModel

from accel_ext.finetune.errors import RecipeError

from .vocabulary import ROWS, token_layers


class RowsLayer(TrainableTokensLayer):
    """peft's layer with the same result, for a step.

    peft's own copies the whole matrix at each call, makes a gradient of that size, and sends the indices from the host,
    which a CUDA graph cannot record.
    """

    ids: Tensor
    slots: Tensor  # for each token, its place among the trained rows, or -1

    def get_merged_weights(self, active_adapters: list[str]) -> Tensor:
        """The `weight` of peft's wrapper. Accelerate shards tied layers together only if they give one tensor."""
        is_sharded = is_initialized() and AcceleratorState().is_fsdp2
        return self.base_layer.weight if is_sharded else super().get_merged_weights(active_adapters)

    def forward(self, x: Tensor) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x)
        base = self.base_layer
        rows = getattr(self, ROWS)[self.active_adapters[0]].to(base.weight.dtype)
        if isinstance(base, nn.Linear):
            weight: Tensor = base.weight
            bias: Tensor | None = base.bias
            if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):  # an evaluation in fp32
                weight, rows, bias = weight.to(x.dtype), rows.to(x.dtype), bias if bias is None else bias.to(x.dtype)
            own = F.linear(x, rows, None if bias is None else bias[self.ids])
            return F.linear(x, weight, bias).index_copy(-1, self.ids, own)
        slots = self.slots[x]
        found = torch.where(slots[..., None] >= 0, F.embedding(slots.clamp(min=0), rows), F.embedding(x, base.weight))
        scale = getattr(base, "embed_scale", None)
        return found if scale is None else found * (scale.to(found.dtype) if isinstance(scale, Tensor) else scale)


def use_our_layers(model: PreTrainedModel | peft.PeftModel) -> None:
    for layer in model.modules():
        if type(layer) is TrainableTokensLayer:
            weight = layer.base_layer.weight
            ids = torch.tensor(layer.token_indices[layer.active_adapters[0]], device=weight.device)
            slots = torch.full((len(weight),), -1, device=weight.device)
            slots[ids] = torch.arange(len(ids), device=weight.device)
            layer.__class__ = RowsLayer
            layer.register_buffer("ids", ids, persistent=False)
            layer.register_buffer("slots", slots, persistent=False)


def is_named(layer: str, names: Sequence[str] | set[str] | None) -> bool:
    return any(f".{layer}".endswith(f".{name}") for name in names or ())


def add_to_lora(
    config: peft.LoraConfig, model: PreTrainedModel, tokens: Sequence[int], untrained: Sequence[int], is_new: bool
) -> peft.LoraConfig:
    """The config that also trains these tokens' rows, after any that it has. `is_new` is false for a saved adapter.

    `untrained` tokens need that only where the head is frozen, so they are never a reason to refuse a run.
    """
    if not (tokens or untrained):
        return config
    layers = token_layers(model)
    (embeddings, head), frozen = layers, [name for name in layers if not is_named(name, config.modules_to_save)]
    tied = layers[embeddings].weight is layers[head].weight
    adapted = [name for name in frozen if config.target_modules and check_target_module_exists(config, name)]
    if tokens and adapted:
        fix = "leave it out of --lora_target_modules" if is_new else "merge the adapter first"
        raise RecipeError(f"peft cannot train new tokens in {adapted[0]}, which has a LoRA adapter; {fix}")
    frozen = [name for name in frozen if name not in adapted]
    if not tokens and (head not in frozen or (tied and len(frozen) == 1)):
        return config
    if tied and len(frozen) == 1:
        if not is_new:
            raise RecipeError(
                f"peft cannot train new tokens in {frozen[0]}, which is tied to a layer that this adapter trains in "
                "full; merge the adapter first"
            )
        # The two are one matrix, which the user has asked to train in full.
        config, frozen = dataclasses.replace(config, modules_to_save=[*config.modules_to_save, *frozen]), []
    had = config.trainable_token_indices or {}
    had = dict(had) if isinstance(had, dict) else {embeddings: had}
    for name in frozen:
        key = next((key for key in had if is_named(name, [key])), None)
        if key or not (tied and name == head):  # peft ties the head's rows to those of the embeddings
            had[key or name] = list(dict.fromkeys([*had.get(key, ()), *tokens, *untrained]))
    keep_tied = config.ensure_weight_tying or (tied and is_new and not frozen)
    return dataclasses.replace(config, trainable_token_indices=had or None, ensure_weight_tying=keep_tied)


def with_lora(model: PreTrainedModel, config: peft.LoraConfig) -> peft.PeftModel:
    """Add the adapters.

    peft strikes a tied head off `modules_to_save`, but for GPT-2 it needs it there to tie the two when it loads.
    """
    saved = list(config.modules_to_save or ())
    adapted = peft.get_peft_model(model, config)
    if config.ensure_weight_tying and saved:
        adapted.active_peft_config.modules_to_save = saved
    return adapted


def add_to_frozen(model: PreTrainedModel, tokens: Sequence[int]) -> None:
    """With no LoRA: train these rows in whichever of the two layers `--freeze` has frozen."""
    layers = {layer.weight: name for name, layer in reversed(token_layers(model).items())}
    if frozen := [name for weight, name in layers.items() if not weight.requires_grad]:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        config = peft.TrainableTokensConfig(token_indices=list(tokens), target_modules=frozen)
        peft.inject_adapter_in_model(config, model)
        for weight in trained:  # peft freezes all that is not its own
            weight.requires_grad_(True)
