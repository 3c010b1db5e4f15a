"""Computes only the position that is read, such as a class token, as far back as that is exact."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.evaluate.tracer.graphs import arguments, aten, insert_before, prune
from landscape_service.evaluate.tracer.shapes import kept_axes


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
        if len(places) == 1 and (call := _narrowed(node, *places.pop())):
            narrow = insert_before(node, *call, **node.kwargs)
            narrow.meta.update(readers[0].meta)
            for reader in readers:
                reader.replace_all_uses_with(narrow)
                graph.erase_node(reader)
            graph.erase_node(node)
    prune(graph)


def _narrowed(node: Any, dim: int, index: int) -> Any:
    """The function and the arguments that give that part. `dim` counts from the end."""

    def selected(source: fx.Node, dim: int = dim) -> fx.Node:
        shape = list(source.meta["shape"])
        if len(shape) < -dim:
            return source
        part = insert_before(node, aten.select.int, source, dim, index if shape.pop(dim) > 1 else 0)
        part.meta.update(shape=torch.Size(shape), dtype=source.meta["dtype"])
        return part

    tensors = [node.args[0]] if node.target is aten.reshape.default else node.all_input_nodes
    if (
        dim == -1
        or "memory_format" in node.kwargs
        or not all("shape" in source.meta for source in tensors)
    ):
        return None
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return node.target, *fx.node.map_arg(node.args, selected)
    target, rank = node.target, len(node.meta["shape"])
    if target in (aten.linear.default, aten.contiguous.default) or (
        target is aten.layer_norm.default and dim < -len(node.args[1])
    ):
        return target, selected(node.args[0]), *node.args[1:]
    if target is aten.reshape.default:
        source, kept = node.args[0], rank + dim + 1
        if kept <= kept_axes(node):
            sizes = insert_before(node, _without, node.args[1], dim)
            return target, selected(source, kept - 1 - len(source.meta["shape"])), sizes
    if target is aten.transpose.int:
        first, second = sorted(each % rank - rank for each in node.args[1:])
        if second == first + 1 and dim in (first, second):
            return aten.alias.default, selected(node.args[0], first + second - dim)
    if target is aten.scaled_dot_product_attention.default and dim == -2:
        query, key, value, mask, dropout, is_causal = arguments(node)
        if not (dropout or is_causal):
            return _attention_of_one, selected(query), key, value, mask and selected(mask)
    return None


def _without(sizes: list[int], dim: int) -> list[int]:
    return [*sizes[:dim], *sizes[dim + 1 :]]


def _attention_of_one(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    given = query.unsqueeze(-2), key, value, None if mask is None else mask.unsqueeze(-2)
    return functional.scaled_dot_product_attention(*given, **options).squeeze(-2)
