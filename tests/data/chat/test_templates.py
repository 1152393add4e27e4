"""Every chat template that TRL ships, against an oracle that knows nothing of how the labels are found."""

import re

import pytest

from accel_ext.data import DataError, Encoder, Files, stop_tokens
from accel_ext.data.tally import Tally
from tests.data import oracle
from tests.data.support import write_jsonl


def user(content):
    return {"role": "user", "content": content}


def assistant(content, reasoning=None, *calls):
    message = {"role": "assistant", "content": content}
    return message | ({"reasoning_content": reasoning} if reasoning else {}) | ({"tool_calls": calls} if calls else {})


def call(number):
    function = {"name": f"Tide{number}", "arguments": {"port": f"Brest{number}"}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number):
    return {"role": "tool", "name": f"Tide{number}", "tool_call_id": f"call0000{number}", "content": f"Output{number}"}


PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": f"Tide{number}", "description": "A tide.", "parameters": PARAMETERS}}
    for number in (1, 2)
]
ASK, AGAIN, LAST = (user(f"Question{number} here") for number in (1, 2, 3))
ANSWER, SECOND = assistant("Answer1 here"), assistant("Answer2 here")
INLINE = [assistant(f"<think>\nThought{number} here\n</think>\n\nAnswer{number} here") for number in (1, 2)]

CONVERSATIONS = {
    "plain": [ASK, ANSWER],
    "system": [{"role": "system", "content": "System1 here"}, ASK, ANSWER],
    "multi-turn": [ASK, ANSWER, AGAIN, SECOND, LAST, assistant("Answer3 here")],
    "reasoning": [ASK, assistant("Answer1 here", "Thought1 here"), AGAIN, assistant("Answer2 here", "Thought2 here")],
    "inline reasoning": [ASK, INLINE[0], AGAIN, INLINE[1]],
    "tool": [ASK, assistant(None, None, call(1)), result(1), ANSWER, AGAIN, SECOND],
    "two rounds of tools": [
        *(ASK, assistant(None, None, call(1)), result(1)),
        *(assistant(None, None, call(2)), result(2), ANSWER),
    ],
    "parallel tools": [ASK, assistant(None, None, call(1), call(2)), result(1), result(2), ANSWER],
    "tool with text": [ASK, assistant("Preface1 here", None, call(1)), result(1), ANSWER],
    "tool with reasoning": [ASK, assistant(None, "Thought1", call(1)), result(1), assistant("Answer1", "Thought2")],
}


def encode(encoder, record, folder):
    """The record's examples, or the error that refuses it."""
    try:
        return list(encoder.encode(Files([str(write_jsonl(folder / "chat.jsonl", [record]))]), Tally()))
    except DataError as error:
        return error


def indices_of_replies(record):
    return [index for index, message in enumerate(record["messages"]) if message["role"] == "assistant"]


def check_labels(name, tokenizer, record, examples):
    messages, found = record["messages"], oracle.replies_in(tokenizer, examples)
    every_word = set().union(*map(oracle.words_of, messages))
    for index, (before, labels) in zip(indices_of_replies(record), found, strict=True):
        assert before in oracle.renderings(tokenizer, record, index, prompt=True)
        assert {word for word in every_word if word in labels} == oracle.words_of(messages[index])
        assert '\\"' not in labels and "'port'" not in labels, "the arguments are not JSON"
        if ends := oracle.ends_of(name):
            end = ends["tool_calls" in messages[index]]
            assert labels.endswith(end) and labels.count(end) == 1
        turn = before.rpartition("Question")[2] + labels
        assert turn.rfind("<think>") <= turn.rfind("</think>") and not re.search(r"(</?think>)\s*\1", turn)

        # Where the template goes on from its own prompt and keeps all of the reply, the labels are its very text.
        wholes = [text for text in oracle.renderings(tokenizer, record, index + 1, False) if text.startswith(before)]
        rests = [text[len(before) :] for text in wholes]
        rests = [rest for rest in rests if all(word in rest for word in oracle.words_of(messages[index]))]
        if rests and messages[index] not in INLINE:
            assert any(rest.startswith(labels) or labels.startswith(rest) for rest in rests)


def check_second_opinion(name, tokenizer, record, examples):
    """Compare with transformers' own mask, if the template has markers and renders the record as it is trained on."""
    if len(examples) > 1 or not re.search(r"{%-?\s*generation", tokenizer.chat_template):
        return False
    stored = examples[0].tolist()
    mask = oracle.marked_by_transformers(tokenizer, record, tokenizer.decode(oracle.ids(stored)))
    if mask is None or len(mask) != len(stored):
        return False
    pairs = list(zip(stored, mask, strict=True))
    only_ours = tokenizer.decode([token for token, marked in pairs if token >= 0 and not marked])
    only_theirs = tokenizer.decode([~token for token, marked in pairs if token < 0 and marked])
    # After a tool's output this one's generation prompt has no header, so the model must write it.
    header = "<|turn>model" if name == "diffusion_gemma_training" else ""
    assert not only_ours.replace(header, "").strip()
    # Markers may also cover the end of the generation prompt, and what follows the token that ends the turn.
    assert not re.sub(r"<[^\s<>]+>|assistant|model|thought", "", only_theirs).strip()
    return True


def can_be_served(tokenizer, record):
    """Whether the template writes each whole reply after its own prompt. Refusing the record is then a fault."""

    def is_written(index):
        words = oracle.words_of(record["messages"][index])
        prompts = set(oracle.renderings(tokenizer, record, index, prompt=True))
        return any(
            whole.startswith(prompt) and all(word in whole[len(prompt) :] for word in words)
            for whole in oracle.renderings(tokenizer, record, index + 1, prompt=False)
            for prompt in prompts
        )

    return all(map(is_written, indices_of_replies(record)))


@pytest.mark.parametrize("name", oracle.EVERY_TEMPLATE)
def test_labels_are_what_the_model_must_generate(name, tmp_path, record_property):
    tokenizer = oracle.tokenizer_for(name)
    encoder = Encoder(tokenizer, 100_000, template_name=f"{name}.jinja")
    if ends := oracle.ends_of(name):
        assert tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer, None)) == list(dict.fromkeys(ends))
    for kind, messages in CONVERSATIONS.items():
        record = {"messages": messages} | ({"tools": TOOLS} if "tool" in kind else {})
        outcome, examples = "trained", encode(encoder, record, tmp_path)
        if switch := isinstance(examples, DataError) and re.search(r"unless (\w+) is set", str(examples)):
            record["chat_template_kwargs"] = {switch[1]: True}
            outcome, examples = "trained with the switch that the error names", encode(encoder, record, tmp_path)
        if isinstance(examples, DataError):
            assert re.search(rf"line 1: the chat template of {name}\.jinja .*; .*--chat_template", str(examples))
            assert kind not in ("plain", "multi-turn") and not can_be_served(tokenizer, record), examples
            record_property(kind, f"refused: {str(examples).partition('.jinja ')[2][:60]}")
            continue
        check_labels(name, tokenizer, record, examples)
        if check_second_opinion(name, tokenizer, record, examples):
            outcome += ", as marked"
        record_property(kind, outcome)
