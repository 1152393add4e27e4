"""The folder of the model that a run starts from: which files it has, and whether they stay as they were."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import cached_file

from accel_ext.checkpoint.folders import checksum
from accel_ext.finetune.config.adapter_files import revision_of
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError
from accel_ext.finetune.files.file_names import COMPLETIONS, METRICS, OPTIONS, PLOT, RESULTS, TOKENIZER_FILES
from accel_ext.finetune.files.tensor_files import Stored, spec_of, stored_in
from accel_ext.finetune.files.weight_names import WeightNames
from accel_ext.finetune.load_errors import loading
from accel_ext.finetune.model import quantised
from accel_ext.precision.policy import name_some

from .dequantise import dequantised

INDEX = "model.safetensors.index.json"
_ENTRIES = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# A copy of the weights in another format would be the untrained model, and some programs would load it first.
_WEIGHTS = (
    *("model*.safetensors", "adapter_*", "consolidated*", "*.index*.json", "*.bin", "*.pt", "*.pth", "*.ckpt*"),
    *("*.gguf", "*.onnx*", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.npz", "*.nemo", "*.pkl"),
)
_ABOUT_THE_BASE = (
    ".*",
    "*.pyc",
    "README.md",
    OPTIONS,
    COMPLETIONS,
    METRICS,
    PLOT,
    RESULTS,
    "*_results.json",
    "trainer_state.json",
)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def find(options: Options, source: str, *names: str) -> Path | None:
    """The first of these files that a folder or a Hub repository has."""
    for name in names:
        with contextlib.suppress(OSError):
            if path := cached_file(source, name, revision=revision_of(options, source)):
                return Path(path)
    return None


def small_files(folder: Path) -> dict[str, Path]:
    """All that a model's folder holds beside its weights and the records of its own training, by relative path."""

    def files_in(place: Path) -> list[Path]:
        return [path for path in place.glob("*") if path.is_file() and not matches(path.name, _ABOUT_THE_BASE)]

    found = [path for path in files_in(folder) if not matches(path.name, _WEIGHTS)]
    for inner in map(files_in, folder.glob("[!.]*/")):
        found += [] if any(matches(path.name, (*_WEIGHTS, "*.safetensors")) for path in inner) else inner
    return {path.relative_to(folder).as_posix(): path for path in sorted(found)}


def weight_files(options: Options, source: str, config: PreTrainedConfig) -> tuple[Path | None, list[Path]]:
    """The index, if there is one, and the files that transformers would load."""
    named = getattr(config, "transformers_weights", None)
    if (entry := find(options, source, *([named] if named else _ENTRIES))) is None or entry.suffix != ".json":
        return None, [entry] if entry else []
    shards = sorted(set(json.loads(entry.read_bytes()).get("weight_map", {}).values()))
    return entry, [Path(cached_file(source, shard, revision=revision_of(options, source))) for shard in shards]


class BaseFiles:
    """The files of `--model_name_or_path`. A run from scratch has none but its config."""

    def __init__(self, options: Options, config: PreTrainedConfig) -> None:
        self._options, self._config, name = options, config, options.model_name_or_path
        source = options.config_name or name
        self.config_file: Path | None = None
        if source:
            self.config_file = Path(source) if Path(source).is_file() else find(options, source, "config.json")
        self.index: Path | None = None
        self.small: dict[str, Path] = {}
        self._weights: list[Path] = []
        self._seen: dict[Path, tuple[object, dict[str, int]]] = {}
        self.stored: dict[str, Stored] = {}
        if name is None:
            if self.config_file and getattr(config, "auto_map", None):  # It comes with the model's code.
                self.small = {path.name: path for path in self.config_file.parent.glob("*.py")}
            return
        with loading("model", name, "--model_name_or_path"):
            is_local = Path(name).is_dir()
            if not (is_local or options.dry_run):
                with contextlib.suppress(OSError):  # Offline, the cache has what it has.
                    ignored = [*_WEIGHTS, "*/*"]
                    huggingface_hub.snapshot_download(
                        name, revision=revision_of(options, name), ignore_patterns=ignored
                    )
            if found := Path(name, "config.json") if is_local else find(options, name, "config.json"):
                self.small = small_files(found.parent)
            if not is_local and options.dry_run:
                self.stored = self._on_the_hub(name)
                return
            self.index, self._weights = weight_files(options, name, config)
            if not (self._weights or options.dry_run):
                raise OSError(f"it has neither {' nor '.join(_ENTRIES[::2])}, whole or in shards")
            self.stored = stored_in(self._weights)
        self.small = {name: path for name, path in self.small.items() if path not in (self.index, *self._weights)}

    def _on_the_hub(self, name: str) -> dict[str, Stored]:
        """Read the weights' headers from the Hub, for a dry run, which downloads no weights."""
        with contextlib.suppress(Exception):  # They are in another format, or the Hub cannot be reached.
            if not quantised.method_of(self._config):  # whose true shapes are in tensors of their own
                files = huggingface_hub.get_safetensors_metadata(name, revision=revision_of(self._options, name))
                return {
                    key: Stored(file, spec_of(tensor.shape, str_to_torch_dtype[tensor.dtype]))
                    for file, header in files.files_metadata.items()
                    for key, tensor in header.tensors.items()
                }
        return {}

    def names_for(self, skeleton: PreTrainedModel) -> WeightNames:
        """The stored tensors as the weights of this skeleton. Quantised ones are read dequantised."""
        with loading("model", str(self._options.model_name_or_path), "--model_name_or_path"):
            return WeightNames(skeleton, dequantised(self.stored, self._config, skeleton))

    def _watched(self) -> Iterator[Path]:
        yield from (*self._weights, *filter(None, [self.index, self.config_file]))
        yield from (path for name, path in self.small.items() if matches(name, (*TOKENIZER_FILES, "*_config.json")))

    def remember(self) -> str:
        """Note the files as they are now, and return a checksum of the weights."""
        self._seen = {path: (_stamp(path), checksum(path)) for path in self._watched()}
        return f"{zlib.crc32(json.dumps([self._seen[path][1] for path in self._weights]).encode()):08x}"

    def refuse_changes(self) -> None:
        """A file that was only touched, or replaced by a copy of itself, has not changed."""
        for path, (stamp, content) in self._seen.items():
            if not path.is_file() or (_stamp(path) != stamp and checksum(path) != content):
                raise RecipeError(f"{path} has changed since the run began; put the original back")


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def refuse_gaps(names: WeightNames, source: str) -> None:
    """Refuse a base that lacks a weight. transformers would draw it at random, and say so only in its log."""
    weights = {name: (weight, names.spec(name)) for name, weight in names.model.named_parameters()}
    if missing := [name for name, (_, spec) in weights.items() if spec is None]:
        unused = f", and have {name_some(keys)}, which it does not use" if (keys := names.unused_keys()) else ""
        raise RecipeError(
            f"{source}: its files lack {len(missing)} of the model's {len(weights)} weights ({name_some(missing)})"
            f"{unused}; save it again from the plain model, with any adapter merged and no wrapper around it"
        )
    for name, (weight, spec) in weights.items():
        if spec is not None and spec.shape != weight.shape:
            raise RecipeError(
                f"{source}: its files have {name} as {list(spec.shape)}, and its config makes it {list(weight.shape)}; "
                "correct the config"
            )
