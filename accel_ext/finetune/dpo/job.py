"""A DPO job: pairs for data, and a model without dropout."""

import hashlib
import json
import math

import torch
from accelerate.utils import broadcast_object_list
from torch import nn

from accel_ext.data.batch.pairs import Pair, PairEncoder, PairLoader, PairSplits
from accel_ext.finetune.job import Job
from accel_ext.finetune.model.models import turn_off_dropout
from accel_ext.finetune.report import summary
from accel_ext.finetune.run.inputs import DataKind
from accel_ext.finetune.run.state import Settings


class DPOJob(Job):
    """A `Job` whose rows are preference pairs. Make it as `DPOJob(options, accelerator)`."""

    kind = DataKind(PairEncoder, PairSplits, PairLoader, pairs=True)
    starting_weights = ""  # their digest, once they are loaded

    def load_model(self) -> nn.Module:
        """The model with its weights, which are also the reference. Its dropout is off."""
        model = super().load_model()
        turn_off_dropout(model)
        # Under FSDP2, only the main process may have loaded them.
        (self.starting_weights,) = broadcast_object_list([_digest(model) if self.accelerator.is_main_process else ""])
        return model

    def settings(self) -> Settings:
        """What a resumed run must share with the run that saved its checkpoint. That includes the reference."""
        settings = super().settings()
        if self.starting_weights:
            settings["the digest of the starting weights"] = json.dumps(self.starting_weights[:16])
        return settings

    @property
    def pairs_trained_on(self) -> int:
        """How many pairs the run takes until it has met all that it will. A light source needs several epochs."""
        weights = self.data.weights
        epochs = 1 if min(weights) >= 1 else math.ceil(2 / min(weights))  # Rounding may halve its share.
        return min(epochs * len(self.data.train), self.updates * self.loader.rows_per_update)

    def _example(self) -> str:
        pair = next(self.data.epoch(self.options.seed, 0))
        assert isinstance(pair, Pair)
        pairs = f"{self.pairs_trained_on:,} training pairs and {self.data.held_out_count:,} held-out ones"
        lines = [
            summary.labelled("reference", f"the starting model will score {pairs} once, unless they are cached"),
            summary.labelled("example", "the two sides are compared on the tokens in [[ ]]"),
        ]
        for name, side in (("chosen", pair.chosen), ("rejected", pair.rejected)):
            lines += [summary.labelled(name, summary.bracketed(example, self.tokenizer)) for example in side]
        return "\n".join(lines)


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in model.state_dict().items():
        if isinstance(value, torch.Tensor):
            digest.update(f"{name} {value.dtype} {tuple(value.shape)}".encode())
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
