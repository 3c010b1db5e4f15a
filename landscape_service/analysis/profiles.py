"""Findings along one line of values."""

import math
from typing import TypedDict

import numpy as np

from landscape_service.analysis.noise import noise_around
from landscape_service.core.curves import blend
from landscape_service.core.grid import Floats
from landscape_service.core.space import Space

_SIGNAL_PER_NOISE = 50  # A second difference is then right to about 5%.
# Without checkpoints, only a line that the user chose may join two solutions, and have a barrier.
_CHOSEN_BY_THE_USER = ("file", "parameters", "slice", "unknown", "members")
_JOINING_ZERO_AND_ONE = ("checkpoints", "merge", "curve")  # Their solutions lie at x = 0 and 1.


class Basin(TypedDict):
    """The shape of a line around one point. Each is None if the grid cannot show it."""

    curvature: float | None
    width: float | None


class PathStatistics(TypedDict):
    """One metric along a path. The text of `analyze` has a column for each key."""

    start: float
    end: float
    min: float
    max: float
    mean: float
    mean_over_length: float
    barrier: float | None
    """How much worse than the worse end it gets."""
    length_ratio: float
    """The path's length over that of the segment between its ends."""


def basin(x: Floats, values: Floats, centre: int, rise: float, error: float = 0.0) -> Basin:
    """The second derivative at `centre`, and how far around it the values rise by under `rise`.

    With a negative `rise`, how far they fall by less. `error` is the values' relative error.
    """
    curvature = _curvature(x, values, centre, error)
    values = values * np.sign(rise)
    limit = values[centre] + abs(rise)
    left = _edge(x[centre::-1], values[centre::-1], limit)
    right = _edge(x[centre:], values[centre:], limit)
    if left is None or right is None:
        return {"curvature": curvature, "width": None}
    # Each edge is interpolated within one step, which is right to about a tenth of it.
    step = np.ptp(x) / (len(x) - 1)
    decimals = round(-math.log10(step / 10))
    return {"curvature": curvature, "width": round(right - left, decimals)}


@np.errstate(all="ignore")
def _curvature(x: Floats, values: Floats, centre: int, error: float) -> float | None:
    """The second derivative at `centre`, over the shortest step at which it is clear of rounding.

    None if there is no such step.
    """
    noise = max(noise_around(values, centre), error * abs(values[centre]))
    step = max(len(x) // 200, 1)
    while step <= min(centre, len(x) - 1 - centre):
        around = [centre - step, centre, centre + step]
        before, here, after = values[around]
        if abs(before - 2 * here + after) > _SIGNAL_PER_NOISE * noise:
            slopes = np.diff(values[around]) / np.diff(x[around])
            return float(2 * (slopes[1] - slopes[0]) / (x[around[2]] - x[around[0]]))
        step += step // 2 + 1
    return None


def _edge(x: Floats, values: Floats, limit: float) -> float | None:
    """Where the values first pass `limit`. None if they never do, or do within the first step."""
    outside = np.flatnonzero(~(values <= limit))
    if not len(outside) or outside[0] <= 1:
        return None
    pair = slice(outside[0] - 1, outside[0] + 1)
    if not np.isfinite(values[pair]).all():
        return float(x[pair][0])
    return float(np.interp(limit, values[pair], x[pair]))


@np.errstate(all="ignore")
def path_statistics(x: Floats, values: Floats, space: Space, better: str | None) -> PathStatistics:
    """The statistics of the values along a line or a curve.

    The path runs between the space's two landmarks, as far as it is swept; else from end to end.
    """
    if space.kind in _JOINING_ZERO_AND_ONE and x[0] < 1 and x[-1] > 0:
        start = max(x[0], 0)
        end = min(x[-1], 1)
        between = np.unique([start, end, *x[(x > start) & (x < end)]])
        values = np.interp(between, x, values)
        x = between
    distance, length_ratio = _distances(x, space)

    def mean_over(along: Floats) -> float:
        if len(x) == 1:
            return float(values[0])
        return float(np.trapezoid(values, along) / np.ptp(along))

    barrier = None
    may_join_solutions = space.kind in (*_JOINING_ZERO_AND_ONE, *_CHOSEN_BY_THE_USER)
    if better and (space.checkpoints or may_join_solutions):
        signed = -values if better == "higher" else values
        barrier = float(signed.max() - max(signed[0], signed[-1]))
    return {
        "start": float(values[0]),
        "end": float(values[-1]),
        "min": float(values.min()),
        "max": float(values.max()),
        "mean": mean_over(x),
        "mean_over_length": mean_over(distance),
        "barrier": barrier,
        "length_ratio": length_ratio,
    }


def _distances(x: Floats, space: Space) -> tuple[Floats, float]:
    """The arc length up to each x, and the whole curve's length over that of the segment."""
    if space.curve is None:
        return x, 1.0
    if "gram" not in space.facts:  # A mean over several curves.
        return np.full(len(x), np.nan), math.nan
    gram = np.array(space.facts["gram"])
    t = np.linspace(0, 1, 600 * len(gram) + 1)  # With a point on every bend of a chain.
    steps = np.diff(blend(space.curve, len(gram) + 1, t)[:, 1:], axis=0)
    squared_lengths = ((steps @ gram) * steps).sum(1).clip(0)
    arc = np.concatenate([[0], np.sqrt(squared_lengths).cumsum()])
    segment_length = np.sqrt(gram[-1, -1])
    return np.interp(x, t, arc), float(arc[-1] / segment_length)
