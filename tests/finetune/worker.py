"""One rank of `test_processes.py`. It runs the recipe several times, since starting processes is the slow part."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from accelerate.state import AcceleratorState

from accel_ext import Step
from recipes import clm, dpo, grpo
from tests.support import reset_accelerate

SHARDING = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
SHARDING |= {"FSDP_RESHARD_AFTER_FORWARD": "true"}


def signalling(call=Step.__call__):
    calls = itertools.count(1)

    def signal_in_the_third_update(step, *arguments, **keywords):
        if next(calls) == 4 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)
        return call(step, *arguments, **keywords)

    return signal_in_the_third_update


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        reset_accelerate()
        with (
            # The text is both sides, so that the tests can compare the two losses with one oracle.
            mock.patch("accel_ext.data.held_out.copies.Copies.removed_from", lambda self, documents, tally: documents),
            mock.patch.object(AcceleratorState, "destroy_process_group"),
            mock.patch.dict(os.environ, SHARDING if job["fsdp"] else {}),
            mock.patch.object(Step, "__call__", signalling() if job["signal"] else Step.__call__),
        ):
            status = (grpo if "--reward" in job["flags"] else dpo if "--beta" in job["flags"] else clm).main(
                job["flags"]
            )
        assert status == (128 + signal.SIGTERM if job["signal"] else 0), job
        dist.barrier()
