"""Recognising quantised layers, and refusing the ways of training them that cannot work."""

import contextlib
import sys
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from accel_ext._private import torch_nn
from accel_ext._swap import Swap
from accel_ext.errors import PrecisionError
from accel_ext.precision.policy import name_some

_INTEGERS = (torch.int8, torch.uint8, torch.int32)
_ADD_ADAPTERS = "Add adapters with peft.get_peft_model, or load the model without quantisation."


def _is_from_bitsandbytes(value: object, *classes: str) -> bool:
    """A model that has such a layer has imported the package, so this never does."""
    layers = sys.modules.get("bitsandbytes.nn.modules")
    return layers is not None and isinstance(value, tuple(getattr(layers, name) for name in classes))


def is_4bit(module: nn.Module) -> bool:
    return _is_from_bitsandbytes(module, "Linear4bit")


def is_8bit(module: nn.Module) -> bool:
    return _is_from_bitsandbytes(module, "Linear8bitLt")


def is_packed(parameter: Tensor) -> bool:
    """Whether it holds bitsandbytes' codes. Their dtype says nothing: 4-bit codes can be stored as any type."""
    if _is_from_bitsandbytes(parameter, "Int8Params"):
        return parameter.dtype == torch.int8
    return "quant_state" in vars(parameter)


def is_quantised(module: nn.Module) -> bool:
    """Whether the module stores packed weights of any library, so that its floating-point tensors may be scales."""
    return any(
        hasattr(tensor, "quant_state")
        or (tensor.ndim > 1 and tensor.dtype in _INTEGERS)
        or (tensor.is_floating_point() and tensor.element_size() == 1)
        or type(tensor).__module__.startswith(("torchao", "optimum"))
        for tensor in torch_nn.own_tensors(module)
    )


def quantised_models(model: nn.Module) -> list[Any]:
    """The transformers models in `model` that were loaded with a quantisation config."""
    return [module for module in model.modules() if vars(module).get("hf_quantizer") is not None]


def without_repacking(model: nn.Module) -> list[Swap]:
    """Return swaps that keep 4-bit layers trainable.

    On a CPU with AVX512-BF16, a 4-bit layer that is evaluated rewrites its weight in a form that cannot train.
    """
    return [(module, "support_avx512bf16_for_cpu", False) for module in model.modules() if is_4bit(module)]


def refuse_sharding(model: nn.Module) -> None:
    """Refuse what reads a quantised weight through bitsandbytes' own class, which FSDP2 replaces."""
    modules = list(model.modules())
    has_dora = any(len(getattr(module, "lora_magnitude_vector", ())) for module in modules)
    if any(map(is_8bit, modules)) or (has_dora and any(map(is_4bit, modules))):
        raise PrecisionError(
            f"FSDP2 cannot shard {'DoRA on a quantised base' if has_dora else 'an 8-bit model'}. Use LoRA on a 4-bit "
            "base, or DDP, where each process holds the whole model."
        )


@contextlib.contextmanager
def as_plain_bytes(models: Iterable[nn.Module]) -> Iterator[None]:
    """Let FSDP2 shard 4-bit weights inside this block. It neither casts bytes, nor keeps their scales with them.

    So each layer keeps its own, which every process holds whole, and the sharded weight gets them back afterwards.
    """
    owners: list[Any] = [module for model in models for module in model.modules()]
    packed = [(m, name, p.quant_state) for m in owners for name, p in m.named_parameters(recurse=False) if is_packed(p)]
    for module, name, state in packed:
        module.quant_state = state
        if _is_from_bitsandbytes(weight := getattr(module, name), "Params4bit"):
            setattr(module, name, nn.Parameter(weight.data.view(torch.uint8), requires_grad=False))
    yield
    for module, name, state in packed:
        getattr(module, name).quant_state = state


def refuse_untrainable(model: nn.Module, held: Container[Tensor]) -> None:
    """Refuse the ways of training a quantised model that cannot work.

    `held` are the parameters of the optimizers. A model that none of them trains may be anything.
    """
    packed = {name: p for name, p in model.named_parameters() if is_packed(p)}
    if names := [name for name, p in packed.items() if p.requires_grad]:
        raise PrecisionError(f"Quantised weights cannot be trained, but {name_some(names)} require it. {_ADD_ADAPTERS}")
    states = {name: getattr(p, "quant_state", None) for name, p in packed.items()}
    if names := [name for name, state in states.items() if getattr(state, "packing_format_for_cpu", False)]:
        raise PrecisionError(
            f"bitsandbytes repacked {name_some(names)} for inference when the model was evaluated on this CPU, which "
            "rounds their scales and leaves them with no backward pass. Load the model again, and evaluate it only "
            "after prepare()."
        )
    if not (packed or quantised_models(model)):
        return
    trained: set[Tensor] = {p for p in model.parameters() if p.requires_grad and p in held}
    if names := [name for name, module in model.named_modules() if is_8bit(module) and module.bias in trained]:
        raise PrecisionError(
            f"The biases of {name_some(names)} cannot be trained: with load_in_8bit, bitsandbytes casts them in place, "
            "which destroys their masters. Freeze them, or use load_in_4bit."
        )
    has_adapters = any(hasattr(module, "peft_config") for module in model.modules())
    for base in quantised_models(model):
        quantiser, name = base.hf_quantizer, type(base).__name__
        method = quantiser.quantization_config.quant_method
        method = getattr(method, "value", method)
        if not trained or (trained.isdisjoint(base.parameters()) and not has_adapters) or quantiser.is_qat_trainable:
            continue
        if not any(map(is_quantised, base.modules())):  # it was dequantised as it loaded
            continue
        if not quantiser.is_trainable:
            raise PrecisionError(
                f"{name} is quantised with {method}, which transformers cannot train through. Load the original "
                "model, with BitsAndBytesConfig(load_in_4bit=True) if it must be small."
            )
        if not has_adapters and _trains_its_body(base, trained):
            raise PrecisionError(
                f"Full fine-tuning of a quantised model is not possible: {name} is quantised with {method}, so its "
                f"linear layers would stay as they are while the rest trained. {_ADD_ADAPTERS}"
            )


def _trains_its_body(base: nn.Module, trained: set[Tensor]) -> bool:
    """Whether more than a head trains.

    Embeddings and norms are trainable as a model is loaded. Someone who trains only a head has frozen them.
    """
    body = (module for module in base.modules() if isinstance(module, nn.Embedding) or "Norm" in type(module).__name__)
    return any(not trained.isdisjoint(module.parameters(recurse=False)) for module in body)
