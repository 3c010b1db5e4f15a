"""The chord test: f(l a + (1 - l) b) <= l f(a) + (1 - l) f(b)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from landscape_service.analysis.noise import ROUNDING, roughness
from landscape_service.core.grid import Floats

_DIRECTIONS = [
    (down, across)
    for down in range(4)
    for across in range(-3, 4)
    if math.gcd(down, across) == 1 and (down or across > 0)
]
NO_CHORDS: dict[str, Any] = {"tested": 0, "failed": 0, "share_failed": 0.0, "worst": None}
_MOST_ROUNDING = 1e-4  # Of the range. Rougher than this, a surface really is not convex.


@np.errstate(all="ignore")
def chord_test(values: Floats, axes: Sequence[Floats], error: float = 0.0) -> dict[str, Any]:
    """Over a plane or a one-column line, with chords in 16 directions and of doubling lengths."""
    values = np.where(np.isfinite(values), values, np.nan)
    finite = values[np.isfinite(values)]
    noise = np.minimum(roughness(values), _MOST_ROUNDING * (np.ptp(finite) if len(finite) else 0))
    slack = (ROUNDING + error) * np.abs(values) + noise / 2
    lower, upper = values - slack, values + slack
    places = [*axes, np.zeros(1)][:2]
    tested, failed, worst = 0, 0, None
    for direction in _DIRECTIONS:
        longest = min(
            (n - 1) // (2 * abs(d)) for n, d in zip(values.shape, direction, strict=True) if d
        )
        for length in sorted({longest, *(1 << k for k in range(longest.bit_length()))} - {0}):
            first, middle, last = (
                _shifted(values.shape, direction, length, sign) for sign in (-1, 0, 1)
            )
            share = _share(places, direction, first, middle, last)
            excess = lower[middle] - ((1 - share) * upper[first] + share * upper[last])
            tested += int(np.count_nonzero(~np.isnan(excess)))
            if count := int(np.count_nonzero(excess > 0)):
                failed += count
                height = values[middle] - ((1 - share) * values[first] + share * values[last])
                at = np.unravel_index(np.where(excess > 0, height, -np.inf).argmax(), excess.shape)
                if worst is None or height[at] > worst["excess"]:
                    ends = [
                        [float(p[s][i]) for p, s, i in zip(axes, end, at, strict=False)]
                        for end in (first, last)
                    ]
                    worst = {"from": ends[0], "to": ends[1], "excess": float(height[at])}
    return {
        "tested": tested,
        "failed": failed,
        "share_failed": failed / max(tested, 1),
        "worst": worst,
    }


def _shifted(
    shape: tuple[int, ...], direction: tuple[int, int], length: int, sign: int
) -> tuple[slice, ...]:
    """The chords' midpoints, or with a sign one of their ends. Long chords are thinned out."""
    reaches = [step * length for step in direction]
    return tuple(
        slice(abs(reach) + sign * reach, n - abs(reach) + sign * reach, min(length, 4))
        for n, reach in zip(shape, reaches, strict=True)
    )


def _share(places: Sequence[Floats], direction: tuple[int, int], *spans: tuple[slice, ...]) -> Any:
    """How far along its chord each middle point is; NaN where uneven spacing puts it off it."""
    shares = []
    for axis in (a for a in range(2) if direction[a]):
        first, middle, last = (places[axis][span[axis]] for span in spans)
        shares.append(np.expand_dims((middle - first) / (last - first), 1 - axis))
    if all(np.allclose(share, 0.5, rtol=1e-9, atol=0) for share in shares):
        return 0.5
    return np.where(np.abs(shares[0] - shares[-1]) < 1e-9, shares[0], np.nan)
