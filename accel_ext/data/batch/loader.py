"""Batches of one fixed shape, for this process, in an order that can be taken up again at any update."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from accel_ext.data.store.tokenizing import token_ids

from .packing import Row, TextRow
from .read_ahead import read_ahead
from .splits import Splits

IGNORED = -100
_NARROWEST = 16

Batch = dict[str, torch.Tensor]
T = TypeVar("T")


def collate(rows: list[Row], batch_size: int, block_size: int, pad_id: int, packed: bool) -> Batch:
    """Rows as one batch. Missing rows and positions are padding with no label, so nothing is counted twice."""
    stored = np.full((batch_size, block_size), ~pad_id, dtype=np.int64)
    positions = np.empty_like(stored)
    for index in range(batch_size):
        at = 0
        for stretch in rows[index] if index < len(rows) else []:
            stored[index, at : at + len(stretch)] = stretch
            positions[index, at : at + len(stretch)] = np.arange(len(stretch))
            at += len(stretch)
        positions[index, at:] = np.arange(block_size - at)
    batch = {"input_ids": token_ids(stored), "labels": np.where(stored < 0, IGNORED, stored)}
    if packed:
        batch["position_ids"] = positions
    return {name: torch.from_numpy(array) for name, array in batch.items()}


@dataclass(frozen=True)
class Position:
    """How far training has come through the data."""

    epoch: int = 0
    rows: int = 0


@dataclass
class Update:
    """This process's share of one update. The counts are made on the host, so they cost no read from the device."""

    batches: list[Batch]
    labels: list[int]  # In each of the batches.
    tokens: int  # Real tokens, on all processes.
    position: Position  # After this update.
    values: dict[str, float] = field(default_factory=dict)  # Logged beside its loss.

    @property
    def ends_epoch(self) -> bool:
        """Whether this is the last update of its epoch."""
        return self.position.rows == 0

    def is_due(self, step: int, interval: int | str | None) -> bool:
        """Whether something that happens every `interval` updates, or each "epoch", follows this one."""
        return step % interval == 0 if isinstance(interval, int) else interval == "epoch" and self.ends_epoch


@dataclass
class Loader:
    """Deals rows out to processes. An update holds the same rows however they are spread over processes."""

    data: Splits
    batch_size: int
    accumulation: int = 1
    seed: int = 0
    rank: int = 0
    processes: int = 1
    device: torch.device | None = None
    documents_apart: bool = False  # in plain text, whose rows hold documents joined by EOS
    most_tokens: int | None = None  # A micro-batch with more, padding included, is cut into smaller ones.
    pads_to_the_longest: bool = False  # as a collator does, and not to a fixed width

    @property
    def rows_per_update(self) -> int:
        """The number of rows in a full update, over all micro-batches and processes."""
        return self.batch_size * self.processes * self.accumulation

    @property
    def updates_per_epoch(self) -> int:
        """The number of updates in one pass over the training rows. It is not valid for streamed data."""
        return -(-len(self.data.train) // self.rows_per_update)

    def updates(self, start: Position) -> Generator[Update, None, None]:
        """Yield updates from `start` on, epoch after epoch, without end."""
        stays = self.device is None or self.device.type == "cpu"
        with closing(read_ahead(self._host_updates(start))) as updates:
            for update in updates:
                yield update if stays else replace(update, batches=list(map(self._to_device, update.batches)))

    def _host_updates(self, start: Position) -> Generator[Update, None, None]:
        done = start.rows
        for epoch in itertools.count(start.epoch):
            groups = in_groups(self.data.epoch(self.seed, epoch, skip=done), self.rows_per_update)
            for rows, following in itertools.pairwise(itertools.chain(groups, [[]])):
                done += len(rows)
                batches = list(self._batches(iter(rows)))
                yield Update(
                    batches=list(map(self._pinned, batches)),
                    labels=list(map(self._weight, batches)),
                    tokens=sum(len(stretch) for row in rows for stretch in row),
                    position=Position(epoch, done) if following else Position(epoch + 1, 0),
                )
            done = 0

    def held_out(self, part: int | None = None) -> Iterator[Batch]:
        """Yield the held-out rows, or those of one part. Every process gets the same number of batches."""
        return map(self._to_device, map(self._pinned, self._batches(self.data.held_out(part))))

    def _batches(self, rows: Iterator[Row]) -> Iterator[Batch]:
        data = self.data
        for shared, size in self.micro_batches(rows):
            rows_here = shared[self.rank :: self.processes]
            if self.documents_apart:
                rows_here = [list(_documents(r[0], data.pad_id)) if isinstance(r, TextRow) else r for r in rows_here]
            width = self._tokens_in_a_row(shared) if self.most_tokens else data.block_size
            width = max(sum(map(len, row)) for row in rows_here or shared) if self.pads_to_the_longest else width
            yield collate(rows_here, size, width, data.pad_id, data.packed or self.documents_apart)

    def micro_batches(self, rows: Iterator[Any]) -> Iterator[tuple[list[Any], int]]:
        """Yield the rows that all processes take at one time, and the size of each process's batch."""
        for shared in in_groups(rows, self.batch_size * self.processes):
            most = max(self.most_tokens // self._tokens_in_a_row(shared), 1) if self.most_tokens else self.batch_size
            size = -(-self.batch_size // -(-self.batch_size // most))  # so that the parts are even
            yield from ((part, size) for part in in_groups(iter(shared), size * self.processes))

    def _width_for(self, tokens: int) -> int:
        """One of a few widths, for the models whose batches `unpad` must leave as they are."""
        return min(self.data.block_size, max(_NARROWEST, 1 << (tokens - 1).bit_length()))

    def _tokens_in_a_row(self, shared: list[Row]) -> int:
        return self._width_for(max(sum(map(len, row)) for row in shared))

    def _weight(self, batch: Batch) -> int:
        return int((batch["labels"][:, 1:] != IGNORED).sum())

    @property
    def _on_gpu(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def _pinned(self, batch: Batch) -> Batch:
        if not self._on_gpu:
            return batch
        with torch.cuda.device(self.device):  # a new thread starts on the first GPU
            return {name: tensor.pin_memory() for name, tensor in batch.items()}

    def _to_device(self, batch: Batch) -> Batch:
        return {name: tensor.to(self.device, non_blocking=self._on_gpu) for name, tensor in batch.items()}


def _documents(stretch: np.ndarray, eos: int) -> Iterator[np.ndarray]:
    """Cut after each EOS. A document's first token loses its label, since nothing before it can be seen."""
    for piece in np.split(stretch, np.flatnonzero(token_ids(stretch[:-1]) == eos) + 1):
        yield np.concatenate([~token_ids(piece[:1]), piece[1:]])


def in_groups(rows: Iterator[T], size: int) -> Iterator[list[T]]:
    while group := list(itertools.islice(rows, size)):
        yield group
