"""What several processes need beyond stock Accelerate."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import is_initialized
from accelerate.utils import gather_object

from .errors import PrecisionError
from .precision.layers.quantised import is_packed
from .precision.policy import HALF_DTYPES, PrecisionPolicy
from .precision.unread import Unread


def launched_for_cpu() -> bool:
    """Whether one of the CPU profiles for several processes started this one."""
    return os.environ.get("ROLE_NAME") == "accel_ext_cpu"


def allow_fsdp_on_cpu(is_asked_for: bool = False) -> None:
    """Call this before an accelerator is made. Accelerate sets FSDP up only for GPUs, though FSDP2 runs over gloo."""
    if launched_for_cpu():
        os.environ["ACCELERATE_USE_CPU"] = "true"
    is_asked_for = is_asked_for or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if not is_asked_for or os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true" or is_initialized():
        return
    if (state := PartialState(cpu=True)).distributed_type == DistributedType.MULTI_CPU:
        state.distributed_type = DistributedType.MULTI_GPU  # which the accelerator then changes to FSDP


def shard_count(accelerator: Any) -> int | None:
    """Into how many shards FSDP2 cuts a weight, or `None` without FSDP2."""
    replicas = accelerator.parallelism_config.dp_replicate_size if accelerator.parallelism_config else 1
    return accelerator.num_processes // replicas if accelerator.is_fsdp2 else None


def refuse_separate_ranks(num_processes: int) -> None:
    launched = int(os.environ.get("WORLD_SIZE", 1))
    # `debug_launcher` forks, and its children may inherit a one-process state from the test that calls it.
    if launched > 1 and num_processes == 1 and "ACCELERATE_DEBUG_RDV_FILE" not in os.environ:
        raise RuntimeError(
            f"{launched} processes were launched but did not join one group, so each would act as the main process. "
            "Without GPUs, set ACCELERATE_USE_CPU=true or pass Accelerator(cpu=True); or launch with --num_processes 1."
        )


def configure_fsdp2(plugin: Any, policy: PrecisionPolicy, model: torch.nn.Module) -> None:
    """Reduce in fp32, and leave the loss in fp32. Stock rounds both to half, where the loss scale itself overflows."""
    if any(is_packed(weight) or isinstance(weight, Unread) for weight in model.parameters()):
        plugin.cpu_ram_efficient_loading = False  # Each process has these already, or reads its own shards.
    current = plugin.mixed_precision_policy
    if current is None or current.param_dtype not in HALF_DTYPES:
        return
    if policy.keep_fp32:
        raise PrecisionError("keep_fp32 cannot be honoured under FSDP2, which casts every weight that it gathers.")
    plugin.mixed_precision_policy = dataclasses.replace(current, reduce_dtype=torch.float32, output_dtype=None)


def all_or_none(
    action: Callable[[], Any], errors: tuple[type[Exception], ...], wrap: Callable[[str], Exception]
) -> Any:
    """Run `action` on every process. If it fails on one it raises on all, so that none waits for the others."""
    result, cause = None, None
    try:
        result = action()
    except errors as error:
        cause = error
    messages = [message for message in gather_object([None if cause is None else str(cause)]) if message is not None]
    if messages:
        raise wrap(messages[0]) from cause
    return result
