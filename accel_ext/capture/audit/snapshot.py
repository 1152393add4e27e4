"""Undoing a whole micro-batch, forward and backward, with no second copy of anything on the device."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from accel_ext._private import torch_ops

from .hazards import has_subclass
from .undo import random_state, set_random_state

_PIECE_BYTES = {"cpu": 1 << 18, "gpu": 1 << 23}


class Writes(torch_ops.TorchDispatchMode):
    """Notes the memory that operators write to. Temporaries drop out as they are freed, and the step's state is left.

    It lets compiled graphs run, and does not see into them.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_ops.is_operator(func):
            if has_subclass(types):
                return NotImplemented
            with torch_ops.no_function_modes():
                for tensor in torch_ops.written_arguments(func, args, kwargs):
                    if tensor.layout == torch.strided:
                        self.storages[torch_ops.storage_id(tensor)] = tensor.untyped_storage()
        return func(*args, **kwargs)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    """View a storage as bytes. Writing through the view leaves every version counter as it is."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Snapshot:
    """The random state, and the bytes of some storages. Use it in a `with` block.

    The copy is kept off the device: in main memory for a GPU, and in a temporary file for a CPU. A storage of zeros,
    as a gradient buffer is when a window opens, needs no copy.
    """

    def __init__(self, storages: Iterable[UntypedStorage], device: torch.device) -> None:
        self._device = device
        self._piece = _PIECE_BYTES["cpu" if device.type == "cpu" else "gpu"]
        self._random = random_state(device)
        self._file = tempfile.SpooledTemporaryFile(self._piece if device.type == "cpu" else 0)  # noqa: SIM115
        self._saved: dict[int, tuple[Tensor, int | None]] = {}  # the live bytes, and where the file has them
        for live in map(_bytes_of, storages):
            if live.numel() and torch_ops.storage_id(live) not in self._saved:
                start = self._file.tell() if live.max() else None
                self._saved[torch_ops.storage_id(live)] = live, start
                for piece in () if start is None else live.split(self._piece):
                    self._file.write(piece.cpu().numpy().data)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: Any) -> None:
        self._file.close()

    def _pieces(self, live: Tensor, start: int | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each piece as it is now and, on the host, as it was. `None` stands for zeros."""
        self._file.seek(start or 0)
        for piece in live.split(self._piece):
            before = None if start is None else torch.empty_like(piece, device="cpu")
            if before is not None:
                self._file.readinto(before.numpy().data)
            yield piece, before

    def has_drawn(self) -> bool:
        """Whether the GPU's generator has moved since."""
        return not all(map(torch.equal, self._random[1:], random_state(self._device)[1:]))

    def restore(self) -> None:
        self.restore_storages()
        set_random_state(self._random, self._device)

    def restore_storages(self) -> None:
        for live, start in self._saved.values():
            for piece, before in self._pieces(live, start):
                piece.zero_() if before is None else piece.copy_(before)

    def norm_of_change(self, tensors: Sequence[Tensor]) -> float:
        """The norm of all that has been added to `tensors` since. Each must fill a storage that was saved."""
        norms = [torch.zeros((), device=self._device)]
        for tensor in filter(Tensor.numel, tensors):
            wide = torch.promote_types(tensor.dtype, torch.float32)
            for piece, before in self._pieces(*self._saved[torch_ops.storage_id(tensor)]):
                change = piece.view(tensor.dtype).to(wide)
                if before is not None:
                    change = change - before.view(tensor.dtype).to(piece.device)
                norms.append(torch.linalg.vector_norm(change).to(norms[0]))
        return float(torch.linalg.vector_norm(torch.stack(norms).cpu().double()))
