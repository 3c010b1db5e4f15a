"""Lets traces that differ only in their shapes share one program."""

from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import Any

from torch import fx

from landscape_service.evaluate.tracer.graphs import aten, operation, placeholder

_TAKING_SIZES = {
    *(aten.reshape, aten.expand, aten.unflatten, aten.slice, aten.narrow, aten.repeat),
    *(aten.new_zeros, aten.new_ones, aten.new_empty, aten.new_full),
}
_CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv_transpose2d}


def _size_arguments(node: fx.Node) -> Iterator[tuple[str, int]]:
    for position, value in enumerate(node.args if operation(node) in _TAKING_SIZES else ()):
        if isinstance(value, int | list):
            yield f"{node.name}_size_{position}", position


def sizes(graph: fx.Graph) -> dict[str, Any]:
    return {name: node.args[at] for node in graph.nodes for name, at in _size_arguments(node)}


def kept_axes(reshape: Any) -> int:
    """How many leading axes it leaves as they are."""
    pairs = zip(reshape.args[0].meta["shape"], reshape.meta["shape"], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _relied_on(node: Any) -> Any:
    if node.target is aten.reshape.default:
        return kept_axes(node)
    return node.args[1].meta["shape"] if operation(node) in _CONVOLUTIONS else None


def outline(graph: fx.Graph) -> str:
    """All but the sizes. Whatever a rewrite needs to know of a shape to be right is part of it."""

    def line(node: fx.Node) -> tuple[Any, ...]:
        hidden = {position for _, position in _size_arguments(node)}
        args = [value for position, value in enumerate(node.args) if position not in hidden]
        ones = [length == 1 for length in node.meta.get("shape", ())]
        facts = node.meta.get("identity"), node.meta.get("dtype"), ones, _relied_on(node)
        return getattr(node.target, "__name__", node.target), args, node.kwargs, facts

    return repr(list(map(line, graph.nodes)))


def take_sizes_as_data(graph: fx.Graph, names: Collection[str]) -> None:
    for node in list(graph.nodes):
        for name, position in _size_arguments(node):
            if name in names:
                node.update_arg(position, placeholder(graph, name, data=None))
