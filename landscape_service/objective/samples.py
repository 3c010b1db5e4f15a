"""How many samples a batch has, and taking some of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.aliases import Targets, Tree, UserBatch
from landscape_service.core.grid import Floats, Integers
from landscape_service.objective import tree
from landscape_service.objective.batch_format import TARGET_KEYS, Place, at, entries, is_text
from landscape_service.objective.objective import Batch

_MOST_ENTRIES = 8  # Of each container, among which the one that counts the samples is sought.


@dataclass(frozen=True)
class Samples:
    """Counts a batch's samples, as the length of one entry of its targets."""

    place: Place = ()

    def __call__(self, targets: Targets) -> int:
        counted = at(targets, self.place)
        return 1 if isinstance(counted, Tensor) and not counted.ndim else len(counted)

    def __str__(self) -> str:
        return "samples"


def find_samples(
    batches: Sequence[UserBatch], targets: Sequence[Targets], named: Place | None
) -> Samples | None:
    """Finds the entry of the targets whose length the most entries of the batches share.

    It is sought within the place `named`. None if two that fit as well would weigh the batches
    differently.
    """
    if named is None:
        named = next(((key,) for key in TARGET_KEYS if key in entries(targets[0])), ())
    one_of_each_form = {
        tree.sketch(batch, most=None): (batch, its_targets)
        for batch, its_targets in zip(batches, targets, strict=True)
    }.values()
    fields = [_fields(batch, batches) for batch, _ in one_of_each_form]
    ranks: dict[Samples, tuple[int, int]] = {}
    shares: dict[Samples, Floats] = {}
    for samples in map(Samples, _places(at(targets[0], named), named)):
        try:
            counts = [samples(its_targets) for _, its_targets in one_of_each_form]
        except (KeyError, TypeError):
            continue
        # Samples may lie along a second axis, as in sequences, but the first breaks a tie.
        ranks[samples] = _agreement(counts, fields, dims=2), _agreement(counts, fields, dims=1)
        shares[samples] = np.array(counts) / max(sum(counts), 1)
    if not ranks:
        return None
    best = max(ranks.values())
    leaders = [samples for samples, rank in ranks.items() if rank == best]
    first = leaders[0]
    is_clear = all(np.allclose(shares[first], shares[each], rtol=1e-9, atol=0) for each in leaders)
    return first if is_clear else None


def _agreement(counts: Sequence[int], fields: Sequence[list[Tree]], dims: int) -> int:
    """How many fields have their batch's count as a length, in the batch where the fewest do."""
    return min(
        sum(count in _lengths(field, dims) for field in its_fields)
        for count, its_fields in zip(counts, fields, strict=True)
    )


def _fields(batch: UserBatch, batches: Sequence[UserBatch]) -> list[Tree]:
    """The fields of one of `batches`. A list whose length varies is one field, of samples."""
    if isinstance(batch, list | tuple):
        if len(batch) != len(batches[0]) or len(batch) != len(batches[-1]):
            return [[None] * len(batch)]  # Only its length counts, and not those of its items.
        if is_text(batch):
            return [batch]
    return list(entries(batch).values()) or [batch]


def _places(node: Tree, place: Place, depth: int = 2) -> Iterator[Place]:
    """Yields the places of the tensors, arrays and lists in `node`, inner ones first."""
    if depth:
        for key, child in list(entries(node).items())[:_MOST_ENTRIES]:
            yield from _places(child, (*place, key), depth - 1)
    if isinstance(node, Tensor | list | tuple | np.ndarray):
        yield place


def _lengths(node: Tree, dims: int) -> set[int]:
    """The numbers of samples that `node` could hold, along a tensor's first `dims` axes."""
    if isinstance(node, Tensor | np.ndarray):
        return set(node.shape[:dims])
    by_child = [_lengths(child, dims) for child in entries(node).values()]
    known = [lengths for lengths in by_child if lengths]
    common = set.intersection(*known) if known else set()
    if isinstance(node, list | tuple):
        common.add(len(node))
    return common


def _holds_samples(node: Tree, total: int) -> bool:
    """Whether it is a list with an item for each sample, as opposed to a few fields."""
    if not isinstance(node, list | tuple) or len(node) != total:
        return False
    return not any(isinstance(item, Tensor) and item.shape[:1] == (total,) for item in node)


def some(node: Tree, total: int, rows: slice | Integers) -> Tree:
    """Takes some `rows` of `total` samples. What has another length is common to all of them."""
    if isinstance(node, Tensor | np.ndarray):
        return node[rows] if node.shape[:1] == (total,) else node
    if _holds_samples(node, total):
        kind = list if isinstance(node, list) else tuple
        return kind(node[row] for row in np.arange(total)[rows])
    children = {key: some(child, total, rows) for key, child in tree.children(node).items()}
    return tree.rebuilt(node, children)


def some_of(batch: Batch, total: int, start: int, stop: int) -> Batch:
    """The samples from `start` to `stop` of a divided batch that has `total`."""
    rows = slice(start, stop)
    targets = some(batch.targets, total, rows)
    if batch.inputs is batch.targets:  # As a measure has it.
        return Batch(targets, targets)
    args, kwargs = batch.inputs
    args = tuple(some(argument, total, rows) for argument in args)
    return Batch((args, some(kwargs, total, rows)), targets)


def joined(nodes: Sequence[Tree], scalars_from: int = 0) -> Tree:
    """The samples of several batches as one. Raises if their shapes do not allow that.

    What is not by sample, such as a scalar, is taken from the batch `scalars_from`.
    """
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
    children = {key: joined(column, scalars_from) for key, column in columns.items()}
    return tree.rebuilt(first, children)


def _are_samples(lists: Sequence[Sequence[object]]) -> bool:
    """Whether lists hold samples, not fields: their lengths vary, or their items are all alike.

    Tensors and lists that are alike could be fields too.
    """
    if len(set(map(len, lists))) > 1:
        return True
    items = [item for each in lists for item in each]
    have_one_type = len({type(item) for item in items}) == 1
    return have_one_type and not isinstance(items[0], Tensor | list | tuple)
