import numpy as np
import pytest

from accel_ext.data import Encoder, Files, Splits
from accel_ext.data.tally import Tally
from tests.data.support import make_tokenizer, write_jsonl


@pytest.fixture
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def tally():
    return Tally()


@pytest.fixture
def read(tokenizer, tally):
    """The stored tokens of some files, end to end."""

    def read(*names, block_size=256, parse_special_tokens=False, eos_token=None, tokenizer=tokenizer, **options):
        encoder = Encoder(tokenizer, block_size, parse_special_tokens=parse_special_tokens, eos_token=eos_token)
        return np.concatenate(list(encoder.encode(Files([str(name) for name in names], **options), tally))).tolist()

    return read


@pytest.fixture
def encode(read, tmp_path):
    """The stored tokens of some records."""
    return lambda *records, **options: read(write_jsonl(tmp_path / "chat.jsonl", records), **options)


@pytest.fixture
def as_documents(tokenizer):
    """What the tokenizer itself makes of some documents, each followed by EOS."""
    return lambda texts: [token for text in texts for token in [*tokenizer(text).input_ids, tokenizer.eos_token_id]]


@pytest.fixture
def split(tokenizer, tmp_path):
    def split(train, validation=None, block_size=64, **options):
        def files(names):
            names = names if isinstance(names, list) else [names]
            return Files([str(name) for name in names])

        sources = [files(names) if names else None for names in (train, validation)]
        return Splits(*sources, Encoder(tokenizer, block_size), cache_dir=tmp_path / "cache", **options)

    return split
