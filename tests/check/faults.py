"""Ways to break each fast path. Each takes a `monkeypatch`."""

import torch

from accel_ext.capture.backends.cuda import CudaGraphs
from accel_ext.capture.backends.tape import Tape
from accel_ext.causal_lm.attention import masks, varlen
from accel_ext.causal_lm.head import chunked
from accel_ext.causal_lm.unpadding import batches
from accel_ext.compile.compiler import Compiler
from accel_ext.optim.buffers import products


def _in_training(monkeypatch, change):
    """The probe and the kernel's trial would notice, so they get the sound kernel."""
    attend = varlen.attend

    def broken(query, key, value, segments, *rest):
        if query.shape[2] in (8, 384):
            return attend(query, key, value, segments, *rest)
        return change(lambda segments: attend(query, key, value, segments, *rest), segments, query.shape[2])

    monkeypatch.setattr(varlen, "attend", broken)


def attention_that_leaks(monkeypatch):
    def one_segment(attend, segments, tokens):
        offsets = torch.where(segments.offsets > 0, tokens, segments.offsets)
        return attend(segments._replace(offsets=offsets, longest=segments.longest.new_zeros(tokens)))

    _in_training(monkeypatch, one_segment)


def _refuse(*_):
    raise RuntimeError("no kernel image is available")


def kernel_that_raises(monkeypatch):
    _in_training(monkeypatch, _refuse)


def backward_kernel_that_raises(monkeypatch):
    """In the first block, so that the later ones have added their gradients."""
    calls = []

    def raises_later(attend, segments, tokens):
        output = attend(segments)
        if not calls or calls[-1] is not segments.offsets:
            output.register_hook(_refuse)
        calls.append(segments.offsets)
        return output

    _in_training(monkeypatch, raises_later)


def unpadding_that_raises(monkeypatch):
    monkeypatch.setattr(batches, "packed", _refuse)


def mask_that_hides_nothing(monkeypatch):
    sdpa = masks._sdpa

    def broken(module, query, *args, **kwargs):
        return sdpa(module, query, *args, **kwargs | ({"is_causal": False} if query.shape[2] > 8 else {}))

    monkeypatch.setattr(masks, "_sdpa", broken)


def wrong_scale_in_the_head(monkeypatch, scale=1.2):
    softmax_chunk = chunked.softmax_chunk

    def broken(logits, labels, factor, rule, *rest):
        return softmax_chunk(logits, labels, factor, rule._replace(multiplier=scale * rule.multiplier), *rest)

    monkeypatch.setattr(chunked, "softmax_chunk", broken)


def gradient_added_twice(monkeypatch):
    add = products.ProductSink.add
    monkeypatch.setattr(products.ProductSink, "add", lambda *args: (add(*args), add(*args)))


def old_gradient_left_in(monkeypatch):
    add = products.add_product
    monkeypatch.setattr(products, "add_product", lambda total, left, right, overwrite: add(total, left, right))


def wrong_compiled_kernel(monkeypatch):
    build = Compiler._with_backend

    def broken(self, graph, inputs):
        for node in graph.graph.nodes:
            if node.target is torch.nn.functional.silu:
                node.target, node.kwargs = torch.nn.functional.relu, {}
        graph.recompile()
        return build(self, graph, inputs)

    monkeypatch.setattr(Compiler, "_with_backend", broken)


def _replaying(monkeypatch, change):
    for kind in (Tape, CudaGraphs):

        def broken(self, function, record=kind.record):
            replay, result = record(self, function)
            return (replay if isinstance(result, torch.Tensor) else change(replay)), result  # not the update

        monkeypatch.setattr(kind, "record", broken)


def value_baked_into_a_graph(monkeypatch, step):
    """Each graph keeps the tokens that it was recorded with."""

    def baking(replay):
        given = [entry.static_batch["input_ids"] for entry in step._graphs._entries.values()]
        first = [ids.clone() for ids in given]

        def baked():
            now = [ids.clone() for ids in given]
            torch._foreach_copy_(given, first)
            result = replay()
            torch._foreach_copy_(given, now)
            return result

        return baked

    _replaying(monkeypatch, baking)


def replay_that_raises(monkeypatch, step):
    _replaying(monkeypatch, lambda replay: lambda: (replay(), step.stats.replays > 2 and _refuse())[0])
