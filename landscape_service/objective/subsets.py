"""Nested, seeded subsets of the data, each four times the one before. The last is all of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch

from landscape_service.core.grid import Floats, Integers
from landscape_service.objective import tree
from landscape_service.objective.digests import digest
from landscape_service.objective.objective import Objective
from landscape_service.objective.samples import joined, some

GROWTH = 4
_FEWEST_SAMPLES = 48
_FEWEST_BATCHES = 8
_FEWEST_SUBSETS = 3

Unit = Literal["samples", "batches"]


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
        return len(self.units) / int(self.starts[-1])


@dataclass(frozen=True)
class SubsetBatches(Sequence[Any]):
    """A deal's batches, each gathered when it is asked for."""

    deal: SubsetIndices
    source: Sequence[Any]

    def __len__(self) -> int:
        return len(self.deal)

    def __getitem__(self, index: Any) -> Any:
        starts = self.deal.starts
        units = self.deal.units[self.deal.cuts[index] : self.deal.cuts[index + 1]]
        numbers, firsts = np.unique(np.searchsorted(starts, units, "right") - 1, return_index=True)
        pieces = []
        for number, own in zip(numbers.tolist(), np.split(units, firsts[1:]), strict=True):
            batch, size = self.source[number], int(starts[number + 1] - starts[number])
            pieces.append(batch if len(own) == size else some(batch, size, own - starts[number]))
        return joined(pieces)


@dataclass(frozen=True)
class Subsets:
    parts: Sequence[Mapping[str, SubsetIndices]]
    """For each subset and split, what must be evaluated once the subset before has been."""
    is_additive: bool
    """Whether a part is only what its subset adds. Under recomputed BatchNorm it is all of it."""
    costs: Sequence[float]
    """Of each part, in passes over all the data."""
    averaged: Sequence[int] = ()
    """Columns that prove to be means over samples, in a job of one batch that never had to say."""

    def __len__(self) -> int:
        return len(self.parts)

    @cached_property
    def key(self) -> str:
        """Tallies belong to the subsets that they were taken on."""
        deals = (deal for part in self.parts for deal in part.values())
        return digest(torch.from_numpy(a) for deal in deals for a in (deal.units, deal.cuts))[:16]

    def shares(self, objective: Objective) -> Floats:
        """[parts, columns]: how much of a column's split each part holds."""
        own = [[p[s].share if s in p else 0 for s in objective.splits] for p in self.parts]
        return np.repeat(own, len(objective.metrics), axis=1)


def subsets_of(objective: Objective, unit: Unit) -> Subsets | None:
    """None where they would be unsound, or too few to pay.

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
    is_additive, total = not objective.batchnorm_split, sum(s.samples for s in splits.values())
    parts, costs = [], []
    for index in range(count):
        deals = {name: split.deal(index, count, is_additive) for name, split in splits.items()}
        parts.append({name: deal for name, deal in deals.items() if len(deal.units)})
        costs.append(sum(deal.share * splits[k].samples for k, deal in deals.items()) / total)
    return Subsets(parts, is_additive, costs)


def first_samples_of(objective: Objective, start: int, stop: int) -> dict[str, SubsetIndices]:
    """From each split's first batch, as one batch. `start` and `stop` count thirds of a few."""
    deals = {}
    for name, batches in objective.splits.items():
        third = min((rows := tree.rows(batches[0])) // 3, 4)
        units = np.arange(start * third, stop * third)
        deals[name] = SubsetIndices(units, np.array([0, len(units)]), np.array([0, rows]))
    return deals


class _Split:
    def __init__(self, batches: Sequence[Any], unit: Unit) -> None:
        rows = np.array([tree.rows(batch) for batch in batches])
        self.samples, self._sizes = int(rows.sum()), rows if unit == "samples" else rows * 0 + 1
        self._starts = np.concatenate([[0], np.cumsum(self._sizes)])
        units = int(self._starts[-1])
        fewest = max(_FEWEST_SAMPLES * units / self.samples, _FEWEST_BATCHES)
        self._depth = _nested(units, fewest)
        self.subsets = int(self._depth.max()) + 1
        kinds: dict[Any, int] = {}
        forms = (tree.form(some(b, n, slice(1))) for b, n in zip(batches, rows, strict=True))
        self._kind = np.repeat([kinds.setdefault(form, len(kinds)) for form in forms], self._sizes)

    def deal(self, index: int, count: int, is_additive: bool) -> SubsetIndices:
        """A short split stays at its smallest subset until the others have caught up."""
        first = np.where(self._depth == self.subsets - 1, 0, count - 1 - self._depth)
        units = np.flatnonzero(first == index if is_additive else first <= index)
        units = units[np.argsort(self._kind[units], kind="stable")]
        # Only samples of one form can share a batch.
        edges = np.flatnonzero(np.diff(self._kind[units], prepend=-1, append=-1))
        cuts = [_even_cuts(*run, int(self._sizes.max())) for run in pairwise(edges.tolist())]
        return SubsetIndices(
            units, np.concatenate([*cuts, [len(units)]]).astype(np.int64), self._starts
        )


def _even_cuts(start: int, stop: int, most: int) -> Integers:
    """The starts of batches of nearly one size, so that none is left with a single sample."""
    count = -(-(stop - start) // most)
    sizes = np.full(count, (stop - start) // count) + (np.arange(count) < (stop - start) % count)
    return np.asarray(start + np.cumsum(sizes) - sizes)


def _nested(units: int, fewest: float) -> Integers:
    """For each unit, how many of the smaller subsets hold it.

    Each keeps one at random of every four neighbours, so that sorted data is covered evenly.
    """
    generator = np.random.default_rng(0)
    depth, kept = np.zeros(units, dtype=np.int64), np.arange(units)
    while len(kept) >= GROWTH * fewest:
        groups = np.arange(0, len(kept), GROWTH)
        places = groups + generator.integers(GROWTH, size=len(groups))
        kept = kept[places[places < len(kept)]]
        depth[kept] += 1
    return depth
