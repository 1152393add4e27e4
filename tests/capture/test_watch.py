import random

import torch

from accel_ext.capture.watch.tables import DictWatch, TensorLists


def test_dict_watch_reports_a_write_once():
    table = {"step": torch.ones(())}
    watch = DictWatch([{}, table])
    assert not watch.written()
    table["step"] = torch.ones(())
    assert watch.written() and not watch.written()


def test_tensor_lists_are_compared_by_identity_whatever_their_shapes_and_values():
    rng = random.Random(0)
    shapes = [(), (1,), (1, 1), (0,), (2,), (3,), (2, 1)]
    for _ in range(500):
        pool = [torch.zeros(shape) for shape in rng.sample(shapes, 2) for _ in range(2)]
        then, now = ([rng.choices(pool, k=rng.randint(0, 2)) for _ in range(rng.randint(1, 2))] for _ in range(2))
        kept = TensorLists(then)
        assert kept.are([list(tensors) for tensors in then]) and kept.are([tuple(tensors) for tensors in then])
        assert kept.are(now) == ([list(map(id, x)) for x in now] == [list(map(id, x)) for x in then])
