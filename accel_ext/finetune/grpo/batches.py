"""From an update's scored completions to this process's micro-batches."""

import numpy as np
import torch

from accel_ext.causal_lm.rewards.loss import row_scales
from accel_ext.data.batch.loader import Batch, collate

from .job import GRPOJob
from .rollouts import Rollouts


def micro_batches(job: GRPOJob, rollouts: Rollouts, advantages: np.ndarray) -> list[Batch]:
    """With no KL term, a completion with no advantage has no gradient, and is left out.

    Every process gets as many batches as the others, and a group's completions stay side by side.
    """
    options, processes, rank = job.options, job.accelerator.num_processes, job.accelerator.process_index
    lengths = torch.tensor(list(map(len, rollouts.completions)))
    scales = row_scales(options.loss_type, lengths, len(lengths), int(lengths.sum()), options.max_completion_length)
    rows = [
        np.array([~token for token in p.ids] + c) for p, c in zip(rollouts.prompts, rollouts.completions, strict=True)
    ]
    kept = np.arange(len(rows)) if options.beta else np.flatnonzero(advantages)
    size, longest = options.per_device_train_batch_size, max((len(rows[at]) for at in kept), default=1)
    size = min(size, max(1, job.loader.most_tokens // longest)) if job.loader.most_tokens else size
    count = max(1, -(-len(kept) // (size * processes)))

    def batch(indices: np.ndarray) -> Batch:
        # An update needs a gradient from every process, even if it is zero. Two tokens give one.
        stored = [rows[at] for at in indices] or [rows[0][len(rollouts.prompts[0].ids) - 1 :][:2]]
        sizes = torch.tensor(list(map(len, stored)))
        own = indices if len(indices) else np.zeros(1, int)
        return collate([[row] for row in stored], len(stored), int(sizes.max()), job.data.pad_id, packed=False) | {
            "attention_mask": (torch.arange(int(sizes.max())) < sizes[:, None]).long(),
            "advantages": torch.from_numpy(advantages[own]).float(),
            # The step takes the mean over all micro-batches, and the loss is their sum.
            "scales": scales[own] * (count * processes if len(indices) else 0),
        }

    return list(map(batch, np.array_split(kept, count * processes)[rank * count : (rank + 1) * count]))
