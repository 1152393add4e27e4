"""Keeping the precision policy out of the way of a script that was written without it."""

import functools

import accelerate
from accelerate.utils import DynamoBackend
from transformers import Trainer

from accel_ext._swap import Swap
from accel_ext.precision import compact
from accel_ext.precision.policy import HALF_DTYPES
from accel_ext.step.arguments import foreign_engine

from .as_loaded import AsLoaded


def _lacks_masters(trainer: Trainer) -> bool:
    half = (p for p in trainer.model.parameters() if p.requires_grad and p.dtype in HALF_DTYPES)
    return not foreign_engine(trainer.accelerator) and not all(map(compact.is_compact, half))


def _is_replicated(trainer: Trainer) -> bool:
    """Whether the trainer uses `nn.DataParallel`.

    With several GPUs and no launcher, the trainer wraps the model in `nn.DataParallel`, and never prepares it.
    """
    is_quantised = any(getattr(trainer.model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
    return trainer.args.n_gpu > 1 and not is_quantised


def without_masters(trainer: Trainer) -> list[Swap]:
    """Swaps under which a half model that will not be prepared gets a stock optimizer, and so trains as with stock."""
    accelerator = trainer.accelerator
    stock = functools.partial(accelerate.Accelerator.prepare_optimizer, accelerator)
    return [(accelerator, "prepare_optimizer", stock)] if _is_replicated(trainer) and _lacks_masters(trainer) else []


def caution(trainer: Trainer) -> str | None:
    """A warning about the model's dtypes, if one is due. Call it before the model is prepared."""
    if without_masters(trainer):
        return (
            "The model trains in half precision with no fp32 masters, as with the stock trainer, because one process "
            "uses several GPUs. Start one for each with `accelerate launch`, or set CUDA_VISIBLE_DEVICES=0."
        )
    if trainer.accelerator.mixed_precision != "no" or not _lacks_masters(trainer):
        return None
    return (
        "The model was loaded in half precision, and its trainable weights now become fp32 masters. They will also "
        "compute in fp32, which is slower on a GPU, unless you pass bf16=True or fp16=True."
    )


def give_masters(trainer: Trainer, loaded: AsLoaded) -> None:
    """Give masters to a prepared model's half weights: those that were frozen, or all after an earlier run."""
    if _lacks_masters(trainer) and not (trainer.is_fsdp_enabled or _is_replicated(trainer)):
        loaded.unround_thawed()
        trainer.accelerator.prepare_model(trainer.model_wrapped)


def for_evaluation(accelerator: accelerate.Accelerator) -> list[Swap]:
    """Swaps under which evaluation prepares a model as stock does. A script that never trains needs no masters."""
    if accelerator.state.dynamo_plugin.backend != DynamoBackend.NO or accelerator.is_fsdp2:
        return []  # the model gets a wrapper, and `train` will not prepare it again
    return [(accelerator, "prepare_model", functools.partial(accelerate.Accelerator.prepare_model, accelerator))]
