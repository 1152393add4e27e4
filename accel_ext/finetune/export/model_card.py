"""The export's README.md: what it is, what it learned from, how well it did, and how to load it so that it stops."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from huggingface_hub import ModelCardData

from accel_ext.finetune.config.options import Options
from accel_ext.finetune.files.file_names import MARK, OPTIONS

_MODEL = """from transformers import AutoModelForCausalLM, AutoTokenizer

path = {path!r}
tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoModelForCausalLM.from_pretrained(path{code})
"""
_ADAPTER = """from peft import AutoPeftModel{task}
from transformers import AutoTokenizer, GenerationConfig

path = {path!r}
tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoPeftModel{task}.from_pretrained(path{code})
# peft takes the base's generation config. This one has the tokens on which the adapter was trained to stop.
model.generation_config = model.get_base_model().generation_config = GenerationConfig.from_pretrained(path)
"""


def _as_text(text: str) -> str:
    """A code span, inside which nothing is Markdown or HTML."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _on_the_hub(name: str | None) -> str | None:
    return name if name and not Path(name).expanduser().exists() else None


def _named(name: str) -> str:
    return _as_text(_on_the_hub(name) or Path(name).name)


def _data(options: Options) -> Iterator[str]:
    for index, name in enumerate(options.train_file):
        weight = f", with a weight of {options.train_weights[index]:g}" if options.train_weights else ""
        yield f"- {_as_text(Path(name).name)}{weight}"
    if options.dataset_name:
        parts = filter(None, [options.dataset_config_name, options.dataset_train_split])
        yield f"- {', '.join([_named(options.dataset_name), *map(_as_text, parts)])}"


def model_card(
    options: Options, place: Path | str, is_adapter: bool, has_task: bool, results: Mapping[str, tuple[float, float]]
) -> bytes:
    """Return the card's text.

    `place` is the export's folder or repository, and `results` has each score before and after training. With no task,
    an adapter is loaded on the class that its config names.
    """
    base, dataset = options.model_name_or_path, _on_the_hub(options.dataset_name)
    facts = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        base_model=_on_the_hub(base),
        datasets=dataset and [dataset],
        tags=["accel_ext", options.recipe, *["lora"] * is_adapter],
    )
    what = (
        f"{'A LoRA adapter for' if is_adapter else 'A fine-tuned'} {_named(base)}"
        if base
        else "A model trained from scratch"
    )
    code = (_ADAPTER if is_adapter else _MODEL).format(
        path=os.path.relpath(place) if isinstance(place, Path) else place,
        task="ForCausalLM" * has_task,
        code=", trust_remote_code=True" * options.trust_remote_code,
    )
    parts = [
        f"---\n{facts.to_yaml()}\n---\n<!-- {MARK} -->",
        f"# {_as_text(options.run_name or Path(place).absolute().name)}",
        f"{what}, made with accel_ext's `{options.recipe}` recipe.",
        f"`--config {OPTIONS}` repeats the run. Load it like this:",
        f"```python\n{code}```",
    ]
    parts += ["## Training data", "\n".join(data)] if (data := list(_data(options))) else []
    rows = [f"| `{name}` | {before:.4f} | {after:.4f} |" for name, (before, after) in results.items()]
    parts += ["## Results", "\n".join(["| score | before | after |", "|---|---|---|", *rows])] if rows else []
    return ("\n\n".join(parts) + "\n").encode()
