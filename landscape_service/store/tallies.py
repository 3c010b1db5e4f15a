"""What has been measured on subsets of the data: rows in numbered files, with checksums."""

from dataclasses import dataclass

import numpy as np

from landscape_service.core.grid import Floats, Integers
from landscape_service.store.chunks import Chunks
from landscape_service.store.location import Guard, Location
from landscape_service.store.metadata import SUBGROUP

FOLDER = f"{SUBGROUP}/tallies"
# A row starts with the cell, the subset, and what it adds to the store's cost in passes.
_CELL, _SUBSET, _PASSES = range(3)
_LEADING = 3
_ENTRIES_IN_A_FILE = 1 << 17  # A file is rewritten at each append until it has this many.


@dataclass(frozen=True)
class TallyRows:
    """A table with one row for each cell and subset that was measured."""

    table: Floats

    @classmethod
    def of(cls, cells: Integers, subset: int, passes: float, entries: Floats) -> "TallyRows":
        """The rows of cells on one subset.

        `entries` holds each one's totals and then its counts.
        """
        leading = np.broadcast_arrays(cells, subset, passes)
        return cls(np.column_stack([*leading, entries]).astype(np.float64))

    def on(self, subset: int) -> tuple[Integers, Floats]:
        """The cells that were measured on a subset, each with its totals and then its counts."""
        rows = self.table[self.table[:, _SUBSET] == subset]
        return rows[:, _CELL].astype(np.int64), rows[:, _LEADING:]


class Tallies:
    """The stored rows of one choice of subsets. Those of a damaged file are measured again."""

    def __init__(self, location: Location, key: str, metrics: int) -> None:
        self._chunks = Chunks(location, f"{FOLDER}/{key}", np.dtype(np.float64))
        names = location.names(f"{self._chunks.name}/c")
        self._earlier_files = [int(name) for name in names if name.isdigit()]
        self._last_rows = np.empty((0, _LEADING + 2 * metrics))
        self._last_file = max(self._earlier_files, default=-1) + 1

    def read(self) -> TallyRows:
        """The rows of the sound files that existed when this object was made."""
        files = (self._chunks.read((number,)) for number in self._earlier_files)
        tables = [file.reshape(-1, self._last_rows.shape[1]) for file in files if file is not None]
        return TallyRows(np.concatenate([self._last_rows[:0], *tables]))

    def append(self, rows: list[TallyRows], guard: Guard) -> None:
        """Store more rows.

        The last file is replaced until it is full, so that a long run leaves few.
        """
        self._last_rows = np.concatenate([self._last_rows, *(each.table for each in rows)])
        self._chunks.write((self._last_file,), self._last_rows, guard)
        if self._last_rows.size >= _ENTRIES_IN_A_FILE:
            self._last_rows = self._last_rows[:0]
            self._last_file += 1


def passes_on_subsets(location: Location, metrics: int) -> float:
    """The passes that subsets have cost, beyond one for each point measured on all the data."""
    tables = (Tallies(location, key, metrics).read().table for key in location.names(FOLDER))
    return sum(float(table[:, _PASSES].sum()) for table in tables)
