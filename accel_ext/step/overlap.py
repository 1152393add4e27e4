"""Starting the all-reduce of each bucket of gradients as soon as backward has finished with it."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from accel_ext._private import torch_nn
from accel_ext.compile.reachable_weights import leaves_of

from .direct_gradients import DirectGradients
from .window import Window


class Overlap:
    """`pause(callback)` has the runner call back at this point of backward, in this run and in its replays."""

    def __init__(self, window: Window, direct: DirectGradients, pause: Callable[[Callable[[], None]], None]) -> None:
        self._window, self._direct, self._pause = window, direct, pause

    @contextlib.contextmanager
    def during_backward(self, loss: Tensor) -> Iterator[None]:
        reducer, stores = self._window.reducer, self._window.stores
        buckets = reducer.buckets(stores)
        is_hooked = (torch_nn.has_hooks_after_accumulation(p) for store in stores for p in store.parameters)
        if len(buckets) < 2 or any(is_hooked) or (leaves := leaves_of(loss)) is None:
            yield
            return
        turn_of = {(b.gradients, index): turn for turn, b in enumerate(buckets) for index in b.indices}
        missing: Counter[int] = Counter()
        done = 0

        def arrived(turns: list[int], *_: object) -> None:
            nonlocal done
            missing.subtract(turns)
            before = done
            while done < len(buckets) - 1 and not missing[done]:  # the last is left for the update to start
                buckets[done].gradients.complete(buckets[done].indices)
                done += 1
            if done > before:
                self._pause(functools.partial(reducer.start, stores, done))

        with contextlib.ExitStack() as stack:
            for leaf in leaves:
                turns = [turn_of[place] for place in self._direct.places_behind(leaf.variable)]
                missing.update(turns)
                stack.enter_context(leaf.register_hook(functools.partial(arrived, turns)))
            # A CUDA graph must be ended by the thread that began it.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield
