"""Rewriting the linear layers in the traced graph of a block, before it is compiled.

Layers that read the same input, such as Q, K and V, become one product. A weight's gradient is sent straight to its
buffer. The graph shows which layers those are, so nothing here knows a model family, and the model is not changed.
"""

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from accel_ext._private import torch_dynamo, torch_ops
from accel_ext.optim.buffers.flat import as_one_matrix

from .linear_operators import tap

_SMALL = 1 << 18  # elements; copying this many side by side costs less than another product's launch
HandleOf = Callable[[Sequence[Tensor]], Tensor]
Extra = Callable[[Sequence[Any]], Tensor]  # from a graph's arguments, one that was added to it


@dataclass
class _Layer:
    node: fx.Node
    input: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    transposed: bool


def _is_unchanged(node: fx.Node) -> bool:
    """Whether nothing in the graph writes to this tensor, or to a view of it."""
    return torch_ops.version_of(torch_dynamo.traced_value(node)) == 0


def _before_widening(node: fx.Node) -> fx.Node:
    """Look through a cast to fp32. peft widens the input once for each adapter, and the product narrows it again."""
    if node.op == "call_method" and node.target == "to" and isinstance(source := node.args[0], fx.Node):
        after, before = torch_dynamo.traced_value(node), torch_dynamo.traced_value(source)
        is_widening = after.dtype == torch.float32 and before.dtype in (torch.float16, torch.bfloat16, torch.float32)
        is_alike = (after.device, after.requires_grad) == (before.device, before.requires_grad)
        if is_widening and is_alike and _is_unchanged(node) and _is_unchanged(source):
            return source
    return node


def _minds_the_layout(node: fx.Node) -> bool:
    """Whether the graph takes a view of this tensor, writes to it or returns it, which some columns would not allow."""
    values = [torch_dynamo.traced_value(user) for user in node.users]
    memory = torch_ops.storage_id(torch_dynamo.traced_value(node))
    return not all(isinstance(value, Tensor) and torch_ops.storage_id(value) != memory for value in values)


def _as_layer(node: fx.Node, values: dict[fx.Node, Any]) -> _Layer | None:
    arguments: Any = node.args
    if node.op != "call_function" or node.kwargs:
        return None
    if node.target is F.linear:
        layer = _Layer(node, arguments[0], arguments[1], arguments[2] if len(arguments) > 2 else None, False)
    elif node.target is torch.addmm:  # transformers' Conv1D
        layer = _Layer(node, arguments[1], arguments[2], arguments[0], True)
    else:
        return None
    weight, bias = values.get(layer.weight), values.get(layer.bias) if layer.bias is not None else None
    if not (isinstance(weight, torch.nn.Parameter) and type(weight.detach()) is Tensor and weight.is_floating_point()):
        return None
    if layer.bias is not None and not (isinstance(bias, Tensor) and bias.shape == (weight.shape[layer.transposed],)):
        return None
    # Any other use of them might be a write.
    users = [*layer.weight.users, *(layer.bias.users if layer.bias is not None else ())]
    is_plain = weight.ndim == 2 and weight.is_contiguous() and torch_dynamo.is_plain_in_trace(layer.input)
    return layer if is_plain and all(user.target is node.target for user in users) else None


def _matrix(indices: Sequence[int], arguments: Sequence[Any]) -> Tensor:
    """Stack the weights. A copy is needed only where a bucket of the optimizer ends between two of them."""
    weights = [arguments[index].detach() for index in indices]
    return torch.cat(weights) if (joint := as_one_matrix(weights)) is None else joint


class Rewritten:
    """`graph` takes `arguments(...)` of what the original took. `handle_of` is given if gradients go to sinks."""

    def __init__(self, original: fx.GraphModule, inputs: Sequence[Any], handle_of: HandleOf | None) -> None:
        self._handle_of, self._graph = handle_of, copy.deepcopy(original.graph)
        placeholders = self._graph.find_nodes(op="placeholder")
        self._values = dict(zip(placeholders, inputs, strict=True))
        self._index = {node: index for index, node in enumerate(placeholders)}
        self._last = placeholders[-1] if placeholders else None
        self.extras: list[Extra] = []
        self.joined = self.tapped = 0  # layers
        groups: dict[Hashable, list[_Layer]] = {}
        for layer in filter(None, [_as_layer(node, self._values) for node in self._graph.nodes]):
            groups.setdefault(self._key(layer), []).append(layer)
        weights = {layer.weight for group in groups.values() for layer in group}
        for group in groups.values():
            for layers in [group] if self._can_join(group) else [[layer] for layer in group]:
                self._replace(layers)
        bodies = {}
        for node in list(filter(torch_dynamo.is_checkpoint_call, self._graph.nodes)):
            weights.update(filter(self._values.__contains__, node.args[1:]))
            name = f"accel_ext_{node.name}"
            bodies[name] = self._rewrite_body(node, getattr(original, node.args[0].target), name)
        unused = [node for node in weights if not node.users and isinstance(self._values[node], Tensor)]
        self.kept = [index for index, node in enumerate(placeholders) if node not in unused]
        for node in unused:
            self._graph.erase_node(node)
        reads = (node.target for node in self._graph.nodes if node.op in ("get_attr", "call_module"))
        attributes = {name: bodies.get(name) or operator.attrgetter(name)(original) for name in map(str, reads)}
        self.graph = fx.GraphModule(attributes, self._graph)
        del self._values, self._index, self._graph, self._last  # they hold the first block's tensors

    def arguments(self, given: Sequence[Any]) -> list[Any]:
        return [*(given[index] for index in self.kept), *(extra(given) for extra in self.extras)]

    def _rewrite_body(self, node: fx.Node, body: fx.GraphModule, name: str) -> fx.GraphModule:
        """Rewrite the graph that activation checkpointing made of a block, and point the call at it, under `name`."""
        given: list[Any] = list(node.args[1:])
        # A weight that is also used outside the call is not shown to the body, which then leaves its layer alone.
        indices = [self._index.get(x) if isinstance(x, fx.Node) and len(x.users) == 1 else None for x in given]

        def picked(arguments: Sequence[Any]) -> list[Any]:
            return [None if index is None else arguments[index] for index in indices]

        inner = Rewritten(body, picked(list(self._values.values())), self._handle_of)
        inner.graph.meta.update(body.meta)  # it holds the policy of selective checkpointing
        added = [self._new_input(lambda arguments, extra=extra: extra(picked(arguments))) for extra in inner.extras]  # type: ignore[misc]
        old: Any = node.args[0]
        with self._graph.inserting_before(node):
            node.args = self._graph.create_node("get_attr", name), *(given[index] for index in inner.kept), *added
        if not old.users:
            self._graph.erase_node(old)
        self.joined, self.tapped = self.joined + inner.joined, self.tapped + inner.tapped
        return inner.graph

    def _key(self, layer: _Layer) -> Hashable:
        if layer.transposed or not _is_unchanged(layer.input):
            return layer.node
        output, weight = torch_dynamo.traced_value(layer.node), self._values[layer.weight]
        kind = output.dtype, output.requires_grad, weight.dtype, weight.requires_grad, layer.bias is None
        return _before_widening(layer.input), kind

    def _in_memory_order(self, layers: list[_Layer]) -> list[_Layer] | None:
        """Sort the layers by address. Returns `None` unless their weights are then one matrix."""
        ordered = sorted(layers, key=lambda layer: self._values[layer.weight].data_ptr())
        return None if as_one_matrix([self._values[x.weight].detach() for x in ordered]) is None else ordered

    def _is_cast(self, layer: _Layer) -> bool:
        return self._values[layer.weight].dtype != torch_dynamo.traced_value(layer.node).dtype

    def _trains(self, layer: _Layer) -> bool:
        return self._values[layer.weight].requires_grad and torch_dynamo.traced_value(layer.node).requires_grad

    def _can_use_view(self, layers: list[_Layer]) -> bool:
        """A view of all their weights is outside autograd, so their gradients need a sink."""
        needs_autograd = self._trains(layers[0]) and self._handle_of is None
        return not (needs_autograd or self._is_cast(layers[0])) and self._in_memory_order(layers) is not None

    def _can_join(self, layers: list[_Layer]) -> bool:
        """Whether they can be one product without copying weights that are large and would not be copied anyway."""
        size = sum(self._values[layer.weight].numel() for layer in layers)
        return size <= _SMALL or self._is_cast(layers[0]) or self._can_use_view(layers)

    def _new_input(self, extra: Extra) -> fx.Node:
        with self._graph.inserting_after(self._last):
            self._last = self._graph.placeholder(f"accel_ext_input_{len(self.extras)}")
        self.extras.append(extra)
        return self._last

    def _replace(self, layers: list[_Layer]) -> None:
        first, output = layers[0], torch_dynamo.traced_value(layers[0].node)
        handle_of = self._handle_of if self._trains(first) else None
        if len(layers) == 1 and handle_of is None:
            return
        uses_view = len(layers) > 1 and self._can_use_view(layers)
        layers = self._in_memory_order(layers) or layers
        indices = [self._index[layer.weight] for layer in layers]
        matrix = self._new_input(functools.partial(_matrix, indices)) if uses_view else None
        handle = self._new_input(lambda given: handle_of([given[i] for i in indices])) if handle_of else None
        call, method, dtype = self._graph.call_function, self._graph.call_method, output.dtype

        def side_by_side(nodes: list[Any], detach: bool) -> fx.Node:
            parts = [method("to", (method("detach", (node,)) if detach else node, dtype)) for node in nodes]
            return parts[0] if len(parts) == 1 else call(torch.cat, (parts,))

        source: Any = first.node.args[first.transposed]  # an earlier replacement may have changed it
        with self._graph.inserting_before(first.node):
            matrix = matrix or side_by_side([layer.weight for layer in layers], detach=handle is not None)
            matrix = method("t", (matrix,)) if first.transposed else matrix
            bias = None if first.bias is None else side_by_side([layer.bias for layer in layers], detach=False)
            rows = method("to", (_before_widening(source), dtype))
            flat = method("reshape", (rows, -1, self._values[first.weight].shape[not first.transposed]))
            joint = call(F.linear, (flat, matrix, bias))
            if handle is not None:
                joint = call(tap, (joint, method("detach", (flat,)), handle, first.transposed))
            leading = call(operator.getitem, (method("size", (rows,)), slice(-1)))
            widths = [self._values[layer.weight].shape[layer.transposed] for layer in layers]
            parts = method("split", (joint, widths, 1)) if len(layers) > 1 else None
            for place, (layer, width) in enumerate(zip(layers, widths, strict=True)):
                part = joint if parts is None else call(operator.getitem, (parts, place))
                if parts is not None and _minds_the_layout(layer.node):
                    part = method("clone", (part,))
                result = method("view", (part, call(operator.add, (leading, (width,)))))
                result.meta = dict(layer.node.meta)
                layer.node.replace_all_uses_with(result)
        for layer in layers:
            self._graph.erase_node(layer.node)
        self.joined += len(layers) * (len(layers) > 1)
        self.tapped += len(layers) * (handle is not None)
