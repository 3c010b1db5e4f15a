"""Where audits have failed, and so where refinement must try harder."""

import numpy as np
from scipy.ndimage import maximum_filter

from landscape_service.core.grid import Floats, Grid, Integers

_BLOCKS = 16  # Along each axis of the grid.
_MOST_STEPS = 2  # That one audit adds to a block.


class Strictness:
    """Counts steps of strictness for each block of the grid.

    Each step halves the tolerance, and makes one more level compulsory.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._steps = np.zeros((_BLOCKS, _BLOCKS), dtype=np.int64)
        self.suspects = np.empty(0, dtype=np.int64)
        """The cells that failed an audit."""

    def _blocks(self, rows: Integers, columns: Integers) -> tuple[Integers, Integers]:
        """The row and column of the block that holds each of these points."""
        return rows * _BLOCKS // self._grid.shape[0], columns * _BLOCKS // self._grid.shape[1]

    def at(self, rows: Integers, columns: Integers) -> Integers:
        """The steps at these points of the grid. Until an audit fails, that is a single zero."""
        if not len(self.suspects):
            return np.zeros((), dtype=np.int64)
        return np.asarray(self._steps[self._blocks(rows, columns)])

    def tighten(self, cells: Integers, excess: Floats) -> None:
        """Adds steps in and next to the blocks of cells whose error was `excess` tolerances."""
        steps = np.zeros_like(self._steps)
        wanted = np.ceil(np.log2(excess)).clip(1, _MOST_STEPS).astype(np.int64)
        blocks = self._blocks(*self._grid.indices(cells))
        np.maximum.at(steps, blocks, wanted)
        self._steps += maximum_filter(steps, 3)
        self.suspects = np.union1d(self.suspects, cells)
