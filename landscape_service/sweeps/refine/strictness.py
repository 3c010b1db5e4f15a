"""Where audits have failed, and so where refinement must try harder."""

import numpy as np
from scipy.ndimage import maximum_filter

from landscape_service.core.grid import Floats, Grid, Integers

_BLOCKS = 16
_MOST_STEPS = 2


class Strictness:
    """Each step halves the tolerance, and makes one more level compulsory."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._steps = np.zeros((_BLOCKS, _BLOCKS), dtype=np.int64)
        self.suspects = np.empty(0, dtype=np.int64)
        """The cells that failed."""

    def _blocks(self, rows: Integers, columns: Integers) -> tuple[Integers, Integers]:
        return rows * _BLOCKS // self._grid.shape[0], columns * _BLOCKS // self._grid.shape[1]

    def at(self, rows: Integers, columns: Integers) -> Integers:
        if not len(self.suspects):
            return np.zeros((), dtype=np.int64)
        return np.asarray(self._steps[self._blocks(rows, columns)])

    def tighten(self, cells: Integers, excess: Floats) -> None:
        """Around cells whose error was `excess` times the tolerance."""
        steps = np.zeros_like(self._steps)
        wanted = np.ceil(np.log2(excess)).clip(1, _MOST_STEPS).astype(np.int64)
        np.maximum.at(steps, self._blocks(*self._grid.indices(cells)), wanted)
        self._steps += maximum_filter(steps, 3)
        self.suspects = np.union1d(self.suspects, cells)
