"""The values of an older store, looked up at the points of a new grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from landscape_service.core.grid import SAME_PLACE, Axis, Floats, Grid, Integers, Mask
from landscape_service.store.store import Store

_NO_POINT = Axis(0, 0, 1)  # Stands for an axis that a grid lacks.


def shared_indices(new: Axis, old: Axis, indices: Integers) -> Integers:
    """For some of the new axis's points, the index of the old one at the same place, or -1."""
    at = new.at(indices)
    nearest = np.rint((at - old.min) / (old.step or 1)).clip(0, old.points - 1).astype(np.int64)
    step = min(filter(None, (new.step, old.step)), default=0.0)
    return np.where(np.abs(old.at(nearest) - at) <= SAME_PLACE * step, nearest, -1)


@dataclass(frozen=True)
class OlderValues:
    """Reads some of a store's columns for a new grid. It reads measurements, and no estimate."""

    store: Store
    grid: Grid
    """The new one."""
    columns: Sequence[str]
    """All of the new store's."""
    shared: Sequence[str]
    """Those that the older store holds."""

    @property
    def is_shared(self) -> Mask:
        return np.isin(self.columns, self.shared)

    @property
    def is_whole(self) -> bool:
        """Whether a point that the store has needs nothing more."""
        return bool(self.is_shared.all())

    def _axes(self) -> Iterator[tuple[Axis, Axis]]:
        """The new and the old axis, for the rows and for the columns."""
        new, old = ((*grid.axes, _NO_POINT, _NO_POINT)[:2] for grid in (self.grid, self.store.grid))
        return zip(new, old, strict=True)

    def _old_cells(self, cells: Integers) -> tuple[Integers, Integers]:
        """Those of the new grid's cells that lie on the old grid, and its cells there."""
        pairs = zip(self._axes(), self.grid.indices(cells), strict=True)
        rows, columns = (shared_indices(*axes, indices) for axes, indices in pairs)
        is_on_both = (rows >= 0) & (columns >= 0)
        return cells[is_on_both], self.store.grid.cells(rows[is_on_both], columns[is_on_both])

    def _old_cells_in(self, chunk: int) -> tuple[Integers, Integers]:
        """The same for all the cells of one chunk, which is quicker axis by axis."""
        new, old = [], []
        for axes, span in zip(self._axes(), self.grid.window(chunk), strict=True):
            indices = np.arange(span.start, span.stop)
            found = shared_indices(*axes, indices)
            new.append(indices[found >= 0])
            old.append(found[found >= 0])
        return self.grid.cells(*np.ix_(*new)).ravel(), self.store.grid.cells(*np.ix_(*old)).ravel()

    def _read(self, new: Integers, old: Integers) -> tuple[Integers, Floats]:
        """Those of the `new` cells whose `old` ones are measured, with their shared values."""
        older = self.store
        positions = [
            older.header.metrics.index(name) for name in self.columns if name in self.shared
        ]
        is_found = np.zeros(len(new), dtype=bool)
        values = np.empty((len(positions), len(new)))
        order = np.argsort(old, kind="stable")
        for chunk, span in older.grid.runs(old[order]):
            if stored := older.measured(chunk):
                (mask, arrays), here = stored, order[span]
                offsets = old[here] % older.grid.chunk_size
                is_found[here] = mask[offsets]
                for row, position in zip(values, positions, strict=True):
                    row[here] = arrays[position][offsets]
        return new[is_found], values[:, is_found].T

    def in_chunk(self, chunk: int) -> tuple[Integers, Floats]:
        """The cells of a new chunk that the store has, in order, with their shared values."""
        return self._read(*self._old_cells_in(chunk))

    def at(self, cells: Integers) -> tuple[Integers, Floats]:
        """Those of these cells that the store has, in their order, with their shared values."""
        return self._read(*self._old_cells(cells))

    def count(self) -> int:
        """How many of the new grid's points the store has."""
        total = 0
        for chunk in self.grid.chunks:
            old = np.sort(self._old_cells_in(chunk)[1], kind="stable")
            for number, span in self.store.grid.runs(old):
                mask = self.store.mask(number)
                total += int(np.count_nonzero(mask[old[span] % self.store.grid.chunk_size]))
        return total

    def completed(self, cells: Integers, values: Floats) -> Floats:
        """These cells' `values`, with the store's own wherever it has any.

        They may lack their last columns, those of a curvature that the store holds.
        """
        found, shared = self.at(cells)
        completed = np.full((len(cells), len(self.columns)), np.nan)
        completed[:, : values.shape[1]] = values
        completed[np.ix_(np.isin(cells, found), self.is_shared)] = shared
        return completed
