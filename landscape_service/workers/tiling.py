"""How much work to hand to a worker at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

TILE_SECONDS = 1.5
QUEUE_DEPTH = 2
"""Tiles that a worker holds, so that it need not wait for the next."""

_MOST_SECONDS_AT_RISK = 60.0
_SHORTEST_TILE_SECONDS = 0.02  # Both are several times a call through Ray.
_SHORTEST_RANGE_SECONDS = 0.1
_WORK_PER_FIXED_COST = 2
_ONE_BATCH = 1e-9


@dataclass(frozen=True)
class Speed:
    """What a worker's points cost, and the units in which it takes them."""

    seconds_per_point: float = math.nan
    points_per_call: int = 1
    fixed_seconds: float = 0.0
    """The part of a point's time that any range of its batches needs too: forming its weights."""
    group_starts: Sequence[range] = ()
    """For each split, the batches at which a joined group starts. Empty if none are joined."""

    @property
    def seconds_on_data(self) -> float:
        return max(self.seconds_per_point - self.fixed_seconds, 1e-9)

    def on_share_of_data(self, share: float) -> "Speed":
        seconds = self.fixed_seconds + share * self.seconds_on_data
        return Speed(seconds, self.points_per_call, self.fixed_seconds)

    def updated(self, seconds_per_point: float) -> "Speed":
        """After a timing. A rise is believed at once, since long tiles lose more in a kill."""
        blended = math.sqrt(seconds_per_point * self.seconds_per_point)
        return replace(self, seconds_per_point=max(seconds_per_point, blended))


def tile_size(speed: Speed, points_waiting: float, workers: int, largest: int) -> float:
    """The points for a worker's next tile. Less than one is a range of one point's batches.

    A tile takes about 1.5 s, and less towards the end, so that the workers finish together. A point
    is cut only if workers would otherwise idle, or if a kill would lose over a minute.
    """
    if math.isnan(speed.seconds_per_point):
        return _ONE_BATCH  # To learn what it costs.
    cost = max(speed.seconds_per_point, 1e-9)
    fair_share = points_waiting / (2 * QUEUE_DEPTH * workers)
    least_seconds = max(_SHORTEST_RANGE_SECONDS, _WORK_PER_FIXED_COST * speed.fixed_seconds)
    least_range = least_seconds / speed.seconds_on_data
    safe_range = max(_MOST_SECONDS_AT_RISK / cost, least_range)
    would_idle = workers > 1 and points_waiting < workers
    size = min(safe_range, max(fair_share, least_range)) if would_idle else safe_range
    if size < 1:
        return size
    points = min(TILE_SECONDS / cost, max(fair_share, _SHORTEST_TILE_SECONDS / cost), largest)
    return max(1, int(points // speed.points_per_call)) * speed.points_per_call


def next_edge(batch: int, group_starts: Sequence[range]) -> int:
    """The first place from `batch` on at which a cut divides no joined group."""
    for starts in group_starts:
        if starts.start <= batch < starts.stop:
            return min(batch + (starts.start - batch) % starts.step, starts.stop)
    return batch
