"""The names of the files in a run's folder."""

RESULTS = "all_results.json"  # Written last: it marks a finished run.
METRICS = "metrics.jsonl"
OPTIONS = "options.yaml"
MARK = "Written by accel_ext. A later export to this folder replaces this file, unless you remove this line."
COMPLETIONS = "completions.jsonl"
PLOT = "loss.png"
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "model*.safetensors",
    "model.safetensors.index.json",
)
TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "*.tiktoken", "tiktoken.model", "spiece.model", "sentencepiece*.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "tokenization_*.py"),
)
