"""Seeded scripts, each with a family, a precision, a mode, a loss and what the user does between steps.

`SCRIPTS=1000 pytest tests/plain/test_any_script.py` runs more of them.
"""

import os
import random

import pytest

from tests.causal_lm.unpadding.test_unpad import KINDS
from tests.plain.scenarios import ACTIONS, LOSSES, OPTIONS, Scenario, assert_plain_result


def drawn(seed, device):
    draw = random.Random(seed)
    family = draw.choice(sorted(OPTIONS))
    loss, kind = draw.choice(["causal_lm_loss"] * 6 + sorted(LOSSES)), draw.choice(sorted({*KINDS} - {"flattened"}))
    # A router reads from the device. So does the test for packed rows, once a loss or a hook needs the padding.
    reads = family == "mixtral" or (family == "lfm2" and kind.endswith("positions"))
    compiles, captures = seed % 25 == 15, not reads and draw.random() < 0.5
    return Scenario(
        family=family,
        # Rounding sends a token to another expert, after which two runs part ways.
        precision="no" if family == "mixtral" else draw.choice(["no", "no", "no", "fp16", "bf16"]),
        mode=[["eager", "capture"], ["compile", "both"]][compiles][captures],
        loss=loss,
        actions={index: draw.choice(sorted(ACTIONS)) for index in draw.sample(range(1, 10), 2 if compiles else 3)},
        kind=kind,
        calls=10,
        accumulation=draw.choice([1, 1, 2]),
        lora=family != "mixtral" and draw.random() < 0.3,
        check=draw.random() < 0.3,
        sizes=draw.choice([1, 1, 2]),
        shared=draw.choice([0, 0, 8]),
        device=device,
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("SCRIPTS", 30))))
def test_a_script_gives_the_plain_models_result(seed, device):
    assert_plain_result(drawn(seed, device))
