"""Writes the table in docs/memory.md of what fits on which card. It counts on fake tensors, and needs no GPU.

python -m benchmarks.fits
"""

import re
from typing import Any

from accel_ext.causal_lm.plan.memory import USABLE_SHARE

from .memory_cases import LLAMA_8B, Case, llama_like
from .report import DOCS

GIB = 2**30
CARDS = (16, 24, 40, 80)
_TIED = {"tie_word_embeddings": True}
MODELS = {
    "Llama 3.2 1B": llama_like("llama", 128256, 2048, 8192, 16, 32, 8) | _TIED,
    "Llama 3.2 3B": llama_like("llama", 128256, 3072, 8192, 28, 24, 8) | _TIED,
    "Llama 3.1 8B": LLAMA_8B,
    "Qwen2.5 14B": llama_like("qwen2", 152064, 5120, 13824, 48, 40, 8),
    "Qwen2.5 32B": llama_like("qwen2", 152064, 5120, 27648, 64, 40, 8),
    "Llama 3.1 70B": llama_like("llama", 128256, 8192, 28672, 80, 64, 8),
}
WAYS: dict[str, dict[str, Any]] = {
    "all weights, fp32 masters": {},
    "compact masters": {"layout": "compact"},
    "compact masters, int8 moments": {"layout": "compact", "moments": "int8"},
    "LoRA": {"lora": True},
    "QLoRA": {"lora": True, "in_4bit": True},
}


def cell(size: int) -> str:
    card = next((card for card in CARDS if size <= USABLE_SHARE * card * GIB), None)
    return f"{f'**{card} GB**' if card else 'none'} ({size / GIB:.1f})"


def main() -> None:
    rows = [["shape", *WAYS], ["---"] * (1 + len(WAYS))]
    for name, shape in MODELS.items():
        rows.append([name, *(cell(Case(shape, **way).planned().total) for way in WAYS.values())])
        print(*rows[-1], sep=" | ", flush=True)
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page = DOCS / "memory.md"
    page.write_text(re.sub(r"(?<=<!-- fits -->\n).*(?=<!-- end of fits -->)", table, page.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
