"""Load a tokenizer in the form that labelling needs: with offsets, and with a Jinja chat template."""

from typing import Any

import transformers


def read_pretrained(name: str, **arguments: Any) -> Any:
    """`AutoTokenizer.from_pretrained`, but never mistral-common's tokenizer, which has neither."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **arguments)
    file = str(tokenizer.init_kwargs.get("vocab_file"))
    if tokenizer.eos_token is None and file.endswith("tekken.json"):  # No other file names its special tokens.
        from transformers.integrations.mistral import convert_tekken_tokenizer

        return convert_tekken_tokenizer(file)
    return tokenizer
