"""Tokenizers that would not give labels that decode to the data."""

import base64
import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, MistralConfig, PreTrainedTokenizerFast

from accel_ext.data.chat.tokenizer import read_pretrained
from accel_ext.finetune.model.vocabulary import with_tokens
from tests.data.support import CHATML, exchange, make_tokenizer, trained

PIECES = {piece: index for index, piece in enumerate(["<unk>", "<s>", "</s>", *"▁\n.?:Wabehinorstuwy"])}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}{{ 'assistant:\n' * add_generation_prompt }}"
)


def legacy():
    return LlamaTokenizer(vocab=PIECES, merges=[], legacy=True, chat_template=TEMPLATE)


def with_a_normalizer():
    """The tokenizer.json of Llama 2 and of Mistral 7B."""
    inner = Tokenizer(models.BPE(PIECES, []))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=TEMPLATE)


def with_a_prefix_space():
    inner = Tokenizer.from_str(make_tokenizer().backend_tokenizer.to_str())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template=TEMPLATE, add_prefix_space=True
    )


@pytest.mark.parametrize("make", [legacy, with_a_normalizer, with_a_prefix_space])
def test_no_space_is_learned_after_an_added_token(make, encode, tmp_path):
    reply, tags = "<tag>now</tag>. <tag> or</tag>", ("<tag>", "</tag>")
    tokenizer = with_tokens(make(), tags)
    assert trained(tokenizer, encode(exchange("When?", reply), tokenizer=tokenizer)) == [reply + "</s>"]
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(reply).input_ids == tokenizer(reply).input_ids


@pytest.mark.parametrize("alone", [False, True])
def test_a_model_with_a_tekken_file_gives_labels(alone, encode, tmp_path):
    pytest.importorskip("mistral_common")
    vocab = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    config = {"pattern": r"\s?\S+|\s+", "default_vocab_size": 276, "default_num_special_tokens": 20, "version": "v3"}
    MistralConfig().save_pretrained(folder := tmp_path / "model")
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    if not alone:
        make_tokenizer(CHATML).save_pretrained(folder)
    assert type(AutoTokenizer.from_pretrained(folder)).__name__ == "MistralCommonBackend"
    tokenizer = read_pretrained(str(folder))
    stored = encode(exchange("Why?", "So."), tokenizer=tokenizer)
    assert trained(tokenizer, stored) == ["So.</s>" if alone else "So.<|end|>"]
