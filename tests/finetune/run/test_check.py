"""The recipes check themselves before they evaluate or score anything, and record the result."""

import pytest

from tests.check import faults
from tests.support import assert_same


@pytest.mark.parametrize("script", ["recipe", "dpo"])
def test_a_fault_changes_neither_the_weights_nor_the_reported_losses(script, chat_file, request, monkeypatch):
    run, data = request.getfixturevalue(script), {"train_file": chat_file} if script == "recipe" else {}
    data |= {"max_train_steps": 2, "block_size": 128}
    data |= {"per_device_train_batch_size": 2} if script == "recipe" else {}  # The fault spares a row of 384 tokens.
    sound = run("sound", **data)
    faults.attention_that_leaks(monkeypatch)
    with pytest.warns(match="goes on without unpadding"):
        broken = run("broken", **data, overwrite_cache=True)
    assert (sound.results["check"]["status"], sound.results["check"]["dropped"]) == ("passed", [])
    assert broken.results["check"]["dropped"] == ["unpadding"] and "Dropped unpadding" in broken.out
    for name in ("initial_eval_loss", "eval_loss"):
        assert broken.results[name] == pytest.approx(sound.results[name], rel=1e-4)
    assert_same(broken.weights, sound.weights, 1e-3)
