"""The work that waits for a worker, and the parts of points that wait for the rest."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from landscape_service.core.grid import Integers
from landscape_service.workers.tiling import next_edge

_SUSPECTS_PER_SPLIT = 16

TileResult: TypeAlias = Any
"""What a computation returns for a tile. The results of one point's ranges can be added."""


@dataclass(eq=False)
class Tile:
    """A unit of work: some points on all the batches, or one point on a range of them."""

    cells: Integers
    batches: range | None = None
    worker_deaths: int = 0
    """How many workers were lost while they evaluated this single point."""


class Backlog:
    """The cells that no worker has yet. It is true while there are any."""

    def __init__(self, cells: Iterable[Integers] = (), count: int = 0, batches: int = 1) -> None:
        """`cells` is read only as far as it is needed, and holds about `count` cells in all."""
        self._source = (block for block in cells if len(block))
        self._block = next(self._source, None)
        self._batches = batches
        self._returned: deque[Tile] = deque()
        self._parts: dict[int, tuple[int, TileResult]] = {}
        self.points = float(count)

    def __bool__(self) -> bool:
        return self._block is not None or bool(self._returned)

    def size(self, tile: Tile) -> float:
        """A tile's work, in points."""
        return len(tile.batches) / self._batches if tile.batches else len(tile.cells)

    def take(self, points: float, group_starts: Sequence[range] = ()) -> Tile:
        """Takes the next tile. Less than one point is a range, up to the edge of a joined group."""
        tile = (
            self._returned.popleft() if self._returned else Tile(self._fresh(max(int(points), 1)))
        )
        batches = tile.batches or range(self._batches)
        cut = next_edge(batches.start + math.ceil(points * self._batches), group_starts)
        if len(tile.cells) == 1 and cut < batches.stop:
            self._returned.appendleft(
                Tile(tile.cells, range(cut, batches.stop), tile.worker_deaths)
            )
            tile = Tile(tile.cells, range(batches.start, cut), tile.worker_deaths)
        self.points -= self.size(tile)
        return tile

    def _fresh(self, count: int) -> Integers:
        """Takes up to `count` cells that have never been handed out."""
        parts = []
        while count and self._block is not None:
            parts.append(self._block[:count])
            rest = self._block[count:]
            count -= len(parts[-1])
            self._block = rest if len(rest) else next(self._source, None)
        return np.concatenate(parts)

    def give_back(self, tile: Tile) -> None:
        self._returned.append(tile)
        self.points += self.size(tile)

    def give_back_in_parts(self, tile: Tile) -> None:
        """Returns a tile whose worker died, in parts, so that a fatal point is soon alone."""
        deaths = tile.worker_deaths + 1 if len(tile.cells) == 1 else tile.worker_deaths
        for cells in np.array_split(tile.cells, min(len(tile.cells), _SUSPECTS_PER_SPLIT)):
            self.give_back(Tile(cells, tile.batches, deaths))

    def abandon(self, cell: int) -> None:
        """Drops the ranges of this cell that are still waiting."""
        for tile in [tile for tile in self._returned if tile.cells[0] == cell]:
            self._returned.remove(tile)
            self.points -= self.size(tile)

    def completed(self, tile: Tile, result: TileResult) -> list[tuple[Integers, TileResult]]:
        """Returns the tile's points with their result, once all their batches are in."""
        if tile.batches:
            cell, done = int(tile.cells[0]), len(tile.batches)
            if cell in self._parts:
                done_before, earlier = self._parts.pop(cell)
                done += done_before
                result = earlier + result
            if done < self._batches:
                self._parts[cell] = done, result
                return []
        return [(tile.cells, result)]
