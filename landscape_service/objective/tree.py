"""The tensors inside batches and outputs, whatever containers hold them."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from types import ModuleType, UnionType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.aliases import Tree
from landscape_service.core.errors import listed

Leaf: TypeAlias = Any
"""A value at which a walk stops: a tensor, unless the caller names other types."""

ChildKey: TypeAlias = Any
"""A position, an attribute's name, or whatever a user's mapping has as a key."""

_Builder = Callable[[Iterator[Leaf]], Tree]


def flatten(
    tree: Tree, leaf: type | UnionType = Tensor
) -> tuple[list[Leaf], Callable[[Sequence[Leaf]], Tree]]:
    """The leaves of `tree`, and a function that builds a like tree around other leaves.

    Unlike torch's pytrees this enters any object, so that no tensor can hide from a copy.
    """
    leaves: list[Leaf] = []
    build = _visit(tree, leaf, leaves, ())
    return leaves, lambda new_leaves: build(iter(new_leaves))


def _visit(
    node: Tree, leaf: type | UnionType, leaves: list[Leaf], parents: tuple[int, ...]
) -> _Builder:
    """Appends the leaves of `node` to `leaves`, and returns a function that rebuilds `node`.

    `parents` are the ids of the containers around it, by which a cycle is noticed.
    """
    if isinstance(node, leaf):
        leaves.append(node)
        return next
    first_leaf = len(leaves)
    lineage = (*parents, id(node))
    entries = {} if id(node) in parents else children(node)
    builders = {key: _visit(child, leaf, leaves, lineage) for key, child in entries.items()}
    if len(leaves) == first_leaf:
        return lambda _: node
    if callable(node):
        return partial(_copied_around, node, leaves[first_leaf:])
    refill = _refiller(node)
    return lambda new_leaves: refill({key: build(new_leaves) for key, build in builders.items()})


def children(node: object) -> Mapping[ChildKey, Tree]:
    """What a container or an object holds, by key, position or attribute. Code holds nothing."""
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    is_code = inspect.isroutine(node) or isinstance(node, type | nn.Module | partial | ModuleType)
    return {} if is_code else getattr(node, "__dict__", {})


def _copied_around(node: Tree, old_leaves: list[Leaf], new_leaves: Iterator[Leaf]) -> Tree:
    """A deep copy with other leaves, for objects such as graphs whose parts point back to them."""
    return copy.deepcopy(node, {id(leaf): next(new_leaves) for leaf in old_leaves})


def rebuilt(node: Tree, entries: dict[ChildKey, Tree]) -> Tree:
    """A container like `node`, with `entries` as its children."""
    return _refiller(node)(entries) if entries else node


def _refiller(node: Tree) -> Callable[[dict[ChildKey, Tree]], Tree]:
    """A function that builds a container like `node` around other children."""
    kind = type(node)
    if isinstance(node, list | tuple):
        make = getattr(kind, "_make", kind)  # A named tuple has `_make`.
        return lambda entries: make(entries.values())
    if kind is dict or (isinstance(node, Mapping) and not isinstance(node, MutableMapping)):
        return dict

    def refill(entries: dict[ChildKey, Tree]) -> Tree:
        twin = copy.copy(node)
        target = twin if isinstance(twin, MutableMapping) else vars(twin)
        for key, value in entries.items():
            target[key] = value
        return twin

    return refill


def tensors(tree: Tree) -> list[Tensor]:
    """Every tensor in `tree`, in the order of `flatten`."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, list | tuple) or type(tree) is dict:  # Nearly all are, and this is quick.
        inside = tree.values() if type(tree) is dict else tree
        return [tensor for child in inside for tensor in tensors(child)]
    return flatten(tree)[0]


def form(node: Tree, parents: tuple[int, ...] = ()) -> Hashable:
    """A key that is equal for trees that differ only in the values of their tensors."""
    if isinstance(node, Tensor):
        return node.shape, node.dtype, node.layout, node.device
    if isinstance(node, int | float | str | None):
        return repr(node)
    if isinstance(node, list | tuple):
        return type(node), *[form(child, parents) for child in node]
    inside = {} if id(node) in parents else children(node)
    if not (inside or isinstance(node, Mapping)):
        return id(node)
    lineage = (*parents, id(node))
    return type(node), *[(key, form(child, lineage)) for key, child in inside.items()]


def mapped(function: Callable[[Leaf], object], tree: Tree, leaf: type | UnionType = Tensor) -> Tree:
    """A like tree, with `function` applied to each leaf."""
    if isinstance(tree, leaf):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([mapped(function, child, leaf) for child in tree])
    if type(tree) is dict:
        return {key: mapped(function, child, leaf) for key, child in tree.items()}
    leaves, build = flatten(tree, leaf)
    return build([function(each) for each in leaves])


def cloned(tree: Tree) -> Tree:
    return mapped(Tensor.clone, tree)


def byte_count(tree: Tree) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(tree))


def rows(tree: Tree) -> int:
    """The number of samples: the length of the first tensor that has one."""
    return next((len(tensor) for tensor in tensors(tree) if tensor.ndim), 1)


def sliced(tree: Tree, start: int, stop: int) -> Tree:
    """The samples from `start` to `stop`. A tensor of another length is common to all samples."""
    total = rows(tree)
    return mapped(lambda t: t[start:stop] if t.shape[:1] == (total,) else t, tree)


def pieces(tree: Tree, size: int | None) -> list[Tree]:
    """`tree` in slices of at most `size` samples."""
    if size is None or rows(tree) <= size:
        return [tree]
    return [sliced(tree, start, start + size) for start in range(0, rows(tree), size)]


def joined(trees: Sequence[Tree]) -> Tree:
    """One tree like the first, whose tensors are those of all the trees concatenated."""
    if len(trees) == 1:
        return trees[0]
    build = flatten(trees[0])[1]
    return build([torch.cat(parts) for parts in zip(*map(tensors, trees), strict=True)])


def sketch(tree: Tree, most: int | None = 8) -> str:
    """The form of `tree` for a message, such as (float32[8, 4], int64[8]).

    At most `most` children of each container are shown.
    """
    if isinstance(tree, Tensor):
        return f"{str(tree.dtype).removeprefix('torch.')}{list(tree.shape)}"
    if not (tensors(tree) or isinstance(tree, tuple | Mapping)):
        length = f"[{len(tree)}]" if isinstance(tree, list | np.ndarray) else ""
        return type(tree).__name__ + length
    parts = []
    for key, child in children(tree).items():
        label = f"{key}: " if isinstance(key, str) else ""
        parts.append(label + sketch(child, most))
    return f"({listed(parts, most or len(parts))})"
