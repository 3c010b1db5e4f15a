"""How many samples a batch has, and taking some of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Integers
from landscape_service.objective import tree
from landscape_service.objective.batch_format import TARGET_KEYS, Place, at, entries
from landscape_service.objective.objective import Batch


@dataclass(frozen=True)
class Samples:
    """Counts them as the length of one entry of the targets."""

    place: Place = ()

    def __call__(self, targets: Any) -> int:
        counted = at(targets, self.place)
        return 1 if isinstance(counted, Tensor) and not counted.ndim else len(counted)

    def __str__(self) -> str:
        return "samples"


def find_samples(
    given: Sequence[Any], targets: Sequence[Any], named: Place | None
) -> Samples | None:
    """The entry of the targets whose length the most entries of the `given` batches share.

    None if two that fit as well would weigh the batches differently.
    """
    if named is None:
        named = next(((key,) for key in TARGET_KEYS if key in entries(targets[0])), ())
    forms = {
        tree.sketch(batch, most=None): (batch, t) for batch, t in zip(given, targets, strict=True)
    }
    ranked: dict[Samples, tuple[tuple[int, int], Any]] = {}
    for samples in map(Samples, _places(at(targets[0], named), named)):
        try:
            counts = [samples(each) for _, each in forms.values()]
        except (KeyError, TypeError):
            continue
        pairs = list(
            zip(counts, (_fields(batch, given) for batch, _ in forms.values()), strict=True)
        )
        loose, strict = (
            min(sum(count in _lengths(field, dims) for field in fields) for count, fields in pairs)
            for dims in (2, 1)
        )
        ranked[samples] = (loose, strict), np.array(counts) / max(sum(counts), 1)
    best = max((rank for rank, _ in ranked.values()), default=None)
    leaders = {samples: shares for samples, (rank, shares) in ranked.items() if rank == best}
    shares = list(leaders.values())
    is_clear = shares and all(np.allclose(shares[0], other, 1e-9, 0) for other in shares)
    return next(iter(leaders)) if is_clear else None


def _fields(batch: Any, batches: Sequence[Any]) -> list[Any]:
    """A list whose length varies holds samples, and not fields."""
    if isinstance(batch, list | tuple) and (
        len(batch) != len(batches[0]) or len(batch) != len(batches[-1])
    ):
        return [[None] * len(batch)]
    is_text = isinstance(batch, list | tuple) and all(isinstance(item, str) for item in batch)
    return [batch] if is_text else list(entries(batch).values()) or [batch]


def _places(node: Any, place: Place, depth: int = 2) -> Iterator[Place]:
    """Of the tensors, and then of the lists, in `node`."""
    for key, child in list(entries(node).items())[:8] if depth else ():
        yield from _places(child, (*place, key), depth - 1)
    if isinstance(node, Tensor | list | tuple | np.ndarray):
        yield place


def _lengths(node: Any, dims: int) -> set[int]:
    """What its number of samples could be."""
    if isinstance(node, Tensor | np.ndarray):
        return set(node.shape[:dims])
    inner = [found for child in entries(node).values() if (found := _lengths(child, dims))]
    own = {len(node)} if isinstance(node, list | tuple) else set()
    return own | (set.intersection(*inner) if inner else set())


def _holds_samples(node: Any, total: int) -> bool:
    """Whether it is a list with an item for each sample, as opposed to a few fields."""
    if not isinstance(node, list | tuple) or len(node) != total:
        return False
    return not any(isinstance(item, Tensor) and item.shape[:1] == (total,) for item in node)


def some(node: Any, total: int, rows: slice | Integers) -> Any:
    """What has another length than `total` is taken to be common to all samples."""
    if isinstance(node, Tensor | np.ndarray):
        return node[rows] if node.shape[:1] == (total,) else node
    if _holds_samples(node, total):
        kind = list if isinstance(node, list) else tuple
        return kind(node[row] for row in np.arange(total)[rows])
    return tree.rebuilt(node, {k: some(v, total, rows) for k, v in tree.children(node).items()})


def some_of(batch: Batch, total: int, start: int, stop: int) -> Batch:
    inputs, rows = batch.inputs, slice(start, stop)
    if inputs is batch.targets:  # As a measure has it.
        return Batch(*[some(inputs, total, rows)] * 2)
    args, kwargs = inputs
    cut = tuple(some(each, total, rows) for each in args), some(kwargs, total, rows)
    return Batch(cut, some(batch.targets, total, rows))


def joined(nodes: Sequence[Any], scalars_from: int = 0) -> Any:
    """The samples of several batches as one. Raises if their shapes do not allow that."""
    first = nodes[scalars_from]
    if len(nodes) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(list(nodes)) if first.ndim else first
    if isinstance(first, np.ndarray):
        return np.concatenate(nodes)
    if isinstance(first, list | tuple) and _are_samples(nodes):
        return type(first)(item for node in nodes for item in node)
    columns = {key: [tree.children(node)[key] for node in nodes] for key in tree.children(first)}
    return tree.rebuilt(
        first, {key: joined(column, scalars_from) for key, column in columns.items()}
    )


def _are_samples(lists: Sequence[Any]) -> bool:
    items = [item for each in lists for item in each]
    is_uniform = len({type(item) for item in items}) == 1 and not isinstance(
        items[0], Tensor | list | tuple
    )
    return is_uniform or len(set(map(len, lists))) > 1
