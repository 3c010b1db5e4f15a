"""Fills a store: every point, or with a tolerance only those that the refinement asks for."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from landscape_service.console.progress import Progress
from landscape_service.core.grid import Floats, Integers
from landscape_service.core.tally import Tally
from landscape_service.store.writable import WritableStore
from landscape_service.store.writer import Writer
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.sweeps.curvature import SweepCurvature
from landscape_service.sweeps.order import missing_cells
from landscape_service.sweeps.refine.refinement import Refined, refine
from landscape_service.sweeps.refine.sampler import Measurements
from landscape_service.sweeps.reuse.taking import Takeover
from landscape_service.sweeps.subsampling import ByCell, Subsampling
from landscape_service.workers.scheduler import Computation

log = logging.getLogger(__name__)


class PointMeasurer:
    """Has points measured and written, on all the data or on its subsets."""

    def __init__(
        self,
        store: WritableStore,
        coordinator: SweepCoordinator,
        subsampling: Subsampling | None,
        curvature: SweepCurvature | None,
        writer: Writer,
        progress: Progress,
        takeover: Takeover | None,
    ) -> None:
        self._store, self._writer, self._progress = store, writer, progress
        self._scheduler = coordinator.client.scheduler
        self._objective = coordinator.client.objective
        self._subsampling, self._curvature = subsampling, curvature
        self.computation = (
            curvature.computation(coordinator) if curvature else coordinator.measuring()
        )
        # The older store's points that lack some columns, and how to measure only those.
        self._older = takeover.values if takeover and not takeover.values.is_whole else None
        self._completing = takeover.completing(coordinator) if takeover else None
        self._last = len(subsampling.parts) - 1 if subsampling else 0
        self._losses = [store.header.metrics.index(name) for name in store.header.losses]
        self._stored_before = store.counts > 0
        self.count = store.evaluated
        self._passes = store.passes(store.evaluated)
        # What refinement has asked for in this run: the writer may not have stored it yet.
        self._whole = ByCell(np.empty(0, np.int64), np.empty((0, len(store.header.metrics))))
        self.not_finite = self.unconverged = 0
        self._stage = ""

    def _run(
        self,
        computation: Computation[Tally],
        wanted: Iterable[Integers],
        count: int,
        last: bool = False,
    ) -> Iterator[tuple[Integers, Tally]]:
        """Yields the tallies of the `wanted` cells, other than those that have proved fatal."""
        if fatal := list(computation.fatal):
            wanted = (block[~np.isin(block, fatal)] for block in wanted)
        for cells, tally in self._scheduler.run(computation, wanted, count, last):
            self._progress.advance(len(cells))
            yield cells, tally

    def _keep(self, cells: Integers, values: Floats) -> tuple[Integers, Floats]:
        """Hands finished points to the writer, counts them, and returns them."""
        if self._older:
            values = self._older.completed(cells, values)
        self._writer.add(cells, values)
        self.count += len(cells)
        if not np.isfinite(values).all():
            self.not_finite += int((~np.isfinite(values[:, self._losses])).any(1).sum())
            self.unconverged += self._curvature.unconverged(values) if self._curvature else 0
        return cells, values

    def everything(self) -> None:
        """Measures every point that the store lacks."""
        store, older = self._store, self._older
        blocks = missing_cells(store)
        begun = (
            self._begun(self._subsampling.parts[0].cells)
            if self._subsampling
            else np.empty(0, np.int64)
        )
        if len(begun):
            self._values_on(begun, self._last, "points that have been begun")
            blocks = (block[~np.isin(block, begun)] for block in blocks)
        self._progress.begin(self.count, store.grid.size)
        if older and self._completing:
            there = (
                _unmeasured(store, chunk, older.in_chunk(chunk)[0]) for chunk in store.grid.chunks
            )
            wanted = (block[~np.isin(block, begun)] for block in there)
            for cells, tally in self._run(self._completing, wanted, older.count()):
                self._keep(cells, tally.values)
            blocks = (block[~np.isin(block, older.at(block)[0])] for block in blocks)
        left = store.grid.size - self.count
        for cells, tally in self._run(self.computation, blocks, left, last=True):
            self._keep(cells, tally.values)

    def to_tolerance(self, tolerance: float) -> Refined:
        """Measures only the points that a refinement to this tolerance asks for."""
        sizes = self._subsampling.sizes if self._subsampling else [1]
        source = Measurements(self._values_on, self._losses, self._objective.share_columns, sizes)
        return refine(self._store.grid, source, tolerance)

    def _begun(self, cells: Integers) -> Integers:
        """Picks the cells that have tallies on subsets which count toward the whole."""
        subsampling = self._subsampling
        if not (subsampling and subsampling.subsets.is_additive):
            return cells[:0]
        return cells[subsampling.parts[0].has(cells)]

    def _values_on(self, cells: Integers, subset: int, stage: str) -> Floats:
        """Returns these cells' values on one subset, measuring those that are not yet known."""
        if self._subsampling and subset < self._last:
            return self._on_subset(self._subsampling, cells, subset, stage)
        self._whole.add([self._from_store(np.sort(cells[~self._whole.has(cells)]))])
        begun = self._begun(cells[~self._whole.has(cells)])
        if self._subsampling and len(begun):
            self._whole.add([self._finished(self._subsampling, begun, stage)])
        if self._older and self._completing:
            there = self._older.at(cells[~self._whole.has(cells)])[0]
            completed = self._run(self._completing, [there], len(there))
            self._whole.add([self._keep(done, tally.values) for done, tally in completed])
        missing = self._announced(cells[~self._whole.has(cells)], stage, 1.0)
        found = self._run(self.computation, [missing], len(missing))
        self._whole.add([self._keep(done, tally.values) for done, tally in found])
        return self._whole[cells]

    def _finished(self, known: Subsampling, cells: Integers, stage: str) -> tuple[Integers, Floats]:
        """Completes points that have been begun on subsets, and keeps those that are whole."""
        values = self._on_subset(known, cells, self._last, stage)
        is_whole = np.all([part.has(cells) for part in known.parts], axis=0)
        return self._keep(cells[is_whole], values[is_whole])

    def _on_subset(self, known: Subsampling, cells: Integers, subset: int, stage: str) -> Floats:
        """Measures the parts of the data that these cells lack for a subset, and adds them up."""
        for part in known.needed_for(subset):
            missing = cells[~known.parts[part].has(cells)]
            self._announced(missing, stage, known.subsets.costs[part])
            pieces = []
            for done, tally in self._run(known.computations[part], [missing], len(missing)):
                self._writer.add_partial(known.tallies, rows := known.rows(done, part, tally))
                pieces.append(rows.on(part))
            known.parts[part].add(pieces)
        return known.values(cells, subset)

    def _announced(self, cells: Integers, stage: str, cost: float) -> Integers:
        """Shows that these cells are next, counts their cost in passes, and returns them."""
        spent = f"{self._passes:,.0f} pass{'' if round(self._passes) == 1 else 'es'} so far"
        if len(cells) and stage != self._stage:
            log.info("%s (%s).", stage.capitalize(), spent)
            self._stage = stage
        self._progress.begin(0, len(cells), f"{stage}, {spent}, on {cost:.1%} of the data")
        self._passes += cost * len(cells)
        return cells

    def _from_store(self, cells: Integers) -> tuple[Integers, Floats]:
        """Those of the sorted `cells` that an earlier run stored, with their values."""
        found, values = [cells[:0]], [self._whole[cells[:0]]]
        for chunk, span in self._store.grid.runs(cells):
            if self._stored_before[chunk] and (stored := self._store.measured(chunk)):
                offsets = cells[span] % self._store.grid.chunk_size
                offsets = offsets[stored[0][offsets]]
                found.append(offsets + chunk * self._store.grid.chunk_size)
                values.append(np.stack([array[offsets] for array in stored[1]], axis=1))
        return np.concatenate(found), np.concatenate(values)


def _unmeasured(store: WritableStore, chunk: int, cells: Integers) -> Integers:
    """Those of a chunk's cells that the store lacks."""
    return cells[~store.mask(chunk)[cells % store.grid.chunk_size]]


def write_estimate(store: WritableStore, refined: Refined | None, tolerance: float) -> None:
    """Writes the estimate of every metric. With no refinement it is a copy of the values."""
    store.withdraw_estimate()
    metrics = store.header.metrics
    for chunk in store.grid.chunks:
        window = store.grid.window(chunk)
        blocks = [
            refined.fit.estimate(window, i) if refined else np.empty((0, 0))
            for i in range(len(metrics))
        ]
        store.put_estimate(chunk, blocks)
    exact = store.evaluated == store.grid.size
    store.publish_estimate(
        {
            "tolerance": 0.0 if exact else tolerance,
            "share_measured": store.evaluated / store.grid.size,
            **({} if store.has_curvature else {"passes": store.passes(store.evaluated)}),
            "audit": refined.audit(metrics) if refined else {},
            "audit_points": len(refined.errors) if refined else 0,
            "audits": refined.audits if refined else 0,
        }
    )
