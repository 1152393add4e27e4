"""Prompts for learning from rewards. A row is a prompt's tokens and its record, which the reward functions get."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from accel_ext.data.chat.template import Refusal, Template
from accel_ext.data.errors import DataError
from accel_ext.data.records.documents import Prompt
from accel_ext.data.sources import Source
from accel_ext.data.store.corpus import Corpus
from accel_ext.data.store.tokenizing import Encoder
from accel_ext.data.tally import Tally

from .loader import Loader
from .packing import Row, Rows
from .splits import Splits


class PromptEncoder(Encoder):
    """Its `block_size` is the longest prompt. A prompt's group is its tokens, and then the bytes of its record."""

    def version(self, chat: bool) -> Any:
        """A JSON value that changes whenever the tokens may."""
        return ["prompts 1", super().version(chat)]

    def _ids(self, prompt: Prompt, template: Template) -> list[int]:
        if isinstance(prompt.content, str):
            return self._tokenizer(prompt.content, split_special_tokens=not self.parse_special_tokens)["input_ids"]
        if not self._tokenizer.chat_template:
            raise DataError(
                f"{prompt.place}: is a conversation, and the tokenizer has no template; pass --chat_template"
            )
        try:
            text = template.render(list(map(template.spell, prompt.content)), prompt=True)
        except Refusal as refusal:
            raise DataError(f"{prompt.place}: the chat template {refusal}") from refusal
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def _examples(self, documents: Iterable[Any], tally: Tally) -> Iterator[list[np.ndarray]]:
        template = Template(self._tokenizer)
        for prompt in documents:
            if len(ids := self._ids(prompt, template)) > self.block_size:
                tally.note("no_room", prompt.place)
                continue
            tally.documents += 1
            tally.tokens += len(ids)
            yield [~np.array(ids, np.int32), ~np.frombuffer(prompt.record.encode(), np.uint8).astype(np.int32)]

    def groups(self, source: Source, tally: Tally) -> Iterator[list[np.ndarray]]:
        """The two arrays of each prompt."""
        yield from self._examples(source.documents(tally), tally)
        if not tally.documents:
            raise DataError(f"{source.name}: has no prompt to train on: {'; '.join(tally.remarks())}")


class PromptRow(Row):
    """It holds the prompt's tokens."""

    def __init__(self, stored: np.ndarray, record: np.ndarray) -> None:
        super().__init__([stored])
        self.ids: list[int] = (~stored).tolist()
        self.record: dict[str, Any] = json.loads((~record).astype(np.uint8).tobytes())


class PromptRows(Rows):
    """A corpus as one row for each prompt."""

    def __init__(self, corpus: Corpus, block_size: int) -> None:
        super().__init__(corpus, block_size, pack=False)
        self._starts, self._count = np.arange(0, len(corpus) + 1, 2), len(corpus) // 2
        self.tokens = int(np.diff(corpus.bounds)[::2].sum())

    def __getitem__(self, index: int) -> PromptRow:
        return PromptRow(*super().__getitem__(index))


class PromptSplits(Splits):
    """`Splits` whose rows are prompts."""

    @property
    def noun(self) -> str:
        """What one record of this data is called."""
        return "prompt"

    @property
    def layout(self) -> str:
        """What a row holds, in words."""
        return "one prompt each"

    def lay_out(self, pack: bool) -> None:
        """Make the rows. Prompts are never packed."""
        super().lay_out(pack=False)

    def _rows(self, corpus: Corpus) -> PromptRows:
        return PromptRows(corpus, self.block_size)


@dataclass
class PromptLoader(Loader):
    """`batch_size` counts completions. An update has one batch, whose `prompts` are those of all processes."""

    generations: int = 1

    @property
    def rows_per_update(self) -> int:
        """The number of prompts in a full update."""
        return super().rows_per_update // self.generations

    def _batches(self, rows: Iterator[Any]) -> Iterator[Any]:
        yield {"prompts": list(rows)}

    def _weight(self, batch: Any) -> int:
        return 1
