"""The choices that a picture makes by itself: its scale and its limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from matplotlib.ticker import MaxNLocator

from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats

Scale = Literal["auto", "linear", "log"]

NOT_FINITE_COLOUR = "#d6336c"
UNMEASURED_COLOUR = "#d9d9d9"
FEW_POINTS = 20
"""An axis with at most this many points has them drawn, or it would pass for dense data."""

_LOG_RATIO = 20  # The scale is log if the 95th percentile is over this many times the least value.
_MOST_DECADES = 3  # A log scale cuts off outliers that are further than this below the median.
_LARGEST_POWER = 100  # Matplotlib's ticks overflow on a much wider range.
_ROUND_IN_A_DECADE: tuple[list[float], ...] = (
    [1],
    [1, 3],
    [1, 2, 5],
    [1, 1.5, 2, 3, 5, 7],
    [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8],
    [*np.arange(1, 2, 0.1), *np.arange(2, 5, 0.25), *np.arange(5, 10, 0.5)],
    [*np.arange(1, 10, 0.1)],
)


@dataclass(frozen=True)
class Range:
    """The values that an axis or a colour bar spans, and whether its scale is logarithmic."""

    low: float
    high: float
    log: bool
    clipped: tuple[bool, bool]
    """Whether there are values below, and above."""

    def around(self, margin: float) -> tuple[float, float]:
        """The limits, each moved out by this share of the range as it is drawn."""
        if self.log:
            factor = self.high**margin / self.low**margin
            return self.low / factor, self.high * factor
        room = margin * (self.high - self.low)
        return self.low - room, self.high + room

    def levels(self, count: int) -> Floats:
        """About `count` round values that cover the range, spaced about evenly as it is drawn."""
        decades = math.log10(self.high) - math.log10(self.low) if self.log else 0
        if decades < 1:
            locator = MaxNLocator(count, steps=[1, 2, 2.5, 5, 10])
            values = np.asarray(locator.tick_values(self.low, self.high))
            if self.log and values[0] <= 0:
                values[0] = 10 ** math.floor(math.log10(self.low))
            return values
        multiples = min(_ROUND_IN_A_DECADE, key=lambda m: abs(math.log(len(m) * decades / count)))
        stride = max(1, round(decades / count))
        first = math.floor(math.log10(self.low))
        powers = np.arange(first, math.log10(self.high) + stride + 1, stride)
        levels: Floats = np.outer(10.0**powers, multiples).ravel()
        start = np.searchsorted(levels, self.low * (1 + 1e-9)) - 1
        return levels[start : np.searchsorted(levels, self.high * (1 - 1e-9)) + 1]

    def ticks(self, count: int = 7) -> Floats:
        """About `count` round values within the range."""
        levels = self.levels(count)
        low, high = self.around(1e-9)
        return levels[(low <= levels) & (levels <= high)]


def choose_range(
    samples: Sequence[Floats],
    scale: Scale = "auto",
    low: float | None = None,
    high: float | None = None,
) -> Range:
    """One range for all the finite `samples`. `low` and `high` are the user's own limits."""
    values = np.concatenate(samples)
    if not len(values):
        values = np.array([1.0])
    user_limits = [limit for limit in (low, high) if limit is not None]
    if not all(map(math.isfinite, user_limits)):
        raise JobError("The limits must be finite.")
    positive = values[values > 0]
    if scale == "log" and (not len(positive) or any(limit <= 0 for limit in user_limits)):
        raise JobError("A log scale needs positive values and limits. Use --scale linear.")
    log = _suits_log(values, positive, low) if scale == "auto" else scale == "log"
    if log:
        powers = np.log10(positive).clip(-_LARGEST_POWER, _LARGEST_POWER)
        bottom, top = (10**power for power in _limits(powers, log))
    else:
        bottom, top = _limits(values, log)
    if low is not None:
        bottom = low
    if high is not None:
        top = high
    if user_limits and bottom >= top:
        raise JobError(f"The lower limit ({bottom:g}) must be below the upper ({top:g}).")
    if top - bottom <= 1e-12 * abs(top):  # A constant surface.
        margin = 0.05 * abs(top) or 1.0
        bottom, top = bottom - margin, top + margin
    slack = 1e-9 * (top - bottom)
    clipped = values.min() < bottom - slack, values.max() > top + slack
    return Range(bottom, top, log, clipped)


def _suits_log(values: Floats, positive: Floats, low: float | None) -> bool:
    """Whether the values are positive but for a few zeros, and span a wide enough ratio."""
    if len(positive) <= 0.99 * len(values) or values.min() < 0:
        return False
    if low is not None and low <= 0:
        return False
    return bool(np.quantile(positive, 0.95) > _LOG_RATIO * positive.min())


def _limits(values: Floats, log: bool) -> tuple[float, float]:
    """The extremes, except one so far out that it would wash out the rest."""
    least, low, middle, high, most = map(float, np.quantile(values, [0, 0.02, 0.5, 0.98, 1]))
    spread = high - low
    if not spread:
        return least, most
    # Minima are what the picture is for, so the low end gets far more room.
    if log:
        bottom = max(least, min(low, middle - _MOST_DECADES))
    else:
        bottom = low if least < low - 20 * spread else least
    top = most if most <= high + spread else high
    return bottom, top
