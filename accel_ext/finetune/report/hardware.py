"""Memory in use, and the share of a GPU's peak arithmetic that a run reaches."""

import psutil
import torch
from transformers import PreTrainedModel

# Dense half-precision TFLOP/s with fp32 accumulation, as NVIDIA lists them. The first match wins.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_flops(name: str) -> float | None:
    """The peak of the GPU with this name, if it is known. A MIG slice's is not."""
    words = f" {name.replace('-', ' ')} "
    known = (tflops * 1e12 for model, tflops in _PEAK_TFLOPS.items() if f" {model} " in words)
    return None if " MIG " in words or " Laptop " in words else next(known, None)


def flops_per_token(model: PreTrainedModel, block_size: int) -> int:
    """Count a token's FLOPs, with no recomputation: 6 for each trained weight, 4 for each frozen one, and attention."""
    config = model.config.get_text_config()
    lookups = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    lookups -= set(model.get_output_embeddings().parameters())
    matmuls = sum(
        (4 + 2 * weight.requires_grad) * weight.numel() for weight in model.parameters() if weight not in lookups
    )
    return matmuls + 12 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) * block_size


def memory_used(device: torch.device) -> int:
    """Bytes: the allocator's peak on a GPU, the resident size on a CPU. Neither waits for the device."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
