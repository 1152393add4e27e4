"""The export's README.md: what it is, and how to load it so that it stops."""

from pathlib import Path

from accel_ext.finetune.config.options import Options

MARK = "<!-- Written by accel_ext. A later export to this folder replaces this file, unless you remove this line. -->"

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


def model_card(options: Options, folder: Path, is_adapter: bool, has_task: bool) -> bytes:
    """Return the card's text. With no task, an adapter is loaded on the class that its config names."""
    base = options.model_name_or_path
    facts = [f"library_name: {'peft' if is_adapter else 'transformers'}", "pipeline_tag: text-generation"]
    facts += [f"base_model: {base}"] if base and not Path(base).exists() else []  # The Hub refuses a local path.
    what = "A model trained from scratch" if base is None else f"A fine-tuned `{base}`"
    what = f"A LoRA adapter for `{base}`" if is_adapter else what
    code = (_ADAPTER if is_adapter else _MODEL).format(
        path=str(folder), task="ForCausalLM" * has_task, code=", trust_remote_code=True" * options.trust_remote_code
    )
    lines = ["---", *facts, "---", MARK, "", f"# {folder.absolute().name}", ""]
    lines += [
        f"{what}, made with accel_ext's `{options.recipe}` recipe. Load it like this:",
        "",
        f"```python\n{code}```",
    ]
    return "\n".join([*lines, ""]).encode()
