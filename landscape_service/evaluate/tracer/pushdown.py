"""Computes only the position that is read, such as a class token, as far back as that is exact."""

import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.core.aliases import TorchArgument
from landscape_service.evaluate.tracer.graphs import (
    NodeArgument,
    arguments,
    aten,
    insert_before,
    passed_arguments,
    prune,
)
from landscape_service.evaluate.tracer.shapes import kept_axes


def push_selections_up(graph: fx.Graph) -> None:
    """Where only one position of a value is read, selects that from its inputs instead.

    The graph is walked backwards, so a selection passes through one operation after another.
    """
    for node in list(reversed(graph.nodes)):
        place = _only_place_read(node)
        if place is None:
            continue
        narrow = _narrowed(node, *place)
        if narrow is None:
            continue
        readers = list(node.users)
        narrow.meta.update(readers[0].meta)
        for reader in readers:
            reader.replace_all_uses_with(narrow)
            graph.erase_node(reader)
        graph.erase_node(node)
    prune(graph)


def _only_place_read(node: fx.Node) -> tuple[int, int] | None:
    """The axis, counted from the end, and the index, if all readers select the same ones."""
    if "shape" not in node.meta:
        return None
    rank = len(node.meta["shape"])
    places: set[tuple[int, int]] = set()
    for reader in node.users:
        if reader.target is not aten.select.int:
            return None
        _, dim, index = passed_arguments(reader)
        places.add((_from_the_end(dim, rank), index))
    return places.pop() if len(places) == 1 else None


def _from_the_end(dim: int, rank: int) -> int:
    return dim % rank - rank


def _narrowed(node: fx.Node, dim: int, index: int) -> fx.Node | None:
    """Adds a node that computes only `node.select(dim, index)`. None if that would not be exact.

    `dim` counts from the end.
    """
    target = node.target
    args = passed_arguments(node)
    rank = len(node.meta["shape"])

    def selected(source: fx.Node, dim: int = dim) -> fx.Node:
        return _selection(source, dim, index, before=node)

    def call(function: fx.node.Target, *args: NodeArgument) -> fx.Node:
        return insert_before(node, function, *args, **node.kwargs)

    tensors = [args[0]] if target is aten.reshape.default else node.all_input_nodes
    has_shapes = all("shape" in source.meta for source in tensors)
    if dim == -1 or "memory_format" in node.kwargs or not has_shapes:
        return None
    if torch.Tag.pointwise in getattr(target, "tags", ()):
        return call(target, *fx.node.map_arg(args, selected))
    is_norm_of_later_axes = target is aten.layer_norm.default and dim < -len(args[1])
    if target in (aten.linear.default, aten.contiguous.default) or is_norm_of_later_axes:
        return call(target, selected(args[0]), *args[1:])
    if target is aten.reshape.default:
        source, sizes = args
        axis = rank + dim
        if axis < kept_axes(node):
            other_sizes = insert_before(node, _without, sizes, dim)
            source_dim = axis - len(source.meta["shape"])
            return call(target, selected(source, source_dim), other_sizes)
    if target is aten.transpose.int:
        first, second = sorted(_from_the_end(swapped, rank) for swapped in args[1:])
        if second == first + 1 and dim in (first, second):
            source_dim = second if dim == first else first
            return call(aten.alias.default, selected(args[0], source_dim))
    if target is aten.scaled_dot_product_attention.default and dim == -2:
        query, key, value, mask, dropout, is_causal = arguments(node)
        if not (dropout or is_causal):
            one_query = selected(query)
            its_mask = None if mask is None else selected(mask)
            return call(_attention_of_one, one_query, key, value, its_mask)
    return None


def _selection(source: fx.Node, dim: int, index: int, before: fx.Node) -> fx.Node:
    """The part of `source` that broadcasting would put at `index` along the negative `dim`."""
    shape = list(source.meta["shape"])
    if len(shape) < -dim:
        return source
    length = shape.pop(dim)
    part = insert_before(before, aten.select.int, source, dim, index if length > 1 else 0)
    part.meta.update(shape=torch.Size(shape), dtype=source.meta["dtype"])
    return part


def _without(sizes: list[int], dim: int) -> list[int]:
    """The sizes of all the axes but `dim`, which is not -1."""
    return [*sizes[:dim], *sizes[dim + 1 :]]


def _attention_of_one(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: TorchArgument
) -> Tensor:
    """Attention for a single query. It, its mask and the result have no axis of queries."""
    query = query.unsqueeze(-2)
    if mask is not None:
        mask = mask.unsqueeze(-2)
    return functional.scaled_dot_product_attention(query, key, value, mask, **options).squeeze(-2)
