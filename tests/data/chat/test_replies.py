"""What a template does to a reply, and text that is rendered already. test_templates.py tries every template."""

import random
import time

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from accel_ext.data import DataError, Encoder, Files, stop_tokens
from accel_ext.data.chat.labelling import Labeller
from tests.data.oracle import ids, replies_in, tokenizer_for
from tests.data.support import (
    CHAT_CASES,
    CHATML,
    CLEAN_ROWS,
    exchange,
    make_tokenizer,
    read_jsonl,
    trained,
    write_jsonl,
)

REASONING, INLINE, TOOL_CALL = (
    read_jsonl(CHAT_CASES / f"{name}.jsonl")[0] for name in ("reasoning", "think-inline", "tool-calls")
)
WHY = exchange("Why?", "So.")
PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }} the\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture
def replies(tally, tmp_path):
    """For each reply of a record: the text before its labels, and its labels."""

    def replies(tokenizer, record, block_size=4096):
        source = Files([str(write_jsonl(tmp_path / "chat.jsonl", [record]))])
        return replies_in(tokenizer, list(Encoder(tokenizer, block_size).encode(source, tally)))

    return replies


def test_a_conversation_is_split_where_the_template_drops_earlier_reasoning(replies, tally):
    first = "<|im_start|>user\nDouble 3.<|im_end|>\n<|im_start|>assistant\n"
    second = first + "6<|im_end|>\n<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n"
    assert replies(tokenizer_for("qwen3"), REASONING) == [
        (first, "<think>\n3 and 3 make 6.\n</think>\n\n6<|im_end|>"),
        (second, "<think>\n6 and 6 make 12.\n</think>\n\n12<|im_end|>"),
    ]
    assert (tally.documents, tally.counts) == (1, {"split": 1})


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", "part", "inline"])
@pytest.mark.parametrize("template", ["qwen3", "deepseek_r1_distill"])
def test_reasoning_is_trained_wherever_the_data_keeps_it(template, key, replies):
    parts = [{"type": "thinking", "thinking": "3 and 3 make 6."}, {"type": "text", "text": "6"}]
    reply = {"part": {"content": parts}, "inline": INLINE["messages"][1]}.get(key, {key: "3 and 3 make 6."})
    record = {"messages": [INLINE["messages"][0], {"role": "assistant", "content": "6"} | reply]}
    ((before, labels),) = replies(tokenizer_for(template), record)
    assert (before + labels).count("<think>") == 1 and "<think>\n3 and 3 make 6.\n</think>\n\n6<" in before + labels
    assert "3 and 3" in labels


def test_a_reply_with_no_reasoning_closes_the_block_that_its_prompt_opened(replies, tally):
    ((before, labels),) = replies(tokenizer_for("deepseek_r1_distill"), WHY)
    assert before.endswith("<think>\n") and labels.startswith("\n</think>\n\nSo.<")
    assert tally.counts == {"no_reasoning": 1}


def test_a_reply_that_only_mentions_a_tag_is_not_cut(replies):
    text = "Write <think> first and </think> last."
    qwen = make_tokenizer(tokenizer_for("qwen3").chat_template.replace("im_", ""))
    assert replies(qwen, exchange("How?", text))[0][1] == f"<think>\n\n</think>\n\n{text}<|end|>"


@pytest.mark.parametrize(
    ("template", "record", "words"),
    [
        ("smollm2", TOOL_CALL, "drops tool calls"),
        ("smollm2", REASONING, "drops the reasoning"),
        ("qwen3_5_nothink", REASONING, "unless enable_thinking is set"),
    ],
)
def test_a_template_that_would_lose_a_piece_is_refused(template, record, words, replies):
    with pytest.raises(DataError, match=f"line 1: the chat template .*{words}"):
        replies(tokenizer_for(template), record)


def test_a_dropped_piece_is_noticed_even_if_another_piece_has_its_words(replies, tokenizer):
    record = exchange("Double 3.", "6")
    record["messages"][1]["reasoning_content"] = "6"
    with pytest.raises(DataError, match="drops the reasoning"):
        replies(tokenizer, record)
    question, call = TOOL_CALL["messages"][:2]
    with pytest.raises(DataError, match="all but one of a message's tool calls"):
        replies(tokenizer_for("gptoss"), {"messages": [question, call | {"tool_calls": 2 * call["tool_calls"]}]})


def test_a_template_that_ends_the_turn_between_tool_calls_is_refused(replies):
    question, call = TOOL_CALL["messages"][:2]
    record = {"messages": [question, call | {"tool_calls": 3 * call["tool_calls"]}]}
    with pytest.raises(DataError, match="in the middle of this reply"):
        replies(tokenizer_for("deepseek_r1_distill_training"), record)


def test_a_prompt_that_disagrees_with_the_reply_is_refused(replies):
    with pytest.raises(DataError, match="another prompt than it is served with"):
        replies(make_tokenizer(CHATML.replace("<|start|>assistant", "<|start|>model")), WHY)


def test_a_template_that_moves_the_system_message_to_the_last_question(replies):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}<|start|>{{ messages[0].content if loop.last }}"
        "{{ m.content }}:{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief. "}, *exchange("a", "b", "c", "d")["messages"]]
    assert replies(make_tokenizer(template), {"messages": messages}) == [
        ("<|start|>Be brief. a:", "b<|end|>"),
        ("<|start|>a:b<|end|><|start|>Be brief. c:", "d<|end|>"),
    ]


def test_context_that_the_template_drops_is_told(replies, tally):
    tokenizer = make_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    replies(tokenizer, WHY | {"system": "Keep it short.", "tools": TOOL_CALL["tools"]})
    (remark,) = tally.remarks()
    assert "drops the list of tools, a system message" in remark and "line 1" in remark


def test_an_opening_reply_is_trained_if_the_template_has_a_prompt_for_it(replies, tokenizer, tally):
    record = {"messages": [{"role": "assistant", "content": "Hello."}, *WHY["messages"]]}
    assert [labels for _, labels in replies(tokenizer, record)] == ["Hello.<|end|>", "So.<|end|>"]
    tokenizer.chat_template = "{{ messages[0].role[:0] }}" + CHATML
    assert [labels for _, labels in replies(tokenizer, record)] == ["So.<|end|>"]
    assert tally.counts == {"unprompted": 1}


@pytest.mark.parametrize("template", ["qwen3", "glm4moe", "gptoss", "gemma4_v10", "olmo3_instruct", "phi3"])
def test_any_short_text_is_its_own_label_after_its_own_prompt(template, replies):
    tokenizer, rng = tokenizer_for(template), random.Random(template)
    words = ["e", "|", "end", "user", "assistant", "<", ">", "\n", " ", "é", "{{", '"']
    turns = ["".join(rng.choices(words, k=rng.randrange(4))).strip() or "n" for _ in range(24)]
    messages, stop = exchange(*turns)["messages"], tokenizer.decode(stop_tokens(tokenizer, None)[0])
    for index, (before, labels) in zip(range(1, 24, 2), replies(tokenizer, {"messages": messages}), strict=True):
        assert before == tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, tokenize=False)
        assert labels.endswith(turns[index] + stop) and labels.count(stop) == 1


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
def test_two_hundred_turns_take_seconds_and_those_beyond_the_block_are_told(template, replies, tally):
    record, started = exchange(*(f"Turn {number}." for number in range(200))), time.process_time()
    assert len(replies(tokenizer_for(template), record, block_size=100_000)) == 100
    assert time.process_time() - started < 10 and "truncated" not in tally.counts
    assert 1 < len(replies(tokenizer_for(template), record, block_size=256)) < 20
    assert tally.counts["truncated"] == 1


def sentencepiece_like(template):
    """It puts a space before every text, as Llama 2's does."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
    )
    bpe.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<|eos|>", "<|end|>"], show_progress=False)
    bpe.train_from_iterator([*CLEAN_ROWS, "Why?\nuser: assistant"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|eos|>", chat_template=template)


def with_trimmed_offsets(template):
    tokenizer = make_tokenizer(template)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


@pytest.mark.parametrize("make", [make_tokenizer, sentencepiece_like, with_trimmed_offsets])
def test_a_generation_prompt_that_ends_in_a_space_is_trained_as_it_is_served(make, encode, tally):
    tokenizer = make(CHATML.replace("<|start|>", "").replace("role }}\n", "role }}: ").replace("nt\n", "nt: "))
    record = exchange("Why?", "the clerk")
    served = tokenizer.apply_chat_template(record["messages"][:1], add_generation_prompt=True).input_ids
    stored = encode(record, tokenizer=tokenizer)
    assert stored[: len(served)] == [~token for token in served] and stored[len(served)] >= 0
    assert tokenizer.decode(ids(stored)) == tokenizer.apply_chat_template(record["messages"], tokenize=False)
    assert tally.counts == {"cut_border": 1}


def test_a_plain_prompt_that_ends_in_a_space_is_trained_as_it_is_served(encode, tokenizer, tally):
    tokenizer.chat_template = None
    stored = encode({"prompt": "Who wrote? ", "completion": "the clerk"})
    assert stored == [~token for token in tokenizer("Who wrote? ").input_ids] + tokenizer("the clerk<|eos|>").input_ids
    assert tally.counts == {"cut_border": 1}


@pytest.mark.parametrize("seed", range(6))
def test_a_long_example_is_tokenised_only_as_far_as_the_block_and_starts_the_same(seed, encode, tally, monkeypatch):
    rng, lengths, tokenize = random.Random(seed), [], Labeller._encode
    turns = [" ".join(rng.choices(CLEAN_ROWS[0].split(), k=rng.choice([2, 9, 3000]))) for _ in range(3)]
    record, size = exchange("Why?", *turns[:2], turns[2] * 2 + " and so on" * 3000), rng.randrange(40, 200)
    whole = encode(record, block_size=10**6)
    monkeypatch.setattr(Labeller, "_encode", lambda *call: lengths.append(len(call[1])) or tokenize(*call))
    stored = encode(record, block_size=size)  # It may end with its last reply, before the block does.
    assert stored == whole[: len(stored)] and max(whole[len(stored) : size], default=-1) < 0
    assert tally.counts == {"truncated": 1}
    encode(exchange("Why?", "So."), exchange(record["messages"][-1]["content"], "So."), block_size=size)
    assert tally.counts["long_prompt"] == 1 and max(lengths) < 5000


@pytest.fixture
def with_bos(tokenizer):
    """Its BOS starts the template's text too, and its EOS ends a turn."""
    tokenizer.add_special_tokens({"bos_token": "<|bos|>", "eos_token": "<|end|>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = "{{ bos_token }}" + CHATML
    return tokenizer


def test_rendered_text_has_one_bos_and_one_eos(with_bos, encode, tally):
    text = with_bos.apply_chat_template(WHY["messages"], tokenize=False)
    expected = with_bos.apply_chat_template(WHY["messages"]).input_ids
    for given in (text, text.removeprefix("<|bos|>")):
        assert encode({"text": given}, parse_special_tokens=True) == expected
    assert not tally.counts
    encode({"text": "plain"}, {"text": text})
    (remark,) = tally.remarks()
    assert "1 document" in remark and "<|start|>" in remark and "line 2" in remark and "--parse_special" in remark


@pytest.mark.parametrize("completion", ["So.", "So.<|end|>", "So.<|end|>\n"])
@pytest.mark.parametrize("bos", ["", "<|bos|>"])
def test_a_rendered_prompt_is_not_rendered_again(bos, completion, with_bos, encode, tally):
    row = {"prompt": f"{bos}<|start|>user\nWhy?<|end|>\n<|start|>assistant\n", "completion": completion}
    assert encode(row, parse_special_tokens=True) == encode(WHY)[:-1]  # All but the line break after the last turn.
    assert encode(row) == encode(WHY)[:-1] and tally.counts == {"rendered": 2}


def test_the_token_to_stop_on_can_be_named(encode, tally):
    tokenizer = make_tokenizer(PLAIN)
    assert stop_tokens(tokenizer, None) == [tokenizer.eos_token_id]
    assert trained(tokenizer, encode(WHY, tokenizer=tokenizer)) == [" So. the\n<|eos|>"]
    assert "--eos_token" in tally.remarks()[0]
    for token, labels in ((" the", " So. the"), ("<|end|>", " So. the\n<|end|>")):
        stored = encode(WHY, tokenizer=tokenizer, eos_token=token)
        assert trained(tokenizer, stored) == [labels]
        assert [token for token in stored if token >= 0][-1:] == stop_tokens(tokenizer, token)
    tokenizer.chat_template = None
    assert stop_tokens(tokenizer, "<|end|>") == encode({"text": "a"}, eos_token="<|end|>")[-1:]


def test_a_token_to_stop_on_need_not_be_flagged_as_special():
    tokenizer = make_tokenizer(PLAIN.replace(" the", "</turn>"))
    tokenizer.add_tokens(["</turn>"])
    assert tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer, None)) == ["</turn>"]


@pytest.mark.parametrize(("template", "token"), [(CHATML, "<|stop|>"), (CHATML, ""), ("{{ bos_token }}", None)])
def test_with_no_token_to_stop_on_the_error_names_the_flag(template, token):
    with pytest.raises(DataError, match="--eos_token"):
        stop_tokens(make_tokenizer(template), token)
