"""Nested, seeded subsets of the data, each four times the one before. The last is all of it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch

from landscape_service.core.aliases import UserBatch
from landscape_service.core.grid import Floats, Integers
from landscape_service.objective import tree
from landscape_service.objective.digests import digest
from landscape_service.objective.objective import Objective
from landscape_service.objective.samples import joined, some

GROWTH = 4
_FEWEST_SAMPLES = 48  # In the smallest subset.
_FEWEST_BATCHES = 8  # In the smallest subset, where batches stay whole.
_FEWEST_SUBSETS = 3  # Fewer do not pay.

Unit = Literal["samples", "batches"]
"""What subsets are made of: single samples, or the user's batches as they are."""


@dataclass(frozen=True)
class SubsetIndices:
    """Some units of a split, as new batches."""

    units: Integers
    cuts: Integers
    """Where each new batch starts among `units`, and then their end."""
    starts: Integers
    """Where each of the user's batches starts among all the split's units, and then their end."""

    def __len__(self) -> int:
        return len(self.cuts) - 1

    @property
    def share(self) -> float:
        """The fraction of the split's units that these are."""
        return len(self.units) / int(self.starts[-1])


@dataclass(frozen=True)
class SubsetBatches(Sequence[UserBatch]):
    """The batches that some indices describe, each gathered from `source` when it is asked for."""

    indices: SubsetIndices
    source: Sequence[UserBatch]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> UserBatch:
        starts = self.indices.starts
        cuts = self.indices.cuts
        units = self.indices.units[cuts[index] : cuts[index + 1]]
        batch_of_unit = np.searchsorted(starts, units, "right") - 1
        numbers, firsts = np.unique(batch_of_unit, return_index=True)
        pieces = []
        for number, its_units in zip(numbers.tolist(), np.split(units, firsts[1:]), strict=True):
            batch = self.source[number]
            size = int(starts[number + 1] - starts[number])
            if len(its_units) != size:
                batch = some(batch, size, its_units - starts[number])
            pieces.append(batch)
        return joined(pieces)


@dataclass(frozen=True)
class Subsets:
    """The nested subsets of all splits, as the parts in which they are evaluated."""

    parts: Sequence[Mapping[str, SubsetIndices]]
    """For each subset and split, what must be evaluated once the subset before has been."""
    is_additive: bool
    """Whether a part is only what its subset adds. Under recomputed BatchNorm it is all of it."""
    costs: Sequence[float]
    """The cost of each part, in passes over all the data."""
    averaged: Sequence[int] = ()
    """Columns that prove to be means over samples, in a job of one batch that never had to say."""

    def __len__(self) -> int:
        return len(self.parts)

    @cached_property
    def key(self) -> str:
        """A digest of the subsets, since tallies belong to those that they were taken on."""
        all_indices = [indices for part in self.parts for indices in part.values()]
        arrays = (array for indices in all_indices for array in (indices.units, indices.cuts))
        return digest(map(torch.from_numpy, arrays))[:16]

    def shares(self, objective: Objective) -> Floats:
        """How much of each column's split each part holds, as [parts, columns]."""
        by_split = [
            [part[split].share if split in part else 0 for split in objective.splits]
            for part in self.parts
        ]
        return np.repeat(by_split, len(objective.metrics), axis=1)


def subsets_of(objective: Objective, unit: Unit) -> Subsets | None:
    """The subsets of an objective's data, or None where they would be unsound or too few to pay.

    Whether the batches may be taken apart is for the caller to verify.
    """
    if objective.inferred.random or not replace(objective, batchnorm_split=None).is_divisible:
        return None
    if unit == "samples" and min(tree.rows(split[0]) for split in objective.splits.values()) < 3:
        return None  # `first_samples_of` could not show that samples are independent.
    splits = {name: _Split(batches, unit) for name, batches in objective.splits.items()}
    count = max(split.subsets for split in splits.values())
    if count < _FEWEST_SUBSETS:
        return None
    is_additive = not objective.batchnorm_split
    all_samples = sum(split.samples for split in splits.values())
    parts = []
    costs = []
    for index in range(count):
        part = {name: split.deal(index, count, is_additive) for name, split in splits.items()}
        samples = sum(indices.share * splits[name].samples for name, indices in part.items())
        parts.append({name: indices for name, indices in part.items() if len(indices.units)})
        costs.append(samples / all_samples)
    return Subsets(parts, is_additive, costs)


def first_samples_of(objective: Objective, start: int, stop: int) -> dict[str, SubsetIndices]:
    """Some of the first samples of each split, as one batch.

    Up to twelve samples of the first batch are cut into thirds, which `start` and `stop` count.
    """
    part = {}
    for name, batches in objective.splits.items():
        rows = tree.rows(batches[0])
        third = min(rows // 3, 4)
        units = np.arange(start * third, stop * third)
        part[name] = SubsetIndices(units, np.array([0, len(units)]), np.array([0, rows]))
    return part


class _Split:
    """Assigns the units of one split to its nested subsets."""

    def __init__(self, batches: Sequence[UserBatch], unit: Unit) -> None:
        rows = np.array([tree.rows(batch) for batch in batches])
        self.samples = int(rows.sum())
        self._units_per_batch = rows if unit == "samples" else np.ones_like(rows)
        self._starts = np.concatenate([[0], np.cumsum(self._units_per_batch)])
        units = int(self._starts[-1])
        fewest_units = max(_FEWEST_SAMPLES * units / self.samples, _FEWEST_BATCHES)
        self._depth = _nesting_depths(units, fewest_units)
        self.subsets = int(self._depth.max()) + 1
        self._form_of_unit = np.repeat(_form_numbers(batches, rows), self._units_per_batch)

    def deal(self, index: int, count: int, is_additive: bool) -> SubsetIndices:
        """The units of the subset `index` of `count` or, if `is_additive`, only those it adds.

        A short split stays at its smallest subset until the others have caught up.
        """
        is_in_smallest = self._depth == self.subsets - 1
        joins_at = np.where(is_in_smallest, 0, count - 1 - self._depth)
        units = np.flatnonzero(joins_at == index if is_additive else joins_at <= index)
        # Only samples of one form can share a batch.
        units = units[np.argsort(self._form_of_unit[units], kind="stable")]
        edges = np.flatnonzero(np.diff(self._form_of_unit[units], prepend=-1, append=-1))
        largest = int(self._units_per_batch.max())
        starts = [_even_cuts(start, stop, largest) for start, stop in pairwise(edges.tolist())]
        cuts = np.concatenate([*starts, [len(units)]]).astype(np.int64)
        return SubsetIndices(units, cuts, self._starts)


def _form_numbers(batches: Sequence[UserBatch], rows: Integers) -> list[int]:
    """A number for each batch, which is equal for batches whose samples have one form."""
    numbers: dict[Hashable, int] = {}
    forms = (
        tree.form(some(batch, size, slice(1))) for batch, size in zip(batches, rows, strict=True)
    )
    return [numbers.setdefault(form, len(numbers)) for form in forms]


def _even_cuts(start: int, stop: int, most: int) -> Integers:
    """The starts of batches of nearly one size, so that none is left with a single sample."""
    count = math.ceil((stop - start) / most)
    size, remainder = divmod(stop - start, count)
    sizes = np.full(count, size)
    sizes[:remainder] += 1
    return np.asarray(start + np.cumsum(sizes) - sizes)


def _nesting_depths(units: int, fewest: float) -> Integers:
    """Counts for each unit how many of the smaller subsets hold it.

    Each keeps one at random of every four neighbours, so that sorted data is covered evenly.
    """
    generator = np.random.default_rng(0)
    depth = np.zeros(units, dtype=np.int64)
    kept = np.arange(units)
    while len(kept) >= GROWTH * fewest:
        groups = np.arange(0, len(kept), GROWTH)
        places = groups + generator.integers(GROWTH, size=len(groups))
        kept = kept[places[places < len(kept)]]
        depth[kept] += 1
    return depth
