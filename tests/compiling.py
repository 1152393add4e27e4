"""Keeping the tests from tracing the same graphs hundreds of times. Tests that use Inductor are not affected."""

import re

import torch
from torch._guards import TracingContext

from accel_ext._private import torch_dynamo
from accel_ext.compile.compiler import Compiler

_traced = {}


def _description(graph, inputs):
    """All that decides what `aot_eager` makes of a graph."""
    code = graph.print_readable(print_output=False, include_stride=True, include_device=True)
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    storages = [x.untyped_storage()._cdata for x in tensors]
    kinds = [(type(x), x.dtype, x.ndim, x.requires_grad, x.is_leaf) for x in tensors]
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
    return repr((re.sub(r"(?m)^\s*#.*\n", "", code), kinds, list(map(storages.index, storages)), modes))


def reuse_traced_graphs(monkeypatch):
    """Most tests compile the same tiny blocks. Dynamo still traces each, and `aot_eager` gets only those that are new.

    A graph is not reused if tracing it assumed something about the sizes, since Dynamo must then guard on that.
    """
    compile_graph = torch_dynamo.compile_graph

    def compile_once(graph, inputs, backend, *options):
        if backend != "aot_eager":
            return compile_graph(graph, inputs, backend, *options)
        if (key := _description(graph, inputs)) in _traced:
            return _traced[key]
        guards = TracingContext.get().fake_mode.shape_env.guards
        before, compiled = len(guards), compile_graph(graph, inputs, backend, *options)
        if len(guards) == before:
            _traced[key] = compiled
        return compiled

    monkeypatch.setattr(torch_dynamo, "compile_graph", compile_once)


def run_updates_as_dynamo_graphs(monkeypatch):
    """The update's kernels have the sizes of a model's weights, and `aot_eager` takes seconds over them each time."""
    entry = Compiler._entry

    def quick_entry(self, key, name, where, dynamic, build=None):
        if self.backend == "aot_eager" and getattr(key, "__module__", "").startswith("accel_ext.optim."):
            return entry(self, key, name, where, dynamic, lambda graph, _: graph.forward)
        return entry(self, key, name, where, dynamic, build)

    monkeypatch.setattr(Compiler, "_entry", quick_entry)
