"""`Trainer` loads a checkpoint's weights before it prepares the model, which must not round the masters."""

import pytest
import transformers

from accel_ext import Accelerator, PrecisionPolicy
from tests.support import assert_same, reset_accelerate, tiny_lm, token_batches


@pytest.mark.parametrize("layout", ["fp32", "compact"])
def test_a_bf16_model_resumes_to_the_weights_of_the_unbroken_run(layout, tmp_path):
    def train(name, checkpoint=None):
        reset_accelerate()
        options = {"bf16": True, "use_cpu": True, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-3}
        arguments = transformers.TrainingArguments(tmp_path / name, report_to=[], disable_tqdm=True, **options)
        rows = [{key: value[0] for key, value in batch.items()} for batch in token_batches(32, rows=1)]
        trainer = transformers.Trainer(tiny_lm().bfloat16(), arguments, train_dataset=rows)
        Accelerator.adopt(trainer.accelerator, PrecisionPolicy(master_weights=layout))
        trainer.train(checkpoint)
        return trainer.accelerator.get_state_dict(trainer.model)

    whole = train("whole")
    assert_same(train("resumed", str(tmp_path / "whole" / "checkpoint-2")), whole)
