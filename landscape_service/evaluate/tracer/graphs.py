"""Helpers that read and edit a traced graph.

A node's `meta` may hold these keys:

- `shape` and `dtype`: those of its tensor when it was traced.
- `weight`: on a placeholder for a tensor that moves with the point, that tensor's name.
- `data`: on a placeholder that each slice of samples fills. Its value is unused.
- `fixed`: on a placeholder that never changes, the tensor itself. `identity` tells the model's
  fixed tensors apart.
- `fresh`: true if the result has memory of its own, which its only reader may overwrite.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from landscape_service.core.aliases import TorchArgument
from landscape_service.torch_internals import OpOverload, OpOverloadPacket, schema

aten = torch.ops.aten

CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}

NodeArgument: TypeAlias = Any
"""A node, a constant or a list of them. Only the schema of the node's operation says which."""

Dependencies = dict[fx.Node, frozenset[str]]
"""For each node, which of "weight" and "data" its value depends on."""

ROW = "(row)"
"""The name under which the point's coefficients enter a graph, like one more weight."""


class LinearOperands(NamedTuple):
    """The operands of a matrix product that is a linear layer."""

    source: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    has_row_per_unit: bool
    """True for the weight of `linear`. The other products take it transposed."""


def as_function(
    inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node]
) -> Callable[..., Sequence[TorchArgument]]:
    """A function that takes the values of `inputs`, runs `nodes`, and returns `results`."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return fx.GraphModule(torch.nn.Module(), graph).forward


def copied(graph: fx.Graph) -> fx.Graph:
    """A copy of the graph that can be rewritten. It shares the tensors in the nodes' meta."""
    copy = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        copies[node] = copy.node_copy(node, copies.__getitem__)
    return copy


def placeholder(graph: fx.Graph, name: str = "added", **meta: object) -> fx.Node:
    """Adds an input at the start of the graph."""
    with graph.inserting_before():
        node = graph.placeholder(name)
    node.meta.update(meta)
    return node


def dependencies(graph: fx.Graph) -> Dependencies:
    """Finds which of "weight" and "data" each value depends on."""
    depends: Dependencies = {}
    for node in graph.nodes:
        roles = frozenset({"weight", "data"} & node.meta.keys())
        depends[node] = roles.union(*(depends[source] for source in node.all_input_nodes))
    return depends


def prune(graph: fx.Graph) -> None:
    """Removes the nodes that no output needs, inputs included."""
    for node in reversed(graph.nodes):
        if not node.users and node.op != "output":
            graph.erase_node(node)


def operation(node: object) -> OpOverloadPacket | None:
    """The torch operation that a node calls, whatever its overload. None for anything else."""
    target = getattr(node, "target", None)
    return getattr(target, "overloadpacket", None)


def passed_arguments(node: fx.Node) -> tuple[NodeArgument, ...]:
    """The node's positional arguments, as far as they were passed."""
    return node.args


def arguments(node: fx.Node) -> list[NodeArgument]:
    """The positional arguments of a torch operation, with the defaults filled in."""
    assert isinstance(node.target, OpOverload)
    declared = [argument for argument in schema(node.target).arguments if not argument.kwarg_only]
    defaults = [argument.default_value for argument in declared[len(node.args) :]]
    return [*node.args, *defaults]


def insert_before(
    node: fx.Node, function: fx.node.Target, *args: NodeArgument, **kwargs: NodeArgument
) -> fx.Node:
    """Adds a call of `function` just before `node`, and returns the new node."""
    assert callable(function)
    with node.graph.inserting_before(node):
        return node.graph.call_function(function, args, kwargs)


def substitute(node: fx.Node, function: fx.node.Target, *args: NodeArgument) -> fx.Node:
    """Replaces `node` with a call of `function`, and returns the new node. It inherits the meta."""
    replacement = insert_before(node, function, *args)
    replacement.meta.update(node.meta)
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
    return replacement


def has_one_user(node: fx.Node) -> bool:
    return len(node.users) == 1


def is_plain_sum(node: fx.Node) -> bool:
    """Whether `node` adds two different tensors of its own shape and type."""
    alike = [
        source
        for source in node.all_input_nodes
        if all(source.meta.get(key) == node.meta.get(key) for key in ("shape", "dtype"))
    ]
    return node.target is aten.add.Tensor and len(alike) == 2 and not node.kwargs


def linear_operands(node: fx.Node) -> LinearOperands | None:
    """The operands of `node` if it multiplies by a matrix, and adds at most one bias a unit."""
    kind = operation(node)
    if node.kwargs or kind not in (aten.linear, aten.addmm, aten.mm, aten.matmul):
        return None
    if kind is aten.addmm:
        bias, source, weight = arguments(node)
    elif kind is aten.linear:
        source, weight, bias = arguments(node)
    else:
        source, weight = arguments(node)[:2]
        bias = None
    if len(weight.meta.get("shape", ())) != 2:
        return None
    units = node.meta["shape"][-1:]
    if bias and bias.meta.get("shape", units) != units:
        return None
    return LinearOperands(source, weight, bias, has_row_per_unit=kind is aten.linear)
