"""What a chat template's labels must be, worked out with transformers alone. Nothing here imports accel_ext."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

from tests.data.support import make_tokenizer

# Found without importing TRL, which is slow.
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
EVERY_TEMPLATE = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))

# The tokens on which each family stops: after a plain reply, and after a tool call. The first match counts.
_ENDS = [
    ("cohere", "<|END_OF_TURN_TOKEN|>", None),
    ("deepseek", "<\uff5cend▁of▁sentence\uff5c>", None),
    ("gemma4_v[26]$", "<turn|>", None),
    ("gemma4|diffusion_gemma", "<turn|>", "<|tool_response>"),
    ("gemma", "<end_of_turn>", None),
    ("glm", "<|user|>", "<|observation|>"),
    ("gptoss", "<|return|>", "<|call|>"),
    ("idefics|smolvlm", "<end_of_utterance>", None),
    ("inkling", "<|content_model_end_sampling|>", None),
    ("laguna", "</assistant>", None),
    ("olmo3_instruct.*training|lfm2|nemotron|phi4(_training)?$|qwen|smollm", "<|im_end|>", None),
    ("llama", "<|eot_id|>", None),
    ("llava", "</s>", None),
    ("mistral|olmo", "<|eos|>", None),
    ("muse", "<|eot|>", None),
    ("phi", "<|end|>", None),
]


def ends_of(name):
    """The token that ends a plain reply and the one that ends a tool call, or None for a family not listed."""
    return next(((plain, call or plain) for family, plain, call in _ENDS if re.match(family, name)), None)


def tokenizer_for(name):
    """A small tokenizer with TRL's template `name`, in which all that the template spells like a tag is special."""
    source = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = make_tokenizer(source)
    tags = {"<bos>", *re.findall(r"<[^\s<>'{}+~]{1,40}>|\[/?[A-Z_]+\]", source)}
    tokenizer.add_tokens(sorted(tags), special_tokens=True)
    tokenizer.bos_token = "<bos>"
    return tokenizer


def ids(stored):
    return [~token if token < 0 else token for token in map(int, stored)]


def replies_in(tokenizer, examples):
    """For each run of labels: the text before it, and its own."""
    found = []
    for stored in examples:
        at = 0
        for is_label, run in itertools.groupby(stored, key=lambda token: token >= 0):
            tokens = ids(run)
            if is_label:
                found.append((tokenizer.decode(ids(stored[:at])), tokenizer.decode(tokens)))
            at += len(tokens)
    return found


def forms_of(messages):
    """The same messages in each form that a server might hand to a template."""
    as_texts = (False, True) if any("tool_calls" in message for message in messages) else (False,)
    empties = ("",) if all(message["content"] for message in messages) else (None, "")
    for as_parts, as_text, empty in itertools.product((False, True), as_texts, empties):
        copies = json.loads(json.dumps(messages))
        for message in copies:
            message["content"] = message["content"] or empty
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"] or ""}]
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning"] = message["reasoning_content"]
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        yield copies


def renderings(tokenizer, record, count, prompt):
    """What the template makes of the first `count` messages, in each form that it does not refuse."""
    variables = {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
    for messages in forms_of(record["messages"][:count]):
        try:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, tokenize=False, **variables)
        except Exception:
            continue
        if "'type': 'text'" not in text:
            yield text


def words_of(message):
    """The made-up words of a message. The conversations of the tests use each in one message only."""
    said = [message["content"], message.get("reasoning_content")]
    said += [call["function"] for call in message.get("tool_calls", ())]
    return set(re.findall(r"[A-Z][a-z]+\d", json.dumps(said).replace("\\n", " ")))


def marked_by_transformers(tokenizer, record, text):
    """The mask that `{% generation %}` gives, if the template renders the whole record as `text`."""
    variables = {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
    for messages in forms_of(record["messages"]):
        try:
            marked = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **variables)
        except Exception:
            continue
        if tokenizer.decode(marked["input_ids"]) == text:
            return marked["assistant_masks"]
    return None
