"""What has been measured on subsets of the data: rows in numbered files, with checksums."""

from dataclasses import dataclass

import numpy as np

from landscape_service.core.grid import Floats, Integers
from landscape_service.store.chunks import Chunks
from landscape_service.store.location import Guard, Location
from landscape_service.store.metadata import SUBGROUP

FOLDER = f"{SUBGROUP}/tallies"
_LEADING = 3  # The cell, the subset, and what the row adds to the store's cost in passes.
_ENTRIES_IN_A_FILE = 1 << 17


@dataclass(frozen=True)
class TallyRows:
    table: Floats

    @classmethod
    def of(cls, cells: Integers, subset: int, passes: float, entries: Floats) -> "TallyRows":
        leading = np.broadcast_arrays(cells, subset, passes)
        return cls(np.column_stack([*leading, entries]).astype(np.float64))

    def on(self, subset: int) -> tuple[Integers, Floats]:
        """The cells, each with its totals and then its counts."""
        own = self.table[self.table[:, 1] == subset]
        return own[:, 0].astype(np.int64), own[:, _LEADING:]


class Tallies:
    """Those of one choice of subsets. The rows of a damaged file are simply measured again."""

    def __init__(self, location: Location, key: str, metrics: int) -> None:
        self._chunks = Chunks(location, f"{FOLDER}/{key}", np.dtype(np.float64))
        names = location.names(f"{self._chunks.name}/c")
        self._numbers = [int(name) for name in names if name.isdigit()]
        self._open = np.empty((0, _LEADING + 2 * metrics))
        self._number = max(self._numbers, default=-1) + 1

    def read(self) -> TallyRows:
        files = (self._chunks.read((number,)) for number in self._numbers)
        tables = [file.reshape(-1, self._open.shape[1]) for file in files if file is not None]
        return TallyRows(np.concatenate([self._open[:0], *tables]))

    def append(self, rows: list[TallyRows], guard: Guard) -> None:
        """The last file is replaced until it is full, so that a long run leaves few."""
        self._open = np.concatenate([self._open, *(each.table for each in rows)])
        self._chunks.write((self._number,), self._open, guard)
        if self._open.size >= _ENTRIES_IN_A_FILE:
            self._open, self._number = self._open[:0], self._number + 1


def passes_on_subsets(location: Location, metrics: int) -> float:
    """Beyond one for each point that is measured on all the data."""
    every = (Tallies(location, key, metrics) for key in location.names(FOLDER))
    return sum(float(each.read().table[:, 2].sum()) for each in every)
