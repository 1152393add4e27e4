"""Peak memory of tokenising a corpus and of reading one epoch of it, at two sizes.

    python benchmarks/data_memory.py --megabytes 20 200 --formats txt jsonl

Each case runs in a process of its own. Linux only: it reads /proc.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics


def paragraphs(size: int) -> Iterator[str]:
    texts = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    for turn in itertools.count():
        for text in (f"{turn} {text}" for text in texts):  # Copies of a held-out row would not be tokenised.
            if (size := size - len(text)) < 0:
                return
            yield text


def write_corpus(path: Path, size: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["text"])
            csv.writer(file).writerows([text] for text in paragraphs(size))
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"text": text}) + "\n" for text in paragraphs(size))
        elif path.suffix == ".ndjson":
            chats = ({"prompt": text[:40], "completion": text[40:] or "So."} for text in paragraphs(size))
            file.writelines(json.dumps(chat) + "\n" for chat in chats)
        else:
            file.writelines(text + "\n\n" for text in paragraphs(size))


def mebibytes(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) // 1024


def measure(path: Path, tokenizer_name: str, streaming: bool) -> str:
    from transformers import AutoTokenizer

    from accel_ext.data import Encoder, Files, Loader, Position, Splits

    encoder = Encoder(AutoTokenizer.from_pretrained(tokenizer_name), 1024)
    before = mebibytes("VmRSS")
    start = time.process_time()
    data = Splits(Files([str(path)]), None, encoder, streaming=streaming, cache_dir=path.parent / "cache")
    for update in Loader(data, batch_size=8).updates(Position()):
        if update.ends_epoch:
            break
    seconds = time.process_time() - start
    tokens = data.tally.tokens + data.read[1][1].tally.tokens
    return f"{tokens:,} | {before} | {mebibytes('VmHWM')} | {seconds:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--formats", nargs="+", choices=["txt", "jsonl", "csv", "chat"], default=["txt"])
    parser.add_argument("--streaming", action="store_true")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print("| corpus | tokens | resident before, MiB | peak resident, MiB | CPU seconds |")
    print("|---" * 5 + "|")
    for suffix in arguments.formats:
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
                write_corpus(path := Path(folder) / f"corpus.{suffix.replace('chat', 'ndjson')}", megabytes * 10**6)
                row = pool.apply(measure, (path, arguments.tokenizer, arguments.streaming))
            print(f"| {megabytes} MB {suffix} | {row} |", flush=True)


if __name__ == "__main__":
    main()
