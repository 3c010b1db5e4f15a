"""Whether a refinement may use subsets of the data, and what has been measured on them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import get_args

import numpy as np

from landscape_service.core.grid import Floats, Integers, Mask
from landscape_service.core.tally import Tally
from landscape_service.evaluate.feed import batch_count
from landscape_service.evaluate.verify import reproduces
from landscape_service.objective import tree
from landscape_service.objective.subsets import Subsets, Unit, first_samples_of, subsets_of
from landscape_service.store.tallies import Tallies, TallyRows
from landscape_service.store.writable import WritableStore
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.sweeps.on_worker import evaluate_part, try_part
from landscape_service.sweeps.refine.refinement import least_passes


class ByCell:
    """A row of numbers for each of some cells."""

    def __init__(self, cells: Integers, rows: Floats) -> None:
        self.cells, self._rows = cells[:0], rows[:0]
        self.add([(cells, rows)])

    def add(self, pieces: Iterable[tuple[Integers, Floats]]) -> None:
        cells, rows = map(np.concatenate, zip((self.cells, self._rows), *pieces, strict=True))
        self.cells, first = np.unique(cells, return_index=True)
        self._rows = rows[first]

    def has(self, cells: Integers) -> Mask:
        return np.isin(cells, self.cells)

    def __getitem__(self, cells: Integers) -> Floats:
        """The rows of these cells, with NaN for those that it does not have."""
        found, known = np.full((len(cells), self._rows.shape[1]), np.nan), self.has(cells)
        found[known] = self._rows[np.searchsorted(self.cells, cells[known])]
        return found


def usable_subsets(coordinator: SweepCoordinator) -> Subsets | None:
    """Finds subsets that pay and prove sound: of samples, or else of whole batches."""
    grid, objective = coordinator.task.grid, coordinator.client.objective
    for unit in get_args(Unit):
        subsets = subsets_of(objective, unit)
        pays = subsets and least_passes(grid, subsets.costs) < least_passes(grid)
        if subsets and pays and (sound := _verified(subsets, unit, coordinator)):
            return sound
    return None


def _at_verification_point(subsets: Subsets, coordinator: SweepCoordinator) -> list[Tally] | None:
    """Measures each part of the data at the verification point. None if one cannot be."""
    cells, tallies = [np.array([coordinator.verification_point.cell])], []
    for computation in coordinator.on_parts(subsets, try_part):
        found = list(coordinator.client.scheduler.run(computation, cells, 1))
        if not found or not np.isfinite(found[0][1].counts).all():
            return None
        tallies.append(found[0][1])
    return tallies


def _verified(subsets: Subsets, unit: Unit, coordinator: SweepCoordinator) -> Subsets | None:
    """Returns the subsets if their parts add up to the reference's values, and else None."""
    objective, expected = coordinator.client.objective, coordinator.verification_point.tally
    if not np.isfinite(expected.values).any():
        return None
    if not (parts := _at_verification_point(subsets, coordinator)):
        return None
    if not subsets.is_additive:  # All the data is then evaluated afresh.
        return subsets

    def readings(parts: Sequence[Tally], shares: Floats, whole: Tally) -> Mask:
        """[2, columns]: whether they add up as they are, and once weighted by their samples."""
        weighted = [replace(t, totals=t.totals * s) for t, s in zip(parts, shares, strict=True)]
        values, rounding = whole.values[0].tolist(), coordinator.rounding
        sums = (reduce(add, each) for each in (parts, weighted))
        return np.array([reproduces(total, values, rounding, True) for total in sums])

    fits = readings(parts, subsets.shares(objective), expected)
    # Over much data, even a loss that couples samples comes out nearly right.
    if unit == "samples":
        deals = [first_samples_of(objective, *thirds) for thirds in ((0, 1), (1, 3), (0, 3))]
        if not (few := _at_verification_point(Subsets(deals, False, [1.0] * 3), coordinator)):
            return None
        fits &= readings(few[:2], np.array([1 / 3, 2 / 3]), few[2])
    fits[1] &= ~objective.is_mean & (batch_count(objective.splits) == len(objective.splits))
    is_clear = (fits.sum(0) == 1).all()
    return replace(subsets, averaged=np.flatnonzero(fits[1]).tolist()) if is_clear else None


class Subsampling:
    """The tallies of points on each part of the data, from the store and from this run."""

    def __init__(
        self, subsets: Subsets, coordinator: SweepCoordinator, store: WritableStore
    ) -> None:
        objective = coordinator.client.objective
        self.subsets, self._is_mean = subsets, objective.is_mean
        self.computations = coordinator.on_parts(subsets, evaluate_part)
        self.tallies = Tallies(store.location, subsets.key, len(objective.columns))
        stored = self.tallies.read()
        self.parts = [ByCell(*stored.on(index)) for index in range(len(subsets))]
        shares = subsets.shares(objective)
        self._weights = np.where(np.isin(range(shares.shape[1]), subsets.averaged), shares, 1)
        self._shares = shares.cumsum(0) if subsets.is_additive else shares
        samples = min(sum(map(tree.rows, batches)) for batches in objective.splits.values())
        self.sizes = (samples * self._shares.max(1)).round().astype(int).tolist()

    def needed_for(self, subset: int) -> Sequence[int]:
        """The parts of the data that make up a subset."""
        return range(subset + 1) if self.subsets.is_additive else [subset]

    def rows(self, cells: Integers, part: int, tally: Tally) -> TallyRows:
        """Turns a tally on one part of the data into rows for the store."""
        entries = np.hstack(np.broadcast_arrays(tally.totals * self._weights[part], tally.counts))
        cost = self.subsets.costs[part]
        if part == len(self.parts) - 1:  # The store counts the point that it completes as a pass.
            cost -= 1
        return TallyRows.of(cells, part, cost, entries)

    def values(self, cells: Integers, subset: int) -> Floats:
        """The values of cells on a subset. Sums are scaled up, and a mean over nothing is zero."""
        entries = reduce(add, (self.parts[part][cells] for part in self.needed_for(subset)))
        totals, counts = np.hsplit(entries, 2)
        if subset < len(self.parts) - 1:
            totals = totals / np.where(self._is_mean, 1, self._shares[subset])
            counts = np.where(counts == 0, 1, counts)
        return Tally(totals, counts, self._is_mean).values
