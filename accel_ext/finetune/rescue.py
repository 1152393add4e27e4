"""Keep the trained weights on disk when the export fails."""

import contextlib
import copy
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerBase

from .adapter_files import read_weights
from .errors import RecipeError, brief
from .options import Options
from .output import UNEXPORTED

if TYPE_CHECKING:
    from peft import PeftModel

Weights = dict[str, torch.Tensor]


def _write_adapter(weights: Weights, options: Options, skeleton: "PeftModel", place: Path) -> None:
    """This needs no base model, whose loading may be just what fails."""
    import peft

    state = peft.get_peft_model_state_dict(skeleton, skeleton.state_dict() | weights, save_embedding_layers=False)
    layers = tuple(f"base_model.model.{name}." for name, _ in skeleton.get_base_model().named_children())
    earlier = read_weights(options.adapter) if options.adapter else {}
    # The embeddings that an earlier adapter saved are frozen, so they are not among the trained weights.
    kept = {name: weight for name, weight in earlier.items() if ".lora_" not in name and name.startswith(layers)}
    state = kept | {name: weight for name, weight in state.items() if not weight.is_meta}
    save_file({name: weight.clone() for name, weight in state.items()}, place / "adapter_model.safetensors")
    config = copy.deepcopy(skeleton.active_peft_config)
    config.base_model_name_or_path = options.model_name_or_path
    config.save_pretrained(place)


@contextlib.contextmanager
def kept_on_failure(
    weights: Weights, options: Options, tokenizer: PreTrainedTokenizerBase, folder: Path, skeleton: "PeftModel | None"
) -> Iterator[None]:
    """An adapter is small, so it is written first: it then outlives even a process that is killed for its memory."""
    place, has_adapter = folder / UNEXPORTED, False
    shutil.rmtree(place, ignore_errors=True)
    if options.uses_lora and skeleton is not None:
        with contextlib.suppress(Exception):  # This precaution must not be what stops the export.
            place.mkdir()
            _write_adapter(weights, options, skeleton, place)
            tokenizer.save_pretrained(place)
            has_adapter = True
    try:
        yield
    except Exception as error:
        where = f"{place}, as an adapter for peft or --adapter" if has_adapter else _write_plainly(weights, place)
        kept = f"the trained weights are in {where}" if where else "the trained weights could not be written either"
        raise RecipeError(f"the export failed ({brief(error):.300}); {kept}") from error
    shutil.rmtree(place, ignore_errors=True)


def _write_plainly(weights: Weights, place: Path) -> str | None:
    """The run's own disk may be the full one."""
    shutil.rmtree(place, ignore_errors=True)
    for choose in (lambda: place, lambda: Path(tempfile.mkdtemp(prefix=f"{UNEXPORTED}-"))):
        with contextlib.suppress(OSError, SafetensorError):
            (path := choose() / "trained_weights.safetensors").parent.mkdir(exist_ok=True)
            save_file({name: weight.contiguous() for name, weight in weights.items()}, path)
            return f"{path}, for load_state_dict(..., strict=False)"
    return None
