"""Lets traces that differ only in their shapes share one program."""

from collections.abc import Collection, Iterator

from torch import fx

from landscape_service.evaluate.tracer.graphs import aten, operation, passed_arguments, placeholder

Sizes = dict[str, int | list[int]]
"""The arguments of a graph's operations that are sizes, each under a name of its own."""

_TAKING_SIZES = {
    *(aten.reshape, aten.expand, aten.unflatten, aten.slice, aten.narrow, aten.repeat),
    *(aten.new_zeros, aten.new_ones, aten.new_empty, aten.new_full),
}
_CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv_transpose2d}


def _size_arguments(node: fx.Node) -> Iterator[tuple[str, int]]:
    """A name and the position of each argument of `node` that is a size or a list of sizes."""
    if operation(node) not in _TAKING_SIZES:
        return
    for position, value in enumerate(node.args):
        if isinstance(value, int | list):
            yield f"{node.name}_size_{position}", position


def sizes(graph: fx.Graph) -> Sizes:
    """The sizes that the graph's operations were given, which its outline leaves out."""
    return {
        name: node.args[position]
        for node in graph.nodes
        for name, position in _size_arguments(node)
    }


def kept_axes(reshape: fx.Node) -> int:
    """The number of leading axes that a reshape leaves as they are."""
    source = passed_arguments(reshape)[0]
    count = 0
    for before, after in zip(source.meta["shape"], reshape.meta["shape"], strict=False):
        if before != after:
            break
        count += 1
    return count


def _relied_on(node: fx.Node) -> object:
    """What rewrites rely on in the shapes around `node`, if anything."""
    if node.target is aten.reshape.default:
        return kept_axes(node)
    if operation(node) in _CONVOLUTIONS:
        weight = passed_arguments(node)[1]
        return weight.meta["shape"]
    return None


def outline(graph: fx.Graph) -> str:
    """Describes all of a graph but its sizes. Graphs with one outline can share a program.

    Whatever a rewrite needs to know of a shape to be right is part of it.
    """
    return repr([_node_outline(node) for node in graph.nodes])


def _node_outline(node: fx.Node) -> tuple[object, ...]:
    name = getattr(node.target, "__name__", node.target)
    size_positions = {position for _, position in _size_arguments(node)}
    args = [value for position, value in enumerate(node.args) if position not in size_positions]
    broadcasts = [length == 1 for length in node.meta.get("shape", ())]
    facts = node.meta.get("identity"), node.meta.get("dtype"), broadcasts, _relied_on(node)
    return name, args, node.kwargs, facts


def take_sizes_as_data(graph: fx.Graph, names: Collection[str]) -> None:
    """Turns the named sizes from constants into inputs of the graph."""
    for node in list(graph.nodes):
        for name, position in _size_arguments(node):
            if name in names:
                node.update_arg(position, placeholder(graph, name, data=None))
