"""Which weights a loss really depends on.

A compiled graph is one node to autograd. It gives a gradient of zeros to a weight that feeds only an output which the
loss does not use. In eager mode that weight would get none, and so the optimizer would neither decay nor move it.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from accel_ext._private import torch_dynamo, torch_ops

# Any other function of Python's might run a backward pass of its own, as reentrant checkpointing does, or communicate.
_PLAIN_FUNCTIONS = ("torch._functorch.", "torch.distributed.fsdp.", "accel_ext.", "bitsandbytes.")
_SOURCES = "accel_ext_sources"
Edge = tuple[Any, int]  # a node of autograd's graph, and which of its outputs


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _walk(tensor: Tensor, following: Callable[[Edge], Sequence[Edge]]) -> Iterator[Edge]:
    seen, waiting = set(), [_edge(tensor)]
    while waiting:
        if (edge := waiting.pop())[0] is not None and edge not in seen:
            seen.add(edge)
            yield edge
            waiting += following(edge)


def leaves_of(loss: Tensor, really: bool = False) -> list[Any] | None:
    """The autograd nodes that will each hand over one gradient. `None` if the graph may hide some.

    With `really`, only those that eager mode would reach.
    """

    def following(edge: Edge) -> Sequence[Edge]:
        return (
            edge[0].metadata.get(_SOURCES, {}).get(edge[1], edge[0].next_functions)
            if really
            else edge[0].next_functions
        )

    nodes = dict.fromkeys(node for node, _ in _walk(loss, following))
    if any(
        kind and not kind.__module__.startswith(_PLAIN_FUNCTIONS) for kind in map(torch_ops.python_function_of, nodes)
    ):
        return None
    return [node for node in nodes if hasattr(node, "variable")]


@contextlib.contextmanager
def left_without_gradients(weights: Iterable[Tensor]) -> Iterator[None]:
    """Keep these weights from getting a gradient. FSDP2 reduces whatever gradients it finds during backward."""
    with contextlib.ExitStack() as stack:
        for weight in (weight for weight in weights if weight.grad is None):
            stack.enter_context(weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)))
        yield


def sources_of_outputs(graph: fx.GraphModule) -> dict[int, list[int]]:
    """For each output of a traced graph that depends on only some of the inputs that need a gradient, their indices."""
    values = list(map(torch_dynamo.traced_value, graph.graph.find_nodes(op="placeholder")))
    sources = {index: value for index, value in enumerate(values) if _has_gradient(value)}
    # An input that the graph writes to shows its last value, and the way back to its first ends at an unknown node.
    written = [index for index, value in sources.items() if not value.is_leaf and torch_ops.version_of(value)]
    inputs = {_edge(value): index for index, value in sources.items() if index not in written}
    # So does the way through a higher-order operator, behind which any input may be.
    is_opaque = any(node.op == "get_attr" for node in graph.graph.nodes)
    returned: Any = graph.graph.output_node().args[0]
    outputs: list[Any] = [torch_dynamo.traced_value(node) if isinstance(node, fx.Node) else None for node in returned]
    result = {}
    for index, output in enumerate(outputs if sum(map(_has_gradient, outputs)) > 1 else ()):
        if _has_gradient(output) and _edge(output) not in inputs:
            edges = list(_walk(output, lambda edge: () if edge in inputs else edge[0].next_functions))
            ends = {inputs.get(edge) for edge in edges if edge in inputs or not edge[0].next_functions}
            found = [end for end in ends if end is not None] + written
            if (None not in ends or (written and not is_opaque)) and len(found) < len(sources):
                result[index] = found
    return result


def noting_sources(compiled: Callable[..., Any], sources: dict[int, list[int]]) -> Callable[..., Any]:
    """`compiled`, which also leaves on its outputs what `leaves_of` needs to know."""

    def call(*inputs: Any) -> Any:
        edges = {out: [_edge(inputs[i]) for i in found if _has_gradient(inputs[i])] for out, found in sources.items()}
        outputs = compiled(*inputs)
        for index, found in edges.items():
            if (node := outputs[index].grad_fn) is not None:
                node.metadata.setdefault(_SOURCES, {})[outputs[index].output_nr] = found
        return outputs

    return call
