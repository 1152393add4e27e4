"""Writes the tables in docs/memory.md of what fits on which card. It counts on fake tensors, and needs no GPU.

python -m benchmarks.fits
"""

import re
from typing import Any

from accel_ext.causal_lm import plan_memory
from accel_ext.causal_lm.plan.memory import USABLE_SHARE
from accel_ext.finetune import Options
from accel_ext.finetune.model.adapting import adapt
from accel_ext.finetune.model.experts import quantise_experts
from accel_ext.finetune.model.vocabulary import Vocabulary
from accel_ext.memory.savers import USUAL_TILE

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
_EXPERTS = llama_like("qwen3_moe", 151936, 2048, 6144, 48, 32, 4)
_EXPERTS |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# The shape, the tokens, the rank of QLoRA, and the numbers of cards.
LARGEST = {
    "Llama 3.1 8B, QLoRA of rank 16": (LLAMA_8B, 131_072, 16, (1,)),
    "Qwen3-30B-A3B, QLoRA of rank 4": (_EXPERTS, 2048, 4, (1,)),
    "Qwen3-30B-A3B, QLoRA of rank 16": (_EXPERTS, 2048, 16, (1,)),
    "Llama 3.1 70B, QLoRA of rank 16": (MODELS["Llama 3.1 70B"], 2048, 16, (2, 3)),
    "Llama 3.1 8B, all weights, compact masters, int8 moments": (LLAMA_8B, 4096, 0, (4,)),
}


def cell(size: int) -> str:
    card = next((card for card in CARDS if size <= USABLE_SHARE * card * GIB), None)
    return f"{f'**{card} GB**' if card else 'none'} ({size / GIB:.1f})"


def largest(shape: dict[str, Any], tokens: int, rank: int, cards: tuple[int, ...]) -> list[list[str]]:
    options = Options(lora_rank=rank, load_in_4bit=bool(rank))
    (whole,) = plan_memory(
        Case(shape).config(),
        batch_size=1,
        block_size=tokens,
        mixed_precision="bf16",
        adapt=lambda model: quantise_experts(adapt(model, options, Vocabulary()), options),
        load_in_4bit=bool(rank),
        moments="auto" if rank else "int8",
        layouts=["fp32" if rank else "compact"],
        checkpointing=[True],
        tile=USUAL_TILE,
        offload=True,
    ).rows
    rows = []
    for count in cards:
        row = whole.sharded(count, 24 * GIB)
        fits = "yes" if row.total <= USABLE_SHARE * 24 * GIB else "no"
        rows.append([f"{tokens:,}", str(count), f"{row.total / GIB:.1f}", f"{row.host / GIB:.1f}", fits])
    return rows


def write(section: str, header: list[str], rows: list[list[str]]) -> None:
    table = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
    print(table, flush=True)
    page, place = DOCS / "memory.md", f"(?<=<!-- {section} -->\n).*(?=<!-- end of {section} -->)"
    page.write_text(re.sub(place, table, page.read_text(), flags=re.DOTALL))


def main() -> None:
    rows = [[name, *(cell(Case(MODELS[name], **way).planned().total) for way in WAYS.values())] for name in MODELS]
    write("fits", ["shape", *WAYS], rows)
    rows = [[name, *row] for name, run in LARGEST.items() for row in largest(*run)]
    write("largest", ["run", "tokens", "cards", "GiB on each", "GiB of main memory for each", "fits"], rows)


if __name__ == "__main__":
    main()
