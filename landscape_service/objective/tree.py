"""The tensors inside batches and outputs, whatever containers hold them."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.errors import listed

_Builder = Callable[[Iterator[Any]], Any]


def flatten(tree: Any, leaf: Any = Tensor) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves of `tree`, and a function that builds a like tree around other leaves.

    Unlike torch's pytrees this enters any object, so that no tensor can hide from a copy.
    """
    leaves: list[Any] = []
    build = _visit(tree, leaf, leaves, ())
    return leaves, lambda new: build(iter(new))


def _visit(node: Any, leaf: Any, leaves: list[Any], parents: tuple[int, ...]) -> _Builder:
    if isinstance(node, leaf):
        leaves.append(node)
        return next
    found, inside = len(leaves), (*parents, id(node))
    entries = {} if id(node) in parents else children(node)
    builders = {key: _visit(child, leaf, leaves, inside) for key, child in entries.items()}
    if len(leaves) == found:
        return lambda _: node
    if callable(node):
        return partial(_copied_around, node, leaves[found:])
    refill = _refiller(node)
    return lambda new: refill({key: build(new) for key, build in builders.items()})


def children(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    is_code = inspect.isroutine(node) or isinstance(node, type | nn.Module | partial | ModuleType)
    return {} if is_code else getattr(node, "__dict__", {})


def _copied_around(node: Any, old: list[Any], new: Iterator[Any]) -> Any:
    """For objects, such as graphs, whose parts point back to them."""
    return copy.deepcopy(node, {id(leaf): next(new) for leaf in old})


def rebuilt(node: Any, entries: dict[Any, Any]) -> Any:
    """A like container around other children."""
    return _refiller(node)(entries) if entries else node


def _refiller(node: Any) -> Callable[[dict[Any, Any]], Any]:
    kind = type(node)
    if isinstance(node, list | tuple):
        make = getattr(kind, "_make", kind)
        return lambda entries: make(entries.values())
    if kind is dict or (isinstance(node, Mapping) and not isinstance(node, MutableMapping)):
        return dict

    def refill(entries: dict[Any, Any]) -> Any:
        twin = copy.copy(node)
        target = twin if isinstance(twin, MutableMapping) else vars(twin)
        for key, value in entries.items():
            target[key] = value
        return twin

    return refill


def tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, list | tuple) or type(tree) is dict:  # Nearly all are, and this is quick.
        inside = tree.values() if type(tree) is dict else tree
        return [tensor for child in inside for tensor in tensors(child)]
    return flatten(tree)[0]


def form(node: Any, parents: tuple[int, ...] = ()) -> Hashable:
    """Equal for trees that differ only in the values of their tensors."""
    if isinstance(node, Tensor):
        return node.shape, node.dtype, node.layout, node.device
    if isinstance(node, int | float | str | None):
        return repr(node)
    if isinstance(node, list | tuple):
        return type(node), *[form(child, parents) for child in node]
    inside = {} if id(node) in parents else children(node)
    if not (inside or isinstance(node, Mapping)):
        return id(node)
    return type(node), *[(k, form(v, (*parents, id(node)))) for k, v in inside.items()]


def mapped(function: Callable[[Any], Any], tree: Any, leaf: Any = Tensor) -> Any:
    if isinstance(tree, leaf):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([mapped(function, child, leaf) for child in tree])
    if type(tree) is dict:
        return {key: mapped(function, child, leaf) for key, child in tree.items()}
    leaves, build = flatten(tree, leaf)
    return build([function(each) for each in leaves])


def cloned(tree: Any) -> Any:
    return mapped(Tensor.clone, tree)


def byte_count(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(tree))


def rows(tree: Any) -> int:
    """The number of samples: the length of the first tensor that has one."""
    return next((len(tensor) for tensor in tensors(tree) if tensor.ndim), 1)


def sliced(tree: Any, start: int, stop: int) -> Any:
    """Some of the samples. Tensors of another length are taken to be common to all of them."""
    total = rows(tree)
    return mapped(lambda t: t[start:stop] if t.shape[:1] == (total,) else t, tree)


def pieces(tree: Any, size: int | None) -> list[Any]:
    """`tree` in slices of at most `size` samples."""
    if size is None or rows(tree) <= size:
        return [tree]
    return [sliced(tree, start, start + size) for start in range(0, rows(tree), size)]


def joined(trees: Sequence[Any]) -> Any:
    if len(trees) == 1:
        return trees[0]
    build = flatten(trees[0])[1]
    return build([torch.cat(parts) for parts in zip(*map(tensors, trees), strict=True)])


def sketch(tree: Any, most: int | None = 8) -> str:
    """Its form for a message, such as (float32[8, 4], int64[8])."""
    if isinstance(tree, Tensor):
        return f"{str(tree.dtype).removeprefix('torch.')}{list(tree.shape)}"
    if not (tensors(tree) or isinstance(tree, tuple | Mapping)):
        return type(tree).__name__ + (
            f"[{len(tree)}]" if isinstance(tree, list | np.ndarray) else ""
        )
    parts = [
        f"{k}: {sketch(v, most)}" if isinstance(k, str) else sketch(v, most)
        for k, v in children(tree).items()
    ]
    return f"({listed(parts, most or len(parts))})"
