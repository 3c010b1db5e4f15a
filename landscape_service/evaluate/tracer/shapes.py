"""Lets traces that differ only in their shapes share one program."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import fx

from landscape_service.evaluate.tracer.graphs import aten, operation, placeholder

_TAKING_SIZES = {
    *(aten.reshape, aten.expand, aten.unflatten, aten.slice, aten.narrow, aten.repeat),
    *(aten.new_zeros, aten.new_ones, aten.new_empty, aten.new_full),
}


def _size_arguments(node: fx.Node) -> Iterator[tuple[str, int]]:
    for position, value in enumerate(node.args if operation(node) in _TAKING_SIZES else ()):
        if isinstance(value, int | list):
            yield f"{node.name}_size_{position}", position


def sizes(graph: fx.Graph) -> dict[str, Any]:
    return {name: node.args[at] for node in graph.nodes for name, at in _size_arguments(node)}


def outline(graph: fx.Graph) -> str:
    """All but the sizes. Rewrites go by what broadcasts, so lengths of one are part of it."""

    def line(node: fx.Node) -> tuple[Any, ...]:
        hidden = {position for _, position in _size_arguments(node)}
        args = [value for position, value in enumerate(node.args) if position not in hidden]
        ones = [length == 1 for length in node.meta.get("shape", ())]
        facts = node.meta.get("identity"), node.meta.get("dtype"), ones
        return getattr(node.target, "__name__", node.target), args, node.kwargs, facts

    return repr(list(map(line, graph.nodes)))


def take_sizes_as_data(graph: fx.Graph, names: Collection[str]) -> None:
    for node in list(graph.nodes):
        for name, position in _size_arguments(node):
            if name in names:
                node.update_arg(position, placeholder(graph, name, data=None))
