"""Checking under FSDP2, where no process can run the model alone.

All processes run the same batch and judge the same sums, so they make the same choices and the same collective calls.
"""

import io
from typing import Any

import torch
import torch.distributed as dist

from accel_ext.fast_paths import CannotCheck
from accel_ext.optim.reducer import Reducer

from .trial import TrialBatch


def batch_of(leader: int, own: TrialBatch, reducer: Reducer, device: torch.device) -> TrialBatch:
    """The batch of the process `leader`. Every process calls this."""
    sent: list[bytes | None] = [None]
    if dist.get_rank() == leader:
        try:
            torch.save((own.batch, own.is_raw), content := io.BytesIO())
            sent = [content.getvalue()]
        except Exception:  # The others are waiting, and are told below.
            pass
    dist.broadcast_object_list(sent, leader, reducer.host_group)
    if sent[0] is None:
        raise CannotCheck("the batch cannot be sent to the other processes")

    def here(storage: Any, place: str) -> Any:
        return storage if place == "cpu" else storage.to(device=device)

    batch, is_raw = torch.load(io.BytesIO(sent[0]), here, weights_only=False)
    return own._replace(batch=batch, is_raw=is_raw)
