"""The `Accelerator` subclass. It delegates: the work is in `precision`, `optim`, `step` and `checkpoint`."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import accelerate
import torch
from accelerate import DistributedType
from accelerate.utils import DynamoBackend, is_lomo_available
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from . import distributed
from ._private import hf_accelerate, hf_transformers
from ._swap import swapped
from .checkpoint import loaders
from .checkpoint.state import Checkpointer
from .checkpoint.weights import master_state_dict
from .compile.compiler import UpdateCompiler
from .compile.regions import compile_in_place
from .errors import PrecisionError
from .optim.loop import StockLoop
from .optim.prepared import PreparedOptimizer
from .optim.store import Store, refuse_unfit_for_int8, why_not_compact
from .precision import casting
from .precision.layers import bridges, quantised
from .precision.manager import PrecisionManager, parameters_of
from .precision.policy import AUTOCAST_DTYPES, PrecisionPolicy
from .step.arguments import foreign_engine
from .step.step import Step
from .types import LossFunction


def _plain(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer) else optimizer


class Accelerator(accelerate.Accelerator):
    """`accelerate.Accelerator` with a precision policy, `make_step`, and safe checkpoints.

    It takes every stock argument, and `precision_policy`.
    """

    def __init__(self, *args: Any, precision_policy: PrecisionPolicy | None = None, **kwargs: Any) -> None:
        distributed.allow_fsdp_on_cpu(kwargs.get("fsdp_plugin") is not None)
        super().__init__(*args, **kwargs)
        self._extend(precision_policy)

    @classmethod
    def adopt(
        cls, accelerator: accelerate.Accelerator, precision_policy: PrecisionPolicy | None = None
    ) -> "Accelerator":
        """Turn a stock accelerator that a library made, such as `trainer.accelerator`, into this class, in place."""
        if hf_accelerate.prepared(accelerator, "optimizers"):
            raise ValueError("adopt() must come before the accelerator prepares an optimizer: call it before train().")
        accelerator.__class__ = cls
        accelerator._extend(precision_policy)  # noqa: SLF001
        if foreign_engine(accelerator):
            return accelerator
        if accelerator.precision_policy.on_half_trainable == "upcast":
            hf_transformers.before_trainer_resumes(accelerator, casting.make_room_for_masters)
        accelerator._extend_to_prepared_models()  # noqa: SLF001
        return accelerator

    def _extend(self, policy: PrecisionPolicy | None) -> None:
        distributed.refuse_separate_ranks(self.num_processes)
        if policy is not None and not isinstance(policy, PrecisionPolicy):
            raise TypeError(f"precision_policy must be a PrecisionPolicy, not {type(policy).__name__}.")
        self.precision_policy = policy or PrecisionPolicy()
        if (engine := foreign_engine(self)) and self.precision_policy != PrecisionPolicy():
            raise PrecisionError(f"{engine} owns the dtypes and master weights, so precision_policy cannot be applied.")
        if not engine and self.mixed_precision == "fp16" and self.device.type == "cpu":
            # Stock quietly trains in fp32 here, so that a test on CPU would test nothing.
            self.native_amp = True
            self.scaler = torch.amp.GradScaler(
                "cpu", **(self.scaler_handler.to_kwargs() if self.scaler_handler else {})
            )
        self._precision = PrecisionManager(self.precision_policy, AUTOCAST_DTYPES.get(self.mixed_precision))
        self._preparing = False
        self._start_afresh()

    def _extend_to_prepared_models(self) -> None:
        """Apply the policy to models prepared earlier, such as DPO's reference, which must run as the policy does."""
        earlier = list(hf_accelerate.prepared(self, "models"))
        hf_accelerate.prepared(self, "models").clear()
        with self._preparation(earlier):
            hf_accelerate.prepared(self, "models").extend(earlier)

    def _start_afresh(self) -> None:
        this = weakref.proxy(self)  # as with stock, dropping the accelerator frees its loaders at once
        self._loop = StockLoop(this, self._precision, UpdateCompiler(self.state.dynamo_plugin, self.device))
        self._checkpointer = Checkpointer(this, self._loop)

    # Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """As stock, but it first applies the precision policy to each model, in place."""
        with self._preparation(args):
            return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """As stock, but it first applies the precision policy to the model, in place."""
        with self._preparation([model]):
            if self.distributed_type == DistributedType.MULTI_CPU:  # DDP refuses a frozen model; GPUs skip it already
                evaluation_mode = evaluation_mode or not any(p.requires_grad for p in model.parameters())
            is_new = not hf_accelerate.is_prepared(model)
            result = super().prepare_model(model, device_placement=device_placement, evaluation_mode=evaluation_mode)
            if is_new and any(isinstance(module, DistributedDataParallel) for module in result.modules()):
                self._precision.note_ddp(model)
            return result

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """As stock. The result can also be given to `make_step`, and can update compact masters."""
        is_lomo = is_lomo_available() and type(optimizer).__module__.startswith("lomo")
        if foreign_engine(self) or is_lomo or hf_accelerate.is_prepared(optimizer):
            return super().prepare_optimizer(optimizer, device_placement=device_placement)
        with self._preparation([optimizer]):
            models, moments = hf_accelerate.prepared(self, "models"), self.precision_policy.moments
            store = Store(optimizer, models, self._plain_optimizers, self.is_fsdp2, moments)
            placement = self.device_placement if device_placement is None else device_placement
            result = PreparedOptimizer(optimizer, placement, self.scaler, self._loop, store)
            hf_accelerate.prepared(self, "optimizers").append(result)
            return result

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        """As stock. Checkpoints also save the position of the loader that it returns."""
        return loaders.track(super().prepare_data_loader(data_loader, *args, **kwargs))

    def _plain_optimizers(self) -> list[Optimizer]:
        return [_plain(optimizer) for optimizer in hf_accelerate.prepared(self, "optimizers")]

    @contextlib.contextmanager
    def _preparation(self, objects: Sequence[Any]) -> Iterator[None]:
        """Apply the policy before Accelerate moves, wraps or shards anything, once for the outermost call."""
        models = [self.unwrap_model(o, keep_torch_compile=False) for o in objects if isinstance(o, nn.Module)]
        given = [_plain(o) for o in objects if isinstance(o, Optimizer)]
        if self._preparing or foreign_engine(self) or not (models or given):
            yield
            return
        optimizers = [*self._plain_optimizers(), *given]
        for optimizer in given if self.precision_policy.moments == "int8" else ():
            refuse_unfit_for_int8(optimizer)
        sharded = models if self.is_fsdp2 else []
        for model in sharded:
            quantised.refuse_sharding(model)
            distributed.configure_fsdp2(self.state.fsdp_plugin, self.precision_policy, model)
        to_cast = list(dict.fromkeys([*models, *self._precision.outdated_by(given)]))
        obstacle = self._compact_obstacle(to_cast, optimizers)
        self._precision.apply(to_cast, optimizers, self.device, obstacle, distributed.shard_count(self))
        if models:
            self._precision.give_masters_to_strays(given)
        fresh = [
            model for model in models if not any(model is known for known in hf_accelerate.prepared(self, "models"))
        ]
        for model in fresh if self.native_amp else ():
            bridges.control_autocast(model, self._precision.autocast_control)

        # Stock's regional compilation copies modules, and under FSDP2 it shards the compile wrapper. Either way the
        # plain model, which a step runs, would no longer be the one that the user holds.
        plugin = self.state.dynamo_plugin
        in_place = plugin.backend != DynamoBackend.NO and (plugin.use_regional_compilation or self.is_fsdp2)
        swaps = [(self, "_preparing", True), *([(plugin, "backend", DynamoBackend.NO)] if in_place else [])]
        with swapped(swaps), quantised.as_plain_bytes(sharded):
            yield
        for model in fresh if in_place else ():
            compile_in_place(model, plugin.to_kwargs())
        self._precision.track()
        for optimizer in self._loop.optimizers:
            optimizer.follow_layout()
            optimizer.build_buffers()

    def _compact_obstacle(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> str | None:
        if self.is_fsdp2 and getattr(self.state.fsdp_plugin.cpu_offload, "pin_memory", False):
            return "FSDP2 keeps the weights in pinned main memory"
        weights = {p for model in models for p in model.parameters()}
        reasons = (why_not_compact(o) for o in optimizers if not weights.isdisjoint(parameters_of([o])))
        return next(filter(None, reasons), None)

    def free_memory(self, *objects: Any) -> Any:
        """As stock. It also lets go of what this class keeps about the prepared models and optimizers."""
        self._precision.forget_models()
        self._start_afresh()
        return super().free_memory(*objects)

    def precision_report(self) -> str:
        """Return a table of the prepared models: each submodule's dtype before and after, the reason, and its bytes."""
        engine = foreign_engine(self)
        return f"{engine} owns the dtypes and master weights." if engine else self._precision.report()

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        """Run the prepared models in fp32, for validation. Half weights are widened one layer at a time."""
        if (engine := foreign_engine(self)) or (self.is_fsdp2 and self.mixed_precision != "no"):
            raise PrecisionError(f"{engine or 'FSDP2'} casts the weights itself, so they cannot run in fp32.")
        controls = bridges.autocast_controls(
            m for model in hf_accelerate.prepared(self, "models") for m in model.modules()
        )
        swaps = [(control, "disabled", True) for control in controls | {self._precision.autocast_control}]
        with swapped([(self, "native_amp", False), *swaps]), torch.autocast(self.device.type, enabled=False):
            yield

    # A stock loop

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """As stock, but it first raises `PrecisionError` if a weight's dtype would change the training run."""
        self._loop.before_backward()
        super().backward(loss, **kwargs)

    def accumulate(self, *models: nn.Module) -> Any:
        """As stock, but it first raises `PrecisionError` if a weight's dtype would change the training run."""
        self._precision.check()
        return super().accumulate(*models)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """As stock, but a second call in one iteration does nothing. Compact masters in fp16 refuse it."""
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        ours = [o for o in self._loop.optimizers if optimizer is None or any(_plain(g) is o.optimizer for g in given)]
        if not ours:
            super().unscale_gradients(optimizer)
        self._loop.refuse_to_unscale(ours)
        self._loop.unscale(ours)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        """As stock, and returns the unscaled norm. It also works with compact masters and with several optimizers."""
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self._loop.has_compact:
            norm = self._loop.clip_compact_norm(listed, max_norm, norm_type)
        else:
            norm = super().clip_grad_norm_(listed, max_norm, norm_type)
        self._loop.share_overflow(listed, norm)
        return norm

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        """As stock. It also works with compact masters, whose fp16 gradients stay scaled until the update."""
        if self._loop.has_compact:
            self._loop.clip_value([parameters] if isinstance(parameters, Tensor) else parameters, clip_value)
        else:
            super().clip_grad_value_(parameters, clip_value)

    # The step

    def make_step(
        self,
        loss_fn: LossFunction,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any = None,
        *,
        max_grad_norm: float | None = None,
        compile: bool | None = None,
        capture: bool | None = None,
        prepare_batch: Callable[[Any, Any], Any] | None = None,
        check: bool = True,
    ) -> Step:
        """Build the training step: `step(batch)` runs forward, backward and, when a window closes, the update.

        Args:
            loss_fn: `loss_fn(model, batch)` returns a scalar tensor or a `WeightedLoss`. It runs under autocast.
            model: A prepared model. `loss_fn` gets it without its DDP or compile wrapper.
            optimizer: A prepared optimizer, or a list of them.
            scheduler: A scheduler or a list of them, stepped after each update that is not skipped.
            max_grad_norm: Clip the joint norm of all gradients to this.
            compile: `True` compiles or raises, `False` does not, `None` follows the launch profile.
            capture: The same, for replaying the step as a graph. On CPU, a step that is compiled by a backend other
                than Inductor or `aot_eager` runs uncaptured even with `True`.
            prepare_batch: `prepare_batch(model, batch)` returns the batch to train on. It runs before each step,
                outside any graph, and may read values. `None` takes the loss's own: `unpad` for `causal_lm_loss`, and
                nothing for any other.
            check: Now and then, compare the step with the plain model, and drop any optimisation that is wrong or
                raises. That runs `loss_fn` a few more times. Turn it off only if that has effects outside the process.
        """
        options = max_grad_norm, compile, capture, prepare_batch, check
        step = Step(self, self._loop, loss_fn, model, optimizer, scheduler, *options)
        self._checkpointer.registry.add(step)
        return step

    # Checkpoints

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Return the state dict under the unwrapped model's keys, with trainable weights as their fp32 masters."""
        if foreign_engine(self) or self.is_fsdp2:
            return super().get_state_dict(model, unwrap=unwrap)
        return master_state_dict(self.unwrap_model(model, keep_torch_compile=False) if unwrap else model)

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any) -> Any:
        """As stock, but atomic and checksummed. Old checkpoints are pruned only once the new one is whole."""
        stock = super().save_state
        return self._checkpointer.save(output_dir, lambda folder: stock(folder, safe_serialization, **kwargs))

    def load_state(
        self,
        input_dir: str | None = None,
        load_kwargs: dict[str, Any] | None = None,
        *,
        allow_process_change: bool = False,
        **kwargs: Any,
    ) -> None:
        """As stock, but it checks everything before it changes anything, and runs no pickled code.

        `allow_process_change` accepts a checkpoint from another number of processes. Each process's random state
        and place in its loaders are then not those of the run that saved it.
        """
        stock = super().load_state
        strict = kwargs.get("strict", True)
        # With several GPUs stock would load a whole copy of the state on to one, where there may be no room for it.
        if not foreign_engine(self):
            kwargs.setdefault("map_location", "cpu")
        self._checkpointer.load(
            input_dir, lambda folder: stock(folder, load_kwargs, **kwargs), strict, allow_process_change
        )

    def skip_first_batches(self, dataloader: Any, num_batches: int | None = None) -> Any:
        """As stock. After `load_state` the rest of the epoch is bit-exact; `num_batches` defaults to the saved one."""
        return loaders.resume(dataloader, num_batches, self.device)
