"""The worst rise of the loss within a radius, by ascent, and so a lower bound."""

import math
from collections.abc import Sequence

from torch import Tensor

from landscape_service.curvature.derivatives import Derivatives

_MOST_STEPS = 20
_LEAST_GAIN = 1e-3
_SHORTEST_STEP = 0.2


def sharpness(loss: Derivatives, here: float, radius: float, starts: Sequence[Tensor]) -> float:
    rises = [_ascend(loss, here, radius, start) for start in starts if start.any()]
    return max([0.0, *rises])


def _ascend(loss: Derivatives, here: float, radius: float, start: Tensor) -> float:
    """Each step turns toward the gradient, all the way at first, as suits a convex loss."""
    offset, turn = start * (radius / start.norm()), 1.0
    best, slope = loss.gradient(offset)
    for _ in range(_MOST_STEPS):
        if not (math.isfinite(best) and slope.any() and turn >= _SHORTEST_STEP):
            break
        trial = offset.lerp(slope * (radius / slope.norm()), turn)
        value, next_slope = loss.gradient(trial := trial * (radius / trial.norm()))
        gain = value - best
        if gain > 0:
            offset, best, slope = trial, value, next_slope
        if abs(gain) <= _LEAST_GAIN * abs(best - here):
            break
        turn *= 1 if gain > 0 else 0.5
    return math.inf if math.isnan(best) else best - here
