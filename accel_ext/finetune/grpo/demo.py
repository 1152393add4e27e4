"""The demonstration's task: give the result of a small sum, and nothing else."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accel_ext.data import Source
from accel_ext.data.records.documents import Prompt
from accel_ext.data.records.messages import Message
from accel_ext.data.tally import Tally


@dataclass
class Sums(Source):
    """The sums of two numbers up to 20."""

    name: str = "small sums"

    def documents(self, tally: Tally) -> Iterator[Prompt]:
        for first in range(1, 21):
            for second in range(1, 21):
                question = f"What is {first} + {second}?"
                record = {"prompt": [{"role": "user", "content": question}], "answer": first + second}
                yield Prompt(question, [Message("user", [question])], json.dumps(record))

    def version(self) -> Any:
        return self.name


def ends_with_the_answer(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
    """1 if the reply's last word is the right number."""
    found = (re.search(r"(\d+)\W*$", reply[0]["content"]) for reply in completions)
    return [float(match is not None and int(match[1]) == right) for match, right in zip(found, answer, strict=True)]
