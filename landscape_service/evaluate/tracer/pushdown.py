"""Computes only the position that is read, such as a class token, as far back as that is exact."""

from typing import Any

import torch
from torch import fx

from landscape_service.evaluate.tracer.graphs import aten, insert_before, prune


def push_selections_up(graph: fx.Graph) -> None:
    for node in list(reversed(graph.nodes)):
        readers: list[Any] = list(node.users)
        if (
            not readers
            or "shape" not in node.meta
            or any(reader.target is not aten.select.int for reader in readers)
        ):
            continue
        rank = len(node.meta["shape"])
        places = {(reader.args[1] % rank - rank, reader.args[2]) for reader in readers}
        if len(places) == 1 and (args := _selected_arguments(node, *places.pop())):
            narrow = insert_before(node, node.target, *args, **node.kwargs)
            narrow.meta.update(readers[0].meta)
            for reader in readers:
                reader.replace_all_uses_with(narrow)
                graph.erase_node(reader)
            graph.erase_node(node)
    prune(graph)


def _selected_arguments(node: Any, dim: int, index: int) -> Any:
    """`dim` counts from the end, as broadcasting does."""

    def selected(source: fx.Node) -> fx.Node:
        shape = list(source.meta["shape"])
        if len(shape) < -dim:
            return source
        part = insert_before(node, aten.select.int, source, dim, index if shape.pop(dim) > 1 else 0)
        part.meta.update(shape=torch.Size(shape), dtype=source.meta["dtype"])
        return part

    if dim == -1 or not all("shape" in source.meta for source in node.all_input_nodes):
        return None
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return fx.node.map_arg(node.args, selected)
    if node.target is aten.linear.default or (
        node.target is aten.layer_norm.default and dim < -len(node.args[1])
    ):
        return selected(node.args[0]), *node.args[1:]
    return None
