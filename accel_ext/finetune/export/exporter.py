"""The export: the base's own folder with only what was trained replaced, or an adapter for it."""

import contextlib
import copy
import dataclasses
import shutil
import warnings
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from accel_ext.errors import brief
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.config.repeating import options_file
from accel_ext.finetune.errors import RecipeError, on_main
from accel_ext.finetune.files import tensor_files
from accel_ext.finetune.files.file_names import MARK, MODEL_FILES, OPTIONS, TOKENIZER_FILES
from accel_ext.finetune.files.json_files import with_changes
from accel_ext.finetune.files.tensor_files import Stored, spec_of
from accel_ext.finetune.files.weight_names import WeightNames, usual_keys
from accel_ext.finetune.load_errors import loading
from accel_ext.finetune.model import multimodal, quantised
from accel_ext.finetune.model.adapting import adapt
from accel_ext.finetune.model.models import build_model, load_config, vocabulary_of
from accel_ext.finetune.model.stopping import stop_on
from accel_ext.finetune.model.trained_weights import Weights
from accel_ext.finetune.model.vocabulary import token_layers
from accel_ext.precision.policy import name_some

from . import hub
from .base_files import BaseFiles, find, matches, refuse_gaps
from .merging import TrainedModel
from .model_card import model_card
from .tokenizer_files import tokenizer_files
from .weight_export import TooLarge, places_of, rounded, write_weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_CONFIG, _GENERATION = "config.json", "generation_config.json"
_PROCESSOR = ("*processor_config.json", "*processing_*.py", "tokenization_*.py")


class Exporter:
    """Writes the export of one run. Making it refuses a base with missing weights.

    Frozen tensors come from the base's files, and not from the model, where they may have been rounded for training.
    """

    def __init__(self, options: Options, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self._options, self._config, self._tokenizer = options, config, tokenizer
        self.is_adapter = options.uses_lora and not options.merge_lora
        self.base = BaseFiles(options, config)
        with torch.device("meta"):
            text = build_model(options, config)
            self._whole = multimodal.whole_class(config, text) if options.model_name_or_path else None
            whole = self._whole and self._whole(copy.deepcopy(config))
        if self.base.stored:
            self._names = self.base.names_for(text)
            refuse_gaps(self._names, str(options.model_name_or_path))
            self._names = self.base.names_for(whole) if whole else self._names
        else:  # from scratch, or in a dry run that has no weights at hand
            dtype = (config.dtype if options.model_name_or_path else None) or torch.float32
            self._names = _as_usually_saved(whole or text, dtype)
        self._moves = multimodal.names_in_whole(text, whole) if whole else {}
        self._tokenizers: dict[tuple[int, ...], dict[str, bytes]] = {}
        self._beside_checkpoints: dict[str, bytes] = {}
        # The export's config is the base's file, with all that differs from this.
        self._base_config = (
            load_config(dataclasses.replace(options, config_overrides=None)) if options.config_overrides else config
        )
        self.repository: str | None = None
        self.results: dict[str, tuple[float, float]] = {}  # for the model card: each score, before and after

    def open_repository(self, folder: Path) -> None:
        """Make sure that `--push_to_hub` will work. Every process calls this."""
        if self._options.push_to_hub:
            self.repository = on_main(lambda: hub.open_repository(self._options, folder), (RecipeError,), RecipeError)

    def upload(self, folder: Path) -> None:
        """Upload the export that `staged` has put in this folder, if that was asked for."""
        if self.repository:
            is_local = Path(self._options.model_name_or_path or "").is_dir()
            kept = [name for name in self._carried() if is_local and not hub.belongs_to_a_model(name)]
            hub.upload(self._options, self.repository, folder, [name for name in self._exported if name not in kept])
            if kept:
                print(f"{'note':<10} these files of the base's folder were not uploaded: {name_some(kept)}")
            print(f"{'uploaded':<10} to {self.repository} on the Hub")

    def follow(self, skeleton: PreTrainedModel, untrained: Sequence[int] = ()) -> None:
        """Export what trains in this skeleton, which `adapt` made with these `untrained` tokens."""
        if self._whole:
            vocabulary = vocabulary_of(self._options, self._config, self._tokenizer)
            with torch.device("meta"):
                whole = self._whole(copy.deepcopy(self._config))
                # --freeze may be written for other names. All that matters here is which layers it gave new rows.
                layers = zip(token_layers(whole), token_layers(skeleton).values(), strict=True)
                frozen = () if self._options.uses_lora else tuple(n for n, own in layers if hasattr(own, "base_layer"))
                options = dataclasses.replace(self._options, freeze=frozen)
                skeleton = adapt(whole, options, vocabulary, untrained, is_for_export=True)
        self.model = TrainedModel(self._options, skeleton, self._names, self._moves)

    def rehearse(self, stops: Sequence[int]) -> None:
        """Do all that needs no weights, so that what would stop the export stops the run before it trains."""
        try:
            with warnings.catch_warnings(action="ignore"):
                if not self.is_adapter:
                    self.model.try_merges()
        except (RuntimeError, ValueError, TypeError) as error:
            raise RecipeError(
                f"peft cannot merge this adapter ({brief(error):.200}); leave out --merge_lora"
            ) from error
        try:
            self.size()
            files = self._settings(stops, self._dtype, self.is_adapter)
            if self._options.uses_lora and not all(self._is_the_bases(*x) for x in files.items() if x[0] != _CONFIG):
                self._beside_checkpoints = self._settings(stops, None, is_adapter=True)
        except (RuntimeError, ValueError, TypeError) as error:
            raise RecipeError(
                f"the export would fail ({brief(error):.300}); correct the model's config or its tokenizer"
            ) from error

    def _is_the_bases(self, name: str, content: bytes) -> bool:
        return name in self.base.small and self.base.small[name].read_bytes() == content

    @property
    def _dtype(self) -> torch.dtype | None:
        """The export's dtype. `None` leaves each tensor in the dtype that the base has for it."""
        return DTYPES.get(self._options.save_dtype, torch.float32 if self.is_adapter else None)

    def size(self) -> int:
        """The bytes of the export's weights."""
        if self.is_adapter:
            trained = sum(weight.numel() for weight in self.model.adapted.parameters() if weight.requires_grad)
            return trained * (self._dtype or torch.float32).itemsize
        places = places_of(self.model, self._names, list(self._names.specs), self._dtype)
        return sum(place.spec.nbytes for place in places.values())

    def _settings(
        self, stops: Sequence[int], dtype: torch.dtype | None, is_adapter: bool, untied: bool = False
    ) -> dict[str, bytes]:
        """The config, the generation config and the tokenizer's files. An adapter has no config."""
        options, config = self._options, copy.deepcopy(self._config)
        text, (original, generation) = config.get_text_config(), self._generation()
        before, generation_before = self._base_config.to_dict(), generation.to_dict()
        tokenizer = stop_on(list(stops), generation, text, self._tokenizer) if stops else self._tokenizer
        files = {_GENERATION: with_changes(original, generation_before, generation.to_dict())}
        if not is_adapter:
            text.vocab_size = self.model.adapted.config.get_text_config().vocab_size
            vars(config).pop("quantization_config", None)
            if untied:
                config.tie_word_embeddings = text.tie_word_embeddings = False
            if not options.model_name_or_path:
                config.architectures, dtype = [type(self._names.model).__name__], dtype or torch.float32
            for part in (config, *(getattr(config, name) for name in config.sub_configs)) if dtype else ():
                if part is config or getattr(part, "dtype", None):
                    part.dtype = dtype
            file = self.base.config_file
            original = file.read_bytes() if file else self._base_config.to_json_string().encode()
            files[_CONFIG] = with_changes(original, before, config.to_dict())
        if (key := (is_adapter, *stops)) not in self._tokenizers:
            code = {name: path.read_bytes() for name, path in self._carried().items() if matches(name, ["*.py"])}
            self._tokenizers[key] = tokenizer_files(options, tokenizer, files | code)
        return self._tokenizers[key] | files

    def _generation(self) -> tuple[bytes, GenerationConfig]:
        options = self._options
        for source in filter(None, [options.adapter, options.model_name_or_path]):
            if path := find(options, source, _GENERATION):
                # transformers takes the settings from the model's config if the file is no JSON.
                with loading("generation config", source, f"its {_GENERATION}"), contextlib.suppress(OSError):
                    return path.read_bytes(), GenerationConfig.from_pretrained(path.parent)
        generation = GenerationConfig.from_model_config(self._config)
        return generation.to_json_string().encode(), generation

    def _carried(self) -> dict[str, Path]:
        """The base's files that are copied as they are."""
        return {
            name: path
            for name, path in self.base.small.items()
            if not matches(name, (*MODEL_FILES, *TOKENIZER_FILES))
            and (not self.is_adapter or matches(name, _PROCESSOR))
        }

    def write_adapter(self, weights: Weights, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        self.model.take(weights)
        tensors = self.model.adapter_tensors()
        places = {key: Stored(ADAPTER_WEIGHTS, spec_of(tensor.shape, dtype)) for key, tensor in tensors.items()}
        tensor_files.write(
            folder, places, ((key, rounded(key, x, dtype, is_trained=False)) for key, x in tensors.items())
        )
        self.model.adapter_config.save_pretrained(folder)

    def write_changed_settings(self, folder: Path) -> None:
        """Write what a checkpoint's adapter needs beside it. It was made beforehand, as the base may be gone by now."""
        _write_files(folder, self._beside_checkpoints)

    @contextlib.contextmanager
    def staged(self, weights: Weights, folder: Path, stops: Sequence[int]) -> Iterator[Path]:
        """Write the export to a hidden folder, and give that. After the block, it replaces what `folder` held."""
        staging = folder / ".export"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            self.base.refuse_changes()
            try:
                self._write(weights, staging, stops, self._dtype)
            except TooLarge as error:
                warnings.warn(f"{error} is too large for 16 bits, so all weights are saved in fp32", stacklevel=1)
                self._write(weights, staging, stops, torch.float32)
            self.base.refuse_changes()
            yield staging
            has_task = not self.is_adapter or self.model.adapter_config.task_type is not None
            card = model_card(self._options, self.repository or folder, self.is_adapter, has_task, self.results)
            _write_files(staging, {"README.md": card, OPTIONS: options_file(self._options)})
            self._exported = sorted(x.relative_to(staging).as_posix() for x in staging.rglob("*") if x.is_file())
            _move_in(staging, folder, self._carried())
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def write_again(self, staging: Path, by_chance: bool) -> None:
        """Replace the weights of a staged model with another rounding of them."""
        write_weights(self.model, staging, self._dtype, self.base.index, by_chance)
        self.base.refuse_changes()

    def _write(self, weights: Weights, folder: Path, stops: Sequence[int], dtype: torch.dtype | None) -> None:
        untied = False
        if self.is_adapter:
            self.write_adapter(weights, folder, dtype or torch.float32)
        else:
            self.model.take(weights)
            untied = write_weights(self.model, folder, dtype, self.base.index, by_chance=False)
        for name, path in self._carried().items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        _write_files(folder, self._settings(stops, dtype, self.is_adapter, untied))
        sizes = Counter[torch.dtype]()
        for place in self._names.stored.values():
            sizes[place.spec.dtype] += place.spec.nbytes
        self.saved_dtype = dtype or sizes.most_common(1)[0][0]

    def describe(self) -> str:
        """What was written, in words."""
        options = self._options
        dtype = next((name for name, dtype in DTYPES.items() if dtype == self.saved_dtype), str(self.saved_dtype))
        if not options.merge_lora:
            return f"{'LoRA adapter' if options.uses_lora else 'model'} ({dtype})"
        if quantised.method_of(self._config):
            return f"merged model ({dtype}, merged into the dequantised weights)"
        return f"merged model ({dtype}{', merged into the original weights' * options.load_in_4bit})"


def _as_usually_saved(skeleton: PreTrainedModel, dtype: torch.dtype) -> WeightNames:
    weights = {name: spec_of(weight.shape, dtype) for name, weight in skeleton.named_parameters()}
    buffers = {name: x for name, x in skeleton.state_dict(keep_vars=True).items() if not isinstance(x, nn.Parameter)}
    specs = usual_keys(skeleton, weights | buffers)
    return WeightNames(skeleton, {key: Stored("model.safetensors", spec) for key, spec in specs.items()})


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _move_in(staging: Path, folder: Path, carried: Container[str]) -> None:
    """An earlier export's adapter, shards or special tokens would be loaded with this one. The user's files stay."""
    earlier = [path for name in MODEL_FILES for path in folder.glob(name)]
    for stale in {*earlier, *(path for name in TOKENIZER_FILES for path in folder.glob(name) if earlier)}:
        stale.unlink()
    for path in sorted(filter(Path.is_file, staging.rglob("*"))):
        target = folder / (name := path.relative_to(staging).as_posix())
        is_users = name in ("README.md", OPTIONS) and target.exists() and MARK.encode() not in target.read_bytes()
        if not (is_users or (name in carried and target.exists() and not earlier)):
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
