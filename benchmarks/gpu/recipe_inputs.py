"""A config, a tokenizer and a text for the recipe, made with no network."""

from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import transformers

from ..workloads import Workload


def write(folder: Path, work: Workload) -> list[str]:
    """Returns the recipe's flags for training this workload's model from scratch, on Python's reference manual."""
    text, model = folder / "manual.txt", folder / "model"
    text.write_text("\n".join(topics.values()), encoding="utf-8")
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train([str(text)], vocab_size=1024, special_tokens=["<eos>"], show_progress=False)
    words = tokenizers.Tokenizer.from_str(pieces.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(model)
    work.config().save_pretrained(model)
    flags = {"config_name": model, "tokenizer_name": model, "train_file": text, "cache_dir": folder / "cache"}
    sizes = {"block_size": work.tokens, "per_device_train_batch_size": 4, "max_eval_samples": 16}
    return [word for name, value in (*flags.items(), *sizes.items()) for word in (f"--{name}", str(value))]
