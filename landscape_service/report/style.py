"""The choices that a picture makes by itself: its scale and its limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats

Scale = Literal["auto", "linear", "log"]

_LOG_RATIO = 20
_MOST_DECADES = 3
_LARGEST_POWER = 100  # Matplotlib's ticks overflow on a much wider range.


@dataclass(frozen=True)
class Range:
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

    def steps(self, count: int) -> Floats:
        return (np.geomspace if self.log else np.linspace)(self.low, self.high, count)


def choose_range(
    samples: Sequence[Floats],
    scale: Scale = "auto",
    low: float | None = None,
    high: float | None = None,
) -> Range:
    """One range for all the finite `samples`."""
    values = np.concatenate(samples)
    if not len(values):
        values = np.array([1.0])
    if any(limit is not None and not math.isfinite(limit) for limit in (low, high)):
        raise JobError("The limits must be finite.")
    positive = values[values > 0]
    if scale == "log" and (not len(positive) or any(v is not None and v <= 0 for v in (low, high))):
        raise JobError("A log scale needs positive values and limits. Use --scale linear.")
    may_be_log = (
        len(positive) > 0.99 * len(values) and values.min() >= 0 and (low is None or low > 0)
    )
    wide = may_be_log and np.quantile(positive, 0.95) > _LOG_RATIO * positive.min()
    log = scale == "log" or (scale == "auto" and bool(wide))
    drawn = np.log10(positive).clip(-_LARGEST_POWER, _LARGEST_POWER) if log else values
    bottom, top = _limits(drawn, log)
    bottom, top = (10**bottom, 10**top) if log else (bottom, top)
    bottom, top = bottom if low is None else low, top if high is None else high
    if bottom >= top and (low is not None or high is not None):
        raise JobError(f"The lower limit ({bottom:g}) must be below the upper ({top:g}).")
    if top - bottom <= 1e-12 * abs(top):  # A constant surface.
        margin = 0.05 * abs(top) or 1.0
        bottom, top = bottom - margin, top + margin
    slack = 1e-9 * (top - bottom)
    return Range(bottom, top, log, (values.min() < bottom - slack, values.max() > top + slack))


def _limits(values: Floats, log: bool) -> tuple[float, float]:
    """The extremes, except one so far out that it would wash out the rest."""
    least, low, middle, high, most = map(float, np.quantile(values, [0, 0.02, 0.5, 0.98, 1]))
    spread = high - low
    if not spread:
        return least, most
    # Minima are what the picture is for, so the low end gets far more room.
    bottom = max(least, min(low, middle - _MOST_DECADES)) if log else least
    if not log and least < low - 20 * spread:
        bottom = low
    return bottom, most if most <= high + spread else high
