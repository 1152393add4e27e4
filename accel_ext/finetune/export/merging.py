"""The trained model as a plain one or as an adapter, computed a layer at a time from the base's files."""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel_ext.errors import CheckpointError
from accel_ext.finetune.config import adapter_files
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.files.weight_names import WeightNames, aliases_in
from accel_ext.finetune.model import multimodal
from accel_ext.finetune.model.trained_weights import Weights, on_host
from accel_ext.precision.policy import HALF_DTYPES

_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save\.default)(?=\.)")


class TrainedModel:
    """Any tensor of the trained model: from the run, or else from the files of `--adapter`, or else from the base's.

    `adapted` is a skeleton of `base.model` that has been through `adapt`. The run may have trained only the language
    model inside it, and `moves` are then the names that its modules have in the whole.
    """

    def __init__(self, options: Options, adapted: Any, base: WeightNames, moves: dict[str, str]) -> None:
        self.adapted, self.base, self._options, self._moves = adapted, base, options, moves
        self._wrapper = "base_model.model." * options.uses_lora
        self._aliases, self._specs = aliases_in(adapted), adapted.state_dict()
        self._weights: Weights = {}
        self._saved, self._embeddings = Weights(), Weights()
        if options.adapter:
            from accel_ext.finetune.model.saved_adapter import saved_tensors

            self._saved, self._embeddings = saved_tensors(adapted, base.model, options)
        # Each tensor that lies inside one of peft's layers, with the name of the outermost such layer.
        self._layer_of: dict[str, str] = {}
        for layer, module in adapted.named_modules():
            if hasattr(module, "base_layer") and hasattr(module, "merge"):
                self._layer_of = {f"{layer}.{name}": layer for name in module.state_dict()} | self._layer_of
        self._sources = {
            self._plain_name(name): name
            for name in self._specs
            if ".original_module." not in name and (name not in self._layer_of or self._is_under_adapters(name))
        }
        self._merged = functools.lru_cache(maxsize=1)(lambda layer: self._merge(layer, self._value))

    def _plain_name(self, name: str) -> str:
        return _WRAPPERS.sub("", name.removeprefix(self._wrapper))

    def _is_under_adapters(self, name: str) -> bool:
        layer = self._layer_of[name]
        return name.startswith(f"{layer}.base_layer.") and not re.search(r"\.lora_\w+\.", name.removeprefix(layer))

    def take(self, weights: Weights) -> None:
        """Take these as the weights of the run from now on."""
        self._weights = {multimodal.moved(name, self._moves, self._wrapper) or name: x for name, x in weights.items()}
        self._merged.cache_clear()

    def _found(self, name: str, tensors: Weights) -> Tensor | None:
        return next((tensors[alias] for alias in self._aliases[name] if alias in tensors), None)

    def _replacement(self, plain: str) -> Tensor | None:
        """The embeddings or the head that an adapter brought along."""
        return next((self._embeddings[n] for n in self.base.aliases.get(plain, ()) if n in self._embeddings), None)

    def _value(self, name: str) -> Tensor:
        saved, own = self._found(name, self._saved), self._found(name, self._weights)
        # An adapter's frozen parts were rounded for training, and its files have them whole.
        if own is not None and ((own := on_host(own)).dtype not in HALF_DTYPES or saved is None):
            return own
        if saved is not None:
            return saved
        start = self._replacement(plain := self._plain_name(name))
        start, shape = self.base.read(plain) if start is None else start, self._specs[name].shape
        if start.shape == shape:
            return start
        mean = start.mean(dim=0, dtype=torch.float32).to(start.dtype)  # as `vocabulary.grow` starts a new row
        return torch.cat([start[: shape[0]], mean.expand(max(0, shape[0] - len(start)), *shape[1:])])

    @torch.no_grad()
    def _merge(self, layer: str, get: Callable[[str], Tensor]) -> Weights:
        """Have peft merge a copy of this one layer, in fp32."""
        module = copy.deepcopy(self.adapted.get_submodule(layer))

        def fill(names: list[str]) -> None:
            tensors = {name: get(f"{layer}.{name}").to(torch.float32, copy=True) for name in names}
            module.load_state_dict(tensors, strict=False, assign=True)

        fill(names := [name for name, _ in module.named_parameters()])
        start = self._options.adapter and self.adapter_config.init_lora_weights
        if start in ("pissa", "olora") and getattr(module, "lora_A", None) and get != self._specs.__getitem__:
            # These take the adapter's first value out of the base, each time that it is loaded.
            module.pissa_init("default", start) if start == "pissa" else module.olora_init("default")
            fill([name for name in names if not name.startswith("base_layer.")])
        inner = module
        while hasattr(inner, "base_layer"):  # Each weight of fused experts has a layer of its own around them.
            inner.merge()
            inner = inner.base_layer
        return {f"{layer}.{name}": tensor for name, tensor in module.state_dict().items()}

    def try_merges(self) -> None:
        """Raise what peft would. This needs no weights."""
        if self._options.merge_lora and self.adapter_config.layer_replication:
            raise ValueError("it repeats layers of the base")
        for layer in dict.fromkeys(self._layer_of.values()):
            self._merge(layer, self._specs.__getitem__)

    def tensor(self, plain: str) -> Tensor:
        """A weight of the plain model, with its adapters merged. It must not be changed in place."""
        name = self._sources[plain]
        return self._merged(self._layer_of[name])[name] if name in self._layer_of else self._value(name)

    def spec(self, plain: str) -> Tensor:
        return self._specs[self._sources[plain]]

    def changed(self) -> list[str]:
        """The weights of the plain model that are no longer those of the base."""
        buffers = {name for name, _ in self.adapted.named_buffers(remove_duplicate=False)}

        def has_changed(plain: str, name: str) -> bool:
            stored, own = self.base.spec(plain), self._found(name, self._weights)
            if name in buffers and self._options.model_name_or_path:  # It may only have been cast for the run.
                if stored is None or own is None:
                    return False
                before, now = self.base.read(plain), on_host(own)
                return not any(torch.equal(before.to(kind).to(now.dtype), now) for kind in (now.dtype, *HALF_DTYPES))
            found = own, self._found(name, self._saved), self._replacement(plain), self._layer_of.get(name)
            return any(x is not None for x in found) or (stored is not None and stored.shape != self._specs[name].shape)

        return [plain for plain, name in self._sources.items() if has_changed(plain, name)]

    @functools.cached_property
    def adapter_config(self) -> Any:
        config, options = copy.deepcopy(self.adapted.active_peft_config), self._options
        config.base_model_name_or_path, config.inference_mode = options.model_name_or_path, True
        if options.adapter:  # A skeleton cannot start as PiSSA does.
            config.init_lora_weights = adapter_files.read_config(options.adapter).init_lora_weights
        if self._moves:  # With no task, peft's Auto classes load the adapter on the class that it names.
            config.task_type = None
        if config.task_type is None:
            kind = type(self.base.model)
            config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        return config

    @functools.cached_property
    def _adapter_keys(self) -> dict[str, str]:
        """For each key of the adapter's file, its name in the model. peft is given numbers in place of the weights."""
        import peft

        names = list(self._specs)
        # An adapter that replaced the frozen embeddings hands them on.
        with_embeddings = any(
            ".modules_to_save." not in self._sources[plain] for plain in self._embeddings if plain.endswith("weight")
        )
        numbers = {name: torch.tensor(index) for index, name in enumerate(names)}
        saved = peft.get_peft_model_state_dict(self.adapted, numbers, save_embedding_layers=with_embeddings)
        return {key: names[int(number)] for key, number in saved.items()}

    def adapter_tensors(self) -> Weights:
        """What `adapter_model.safetensors` holds."""
        return {key: self._value(name) for key, name in self._adapter_keys.items()}

    def as_trained(self, adapter: Weights) -> Weights:
        """The inverse of `adapter_tensors`: those tensors by their names in the model that trains."""
        if adapter.keys() != self._adapter_keys.keys():
            odd = min(adapter.keys() ^ self._adapter_keys.keys())
            raise CheckpointError(f"The checkpoint is of another adapter: only one of the two has {odd}.")
        back = {new: old for old, new in self._moves.items()}
        names = {key: multimodal.moved(n, back, self._wrapper) or n for key, n in self._adapter_keys.items()}
        return {names[key]: tensor for key, tensor in adapter.items()}
