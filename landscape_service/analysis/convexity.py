"""The chord test: f(l a + (1 - l) b) <= l f(a) + (1 - l) f(b)."""

import math
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np

from landscape_service.analysis.noise import ROUNDING, roughness
from landscape_service.core.grid import Floats

Direction = tuple[int, int]
"""A step through the grid, in rows and in columns."""
Window = tuple[slice, ...]
"""Some of a grid's points, as a slice of each axis."""

# Every step of up to three rows and columns that is no multiple or reverse of another.
_DIRECTIONS = [
    (down, across)
    for down in range(4)
    for across in range(-3, 4)
    if math.gcd(down, across) == 1 and (down or across > 0)
]
_MOST_ROUNDING = 1e-4  # Of the range. Rougher than this, a surface really is not convex.
_MOST_STRIDE = 4  # Points between the middles of long chords.

FailedChord = TypedDict("FailedChord", {"from": list[float], "to": list[float], "excess": float})
"""A chord's ends, and how far the surface lies above its middle."""


class ChordTest(TypedDict):
    """How many chords were tested, and how many pass below the surface."""

    tested: int
    failed: int
    share_failed: float
    worst: FailedChord | None


NO_CHORDS: ChordTest = {"tested": 0, "failed": 0, "share_failed": 0.0, "worst": None}


@np.errstate(all="ignore")
def chord_test(values: Floats, axes: Sequence[Floats], error: float = 0.0) -> ChordTest:
    """Test the convexity of a plane, or of a one-column line, whose relative error is `error`.

    The chords run in 16 directions, and have doubling lengths.
    """
    values = np.where(np.isfinite(values), values, np.nan)
    slack = _slack(values, error)
    lower, upper = values - slack, values + slack
    tested = failed = 0
    worst: FailedChord | None = None
    for direction, first, middle, last in _chords(values.shape):
        share = _share_along(axes, direction, first, middle, last)
        certain_excess = lower[middle] - ((1 - share) * upper[first] + share * upper[last])
        fails = certain_excess > 0
        tested += int(np.count_nonzero(~np.isnan(certain_excess)))
        if not fails.any():
            continue
        failed += int(np.count_nonzero(fails))
        excess = values[middle] - ((1 - share) * values[first] + share * values[last])
        at = np.unravel_index(np.where(fails, excess, -np.inf).argmax(), excess.shape)
        if worst is None or excess[at] > worst["excess"]:
            worst = {
                "from": _coordinates(axes, first, at),
                "to": _coordinates(axes, last, at),
                "excess": float(excess[at]),
            }
    return {
        "tested": tested,
        "failed": failed,
        "share_failed": failed / max(tested, 1),
        "worst": worst,
    }


def _slack(values: Floats, error: float) -> Floats:
    """How far each value may be off, through rounding, its known error and noise."""
    finite = values[np.isfinite(values)]
    value_range = np.ptp(finite) if len(finite) else 0
    noise = np.minimum(roughness(values), _MOST_ROUNDING * value_range)
    return np.asarray((ROUNDING + error) * np.abs(values) + noise / 2)


def _chords(shape: tuple[int, ...]) -> Iterator[tuple[Direction, Window, Window, Window]]:
    """Each set of equal, parallel chords: its direction, first ends, middles and last ends."""
    for direction in _DIRECTIONS:
        longest = min(
            (size - 1) // (2 * abs(step))
            for size, step in zip(shape, direction, strict=True)
            if step
        )
        powers_of_two = {1 << power for power in range(longest.bit_length())}
        for length in sorted({longest, *powers_of_two} - {0}):
            first, middle, last = (_window(shape, direction, length, side) for side in (-1, 0, 1))
            yield direction, first, middle, last


def _window(shape: tuple[int, ...], direction: Direction, length: int, side: int) -> Window:
    """The chords' middles if `side` is 0, and else their ends, `length` steps to that side."""
    stride = min(length, _MOST_STRIDE)
    reaches = [step * length for step in direction]
    return tuple(
        slice(abs(reach) + side * reach, size - abs(reach) + side * reach, stride)
        for size, reach in zip(shape, reaches, strict=True)
    )


def _share_along(
    axes: Sequence[Floats], direction: Direction, first: Window, middle: Window, last: Window
) -> Floats | float:
    """How far along its chord each middle point is; NaN where uneven spacing puts it off it."""
    shares = []
    for axis in range(2):
        if direction[axis]:
            start, between, end = (axes[axis][window[axis]] for window in (first, middle, last))
            shares.append(np.expand_dims((between - start) / (end - start), 1 - axis))
    if all(np.allclose(share, 0.5, rtol=1e-9, atol=0) for share in shares):
        return 0.5
    is_on_chord = np.abs(shares[0] - shares[-1]) < 1e-9
    return np.where(is_on_chord, shares[0], np.nan)


def _coordinates(axes: Sequence[Floats], window: Window, index: Sequence[np.intp]) -> list[float]:
    """The coordinates of the point that has this index within the window."""
    return [float(axis[part][i]) for axis, part, i in zip(axes, window, index, strict=False)]
