"""Reading and editing a traced graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from landscape_service.torch_internals import schema

aten = torch.ops.aten

CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}

Dependencies = dict[fx.Node, frozenset[str]]

ROW = "(row)"
"""The name under which the point's coefficients enter a graph, like one more weight."""


def as_function(
    inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node]
) -> Callable[..., Sequence[Any]]:
    """Some of a graph's nodes, as a function from the values that they need to `results`."""
    graph = fx.Graph()
    twins = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        twins[node] = graph.node_copy(node, twins.__getitem__)
    graph.output([twins[node] for node in results])
    return fx.GraphModule(torch.nn.Module(), graph).forward


def copied(graph: fx.Graph) -> fx.Graph:
    twin, twins = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        twins[node] = twin.node_copy(node, twins.__getitem__)
    return twin


def placeholder(graph: fx.Graph, name: str = "added", **meta: Any) -> fx.Node:
    with graph.inserting_before():
        node = graph.placeholder(name)
    node.meta.update(meta)
    return node


def dependencies(graph: fx.Graph) -> Dependencies:
    """Which of "weight" and "data" each value depends on."""
    found: Dependencies = {}
    for node in graph.nodes:
        own = frozenset({"weight", "data"} & node.meta.keys())
        found[node] = own.union(*(found[source] for source in node.all_input_nodes))
    return found


def prune(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op != "output":
            graph.erase_node(node)


def operation(node: Any) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def arguments(node: Any) -> list[Any]:
    """The node's positional arguments, with the defaults filled in."""
    declared = [argument for argument in schema(node.target).arguments if not argument.kwarg_only]
    return [*node.args, *(argument.default_value for argument in declared[len(node.args) :])]


def insert_before(node: fx.Node, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with node.graph.inserting_before(node):
        return node.graph.call_function(function, args, kwargs)


def substitute(node: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    replacement = insert_before(node, function, *args)
    replacement.meta.update(node.meta)
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
    return replacement


def sole_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_plain_sum(node: fx.Node) -> bool:
    """Whether `node` adds two different tensors of its own shape and type."""
    alike = [
        source
        for source in node.all_input_nodes
        if all(source.meta.get(key) == node.meta.get(key) for key in ("shape", "dtype"))
    ]
    return node.target is aten.add.Tensor and len(alike) == 2 and not node.kwargs


def factors(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None, bool] | None:
    """A product's input, matrix and bias, and whether the matrix has a row for each unit."""
    if node.kwargs or operation(node) not in (aten.linear, aten.addmm, aten.mm, aten.matmul):
        return None
    if operation(node) is aten.addmm:
        bias, source, weight = arguments(node)
    else:
        source, weight, bias = [*arguments(node), None][:3]
    units, matrix = node.meta["shape"][-1:], weight.meta.get("shape", ())
    if len(matrix) != 2 or (bias and bias.meta.get("shape", units) != units):
        return None
    return source, weight, bias, operation(node) is aten.linear
