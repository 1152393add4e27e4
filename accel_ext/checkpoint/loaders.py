"""The position of a prepared data loader, and resuming in the middle of an epoch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import accelerate
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from accel_ext._private import hf_accelerate

from .random_state import get_random_state, set_random_state


@dataclass
class _Position:
    batches: int = 0  # handed out in this epoch; 0 between epochs
    start: dict[str, Any] = field(default_factory=dict)  # the random states from which this epoch was shuffled
    restored: bool = False
    finished: bool = False  # the epoch's last batch is out, though its loop may not have ended yet


def _generators(loader: Any) -> list[torch.Generator]:
    found, owners = [getattr(loader, "synchronized_generator", None)], [loader.base_dataloader]
    while owners:
        owner = owners.pop()
        found.append(getattr(owner, "generator", None))
        owners += [inner for name in ("sampler", "batch_sampler") if (inner := getattr(owner, name, None)) is not None]
    return list(dict.fromkeys(generator for generator in found if isinstance(generator, torch.Generator)))


def _shuffle_state(loader: Any) -> dict[str, Any]:
    return {"global": get_random_state(None), "generators": [g.get_state() for g in _generators(loader)]}


def _set_generators(loader: Any, states: list[torch.Tensor]) -> None:
    for generator, state in zip(_generators(loader), states, strict=False):
        generator.set_state(state)


def _counted(loader: Any, batches: Iterator[Any], first: int, source: Any) -> Iterator[Any]:
    position = loader.position
    source.open_iterations = vars(source).get("open_iterations", 0) + 1
    try:
        for position.batches, batch in enumerate(batches, first + 1):
            position.finished = source.end_of_dataloader
            yield batch
    finally:
        source.open_iterations -= 1
    position.batches, position.finished = 0, False


def _tracking(base: Any) -> type:
    def __iter__(self: Any) -> Iterator[Any]:
        self.position = _Position(start=_shuffle_state(self))
        yield from _counted(self, base.__iter__(self), 0, self)

    return type(base.__name__, (base,), {"__iter__": __iter__, "tracks_position": True})


_TRACKING = {base: _tracking(base) for base in (DataLoaderShard, DataLoaderDispatcher)}


def track(loader: Any) -> Any:
    if type(loader) in _TRACKING and not loader.use_stateful_dataloader:
        hf_accelerate.retype_loader(loader, _TRACKING[type(loader)])
        loader.position = _Position()
    return loader


def _is_tracked(loader: Any) -> bool:
    return hasattr(type(loader), "tracks_position")


def loader_state(loader: Any) -> dict[str, Any] | None:
    if not _is_tracked(loader):
        return None
    position = loader.position
    return {
        "epoch": loader.iteration + position.finished,
        "batches": 0 if position.finished else position.batches,
        "start": position.start,
        "generators": [generator.get_state() for generator in _generators(loader)],
    }


def load_loader_state(loader: Any, state: dict[str, Any] | None) -> None:
    if state is not None and _is_tracked(loader):
        loader.iteration = state["epoch"]
        loader.position = _Position(state["batches"], state["start"], restored=state["batches"] > 0)
        _set_generators(loader, state["generators"])


class _RestOfEpoch:
    """Shuffles as the interrupted epoch did, and then carries on from the checkpoint's random state."""

    def __init__(self, loader: Any, skipped: int, device: torch.device) -> None:
        self._loader, self._skipped, self._device = loader, skipped, device
        self._rest = accelerate.skip_first_batches(loader, skipped)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_rest"], name)

    def __len__(self) -> int:
        return len(self._rest)

    def _batches(self) -> Iterator[Any]:
        position = self._loader.position
        resumed = get_random_state(self._device) if position.restored else None
        if resumed is not None:
            set_random_state(position.start["global"], None)
            _set_generators(self._loader, position.start["generators"])
        self._loader.position.start, position.restored = _shuffle_state(self._loader), False
        for batch in self._rest:
            if resumed is not None:
                set_random_state(resumed, self._device)
                resumed = None
            yield batch
        if resumed is not None:
            set_random_state(resumed, self._device)
        self._loader.iteration = self._rest.iteration

    def __iter__(self) -> Iterator[Any]:
        return _counted(self._loader, self._batches(), self._skipped, self._rest)


def resume(loader: Any, skipped: int | None, device: torch.device) -> Any:
    if not (_is_tracked(loader) and loader.position.restored):
        return loader if skipped is None else accelerate.skip_first_batches(loader, skipped)
    return _RestOfEpoch(loader, loader.position.batches if skipped is None else skipped, device)
