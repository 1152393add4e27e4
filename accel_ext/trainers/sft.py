"""TRL's `SFTTrainer`."""

import trl

from .mixin import StepMixin


class SFTTrainer(StepMixin, trl.SFTTrainer):
    """`trl.SFTTrainer`, with fp32 master weights, no padding, and a step that can be compiled and captured.

    ```python
    from accel_ext.trainers import SFTTrainer

    SFTTrainer(model, args, train_dataset=data).train()
    ```

    It takes every stock argument, and the keywords of `StepMixin`.
    """
