"""What keeps a trainer on its own loop, because a step would give another run."""

from accelerate import DistributedType
from torch.optim import LBFGS
from transformers import Trainer

from accel_ext._private import torch_nn
from accel_ext.optim.prepared import PreparedOptimizer
from accel_ext.precision.manager import parameters_of
from accel_ext.step.arguments import unsupported_engine

from . import overrides

_THE_LOOP = ("_inner_training_loop", "_run_epoch", "_clip_grad_norm", "_get_grad_norm")


def why_no_step(trainer: Trainer) -> str | None:
    """Say why a trainer whose model and optimizer are prepared cannot use a step, if it cannot."""
    return _in_the_set_up(trainer) or _in_the_class(trainer) or in_the_optimizer(trainer)


def _in_the_set_up(trainer: Trainer) -> str | None:
    accelerator = trainer.accelerator
    if engine := unsupported_engine(accelerator):
        return f"{engine} runs backward and the update in its own way"
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        return "transformers sharded the model as it loaded it"
    if trainer.is_model_parallel or trainer.args.n_gpu > 1:
        return "one process uses several GPUs; start one for each with `accelerate launch`"
    if trainer.is_fsdp_enabled and accelerator.distributed_type != DistributedType.FSDP:
        return "FSDP is asked for, and Accelerate has not set it up"
    if getattr(trainer.args, "activation_offloading", False):
        return "activation_offloading is on"
    return None


def _in_the_class(trainer: Trainer) -> str | None:
    if name := overrides.first_overridden(trainer, _THE_LOOP):
        return f"{name} is overridden"
    if overrides.would_lose_training_step(trainer):
        return f"{overrides.home_of(trainer, 'training_step')} has a training_step of its own"
    # Only in these two cases does `p.grad` go through stages that such a method could see or repeat.
    if overrides.wraps_training_step(trainer) and (trainer.accelerator.num_processes > 1 or trainer.accelerator.scaler):
        return "training_step is overridden, and may rely on DDP or the loss scaler"
    return None


def in_the_optimizer(trainer: Trainer) -> str | None:
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    name, trainable = type(optimizer).__name__, {p for p in trainer.model.parameters() if p.requires_grad}
    if isinstance(optimizer, LBFGS) or hasattr(optimizer, "fused_backward"):
        return f"{name} runs backward itself"
    if not isinstance(trainer.optimizer, PreparedOptimizer) or trainer.optimizer.loop is None:
        return f"{name} was not prepared by the trainer's own accelerator"
    if any(map(torch_nn.has_hooks_after_accumulation, trainable)):
        return "hooks act on the gradients during backward, as a layer-wise optimizer's do"
    # The trainer clips and clears the model's gradients, and a step those of the optimizer.
    if trainable != {p for p in parameters_of([optimizer]) if p.requires_grad}:
        return "the optimizer does not hold exactly the model's trainable weights"
    return None
