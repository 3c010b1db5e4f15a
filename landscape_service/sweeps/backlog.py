"""The cells that wait for a worker."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from landscape_service.core.grid import Integers

_SUSPECTS_PER_SPLIT = 16


@dataclass(eq=False)
class Tile:
    cells: Integers
    losses: int = 0
    """How many workers were lost while they evaluated this single point."""


class Backlog:
    def __init__(self, cells: Iterable[Integers] = (), count: int = 0) -> None:
        """`cells` is read only as far as it is needed, and holds about `count` cells in all."""
        self._source = (block for block in cells if len(block))
        self._block = next(self._source, None)
        self._returned: deque[Tile] = deque()
        self.count = count

    def __bool__(self) -> bool:
        return self._block is not None or bool(self._returned)

    def take(self, size: int) -> Tile:
        if self._returned:
            tile = self._returned.popleft()
        else:
            parts = []
            while size and self._block is not None:
                parts.append(self._block[:size])
                rest, size = self._block[size:], size - len(parts[-1])
                self._block = rest if len(rest) else next(self._source, None)
            tile = Tile(np.concatenate(parts))
        self.count -= len(tile.cells)
        return tile

    def give_back(self, tile: Tile) -> None:
        self._returned.append(tile)
        self.count += len(tile.cells)

    def give_back_in_parts(self, tile: Tile) -> None:
        """If one of its points kills workers, that point is soon alone in a tile."""
        for cells in np.array_split(tile.cells, min(len(tile.cells), _SUSPECTS_PER_SPLIT)):
            self.give_back(Tile(cells, tile.losses + (len(tile.cells) == 1)))
