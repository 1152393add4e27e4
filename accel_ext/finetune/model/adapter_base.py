"""Whether a model is the one that an adapter was trained on. Shapes cannot tell a model from its own fine-tune."""

import re
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from accel_ext.finetune.config.adapter_files import read_config
from accel_ext.finetune.config.options import Options
from accel_ext.finetune.errors import RecipeError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_COPY_SUFFIX = re.compile(r"([-_](unsloth|bnb|[48]bit|nf4|bf16|fp16|hf))+$")
_SAMPLED = 256  # values of each weight


def _folder(name: str, revision: str | None = None) -> Path | None:
    """Where the model's files are on this machine. Nothing is downloaded."""
    if Path(name).is_dir():
        return Path(name).resolve()
    cached = try_to_load_from_cache(name, "config.json", revision=revision) if _HUB_NAME.fullmatch(name) else None
    return Path(cached).parent if isinstance(cached, str) else None


def _samples(folder: Path | None) -> dict[str, torch.Tensor]:
    """The start of the first row of each weight that is not quantised."""
    samples = {}
    try:
        for path in folder.glob("model*.safetensors") if folder else ():
            with safe_open(path, "pt") as file, torch.device("cpu"):
                names = set(file.keys())
                for name in (name for name in names if f"{name}.absmax" not in names):
                    weight = file.get_slice(name)
                    if weight.get_dtype() in ("F32", "F16", "BF16") and name.endswith(("weight", "bias", "proj")):
                        samples[name] = (weight[0] if len(weight.get_shape()) > 1 else weight[:]).flatten()[:_SAMPLED]
    except (OSError, SafetensorError):  # An old copy that is damaged says nothing about the model that was given.
        return {}
    return samples


def _differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two weights differ by more than rounding.

    A copy in another dtype is the same model. Even a float32 file may hold weights that were once rounded.
    """
    if one.shape != other.shape:
        return True
    roundings = (torch.bfloat16, torch.float16)
    return not any(torch.equal(one.to(dtype), other.to(dtype)) for dtype in roundings) and not (
        one.dtype != other.dtype and torch.allclose(one.float(), other.float(), rtol=2**-7, atol=1e-7)
    )


def _stem(name: str) -> str:
    """Reduce a model's name to what its copies share.

    Mirrors and quantised copies keep a model's name, under another owner and with a suffix.
    """
    return _COPY_SUFFIX.sub("", name.rstrip("/").rpartition("/")[2].lower()).removeprefix("meta-")


def check_base(options: Options) -> str | None:
    """Raise if the adapter was made for another model. Returns a caution if that cannot be found out."""
    config, given = read_config(str(options.adapter)), str(options.model_name_or_path)
    named = config.base_model_name_or_path
    if not named or named == given:
        return None
    folders = _folder(named, config.revision), _folder(given)
    if folders[0] is not None and folders[0] == folders[1]:
        return None
    theirs, ours = map(_samples, folders)
    if shared := sorted(theirs.keys() & ours.keys()):
        reason = next((f"{name} differs" for name in shared if _differ(theirs[name], ours[name])), None)
    elif _stem(named) == _stem(given):
        reason = None
    elif all(_HUB_NAME.fullmatch(name) for name in (named, given)):
        reason = "if they are the same, change base_model_name_or_path in adapter_config.json"
    else:
        return (
            f"the adapter was trained on {named}, whose weights are not here to compare with those of {given}; "
            "the shapes fit, so check that the held-out loss before training is what you expect"
        )
    if reason:
        raise RecipeError(
            f"{options.adapter}: was made for another model, {named}, and not for {given} ({reason}); "
            "leave out --model_name_or_path to use the adapter's own base"
        )
    return None
