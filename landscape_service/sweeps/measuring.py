"""Fills a store: every point, or with a tolerance only those that the refinement asks for."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from landscape_service.console.progress import Progress
from landscape_service.core.grid import Floats, Integers
from landscape_service.store.writable import WritableStore
from landscape_service.store.writer import Writer
from landscape_service.sweeps.order import missing_cells
from landscape_service.sweeps.refine.refinement import Refined, refine
from landscape_service.workers.scheduler import Computation, Scheduler

log = logging.getLogger(__name__)


class Measuring:
    def __init__(
        self,
        store: WritableStore,
        scheduler: Scheduler,
        computation: Computation,
        writer: Writer,
        progress: Progress,
    ) -> None:
        self._store, self._writer, self._progress = store, writer, progress
        self._scheduler, self._computation = scheduler, computation
        self._losses = [store.header.metrics.index(name) for name in store.header.losses]
        self._stored_before = store.counts > 0
        self.count = store.evaluated
        # What refinement has measured in this run, by cell: the writer may not have stored it yet.
        self._cells = np.empty(0, dtype=np.int64)
        self._values = np.empty((0, len(store.header.metrics)))
        self.not_finite = 0

    def _measured(
        self, wanted: Iterable[Integers], count: int, last: bool = False
    ) -> Iterator[tuple[Integers, Floats]]:
        if fatal := list(self._computation.fatal):
            wanted = (block[~np.isin(block, fatal)] for block in wanted)
        for cells, tally in self._scheduler.run(self._computation, wanted, count, last):
            self._writer.add(cells, values := tally.values)
            self._progress.advance(len(cells))
            self.count += len(cells)
            if not np.isfinite(values).all():
                self.not_finite += int((~np.isfinite(values[:, self._losses])).any(1).sum())
            yield cells, values

    def everything(self) -> None:
        size = self._store.grid.size
        self._progress.begin(self.count, size)
        for _ in self._measured(missing_cells(self._store), size - self.count, last=True):
            pass

    def to_tolerance(self, tolerance: float, shares: Sequence[int]) -> Refined:
        return refine(self._store.grid, self._losses, shares, tolerance, self._values_at)

    def _values_at(self, cells: Integers, stage: str) -> Floats:
        new = cells[~np.isin(cells, self._cells)]
        stored, stored_values = self._from_store(np.sort(new))
        missing = new[~np.isin(new, stored)]
        pieces = [(self._cells, self._values), (stored, stored_values)]
        stage = f"{stage}, {self.count / self._store.grid.size:.2%} measured"
        if len(missing):
            log.info("%s: measuring %s points.", stage.capitalize(), f"{len(missing):,}")
        self._progress.begin(0, len(missing), stage)
        pieces += self._measured([missing], len(missing))
        fatal = missing[np.isin(missing, list(self._computation.fatal))]
        pieces.append((fatal, np.full((len(fatal), self._values.shape[1]), np.nan)))
        known, values = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        order = np.argsort(known)
        self._cells, self._values = known[order], values[order]
        return np.asarray(self._values[np.searchsorted(self._cells, cells)])

    def _from_store(self, cells: Integers) -> tuple[Integers, Floats]:
        found, values = [cells[:0]], [self._values[:0]]
        for chunk, span in self._store.grid.runs(cells):
            if self._stored_before[chunk] and (stored := self._store.measured(chunk)):
                offsets = cells[span] % self._store.grid.chunk_size
                offsets = offsets[stored[0][offsets]]
                found.append(offsets + chunk * self._store.grid.chunk_size)
                values.append(np.stack([array[offsets] for array in stored[1]], axis=1))
        return np.concatenate(found), np.concatenate(values)


def write_estimate(store: WritableStore, refined: Refined | None, tolerance: float) -> None:
    """With no fit, every point is measured, and the estimate is a copy."""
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
            "audit": refined.audit(metrics) if refined else {},
            "audit_points": len(refined.errors) if refined else 0,
            "audits": refined.audits if refined else 0,
        }
    )
