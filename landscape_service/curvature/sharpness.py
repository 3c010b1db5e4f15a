"""The worst rise of the loss within a radius, by ascent, and so a lower bound."""

import math
from collections.abc import Sequence

from torch import Tensor

from landscape_service.curvature.derivatives import Derivatives

# An ascent ends after this many steps, once a step changes its rise by less than this share, or
# once failed steps have halved its turn to below this.
_MOST_STEPS = 20
_LEAST_GAIN = 1e-3
_SMALLEST_TURN = 0.2


def sharpness(loss: Derivatives, here: float, radius: float, starts: Sequence[Tensor]) -> float:
    """The largest rise above the loss `here` that an ascent from any of `starts` finds."""
    rises = [_ascend(loss, here, radius, start) for start in starts if start.any()]
    return max([0.0, *rises])


def _ascend(loss: Derivatives, here: float, radius: float, start: Tensor) -> float:
    """Climbs on the sphere of `radius` from the direction `start`, and returns the best rise.

    Each step turns toward the gradient, all the way at first, as suits a convex loss.
    """

    def on_sphere(direction: Tensor) -> Tensor:
        factor: Tensor = radius / direction.norm()
        return direction * factor

    offset = on_sphere(start)
    best, slope = loss.gradient(offset)
    turn = 1.0
    for _ in range(_MOST_STEPS):
        if not (math.isfinite(best) and slope.any() and turn >= _SMALLEST_TURN):
            break
        trial = on_sphere(offset.lerp(on_sphere(slope), turn))
        trial_loss, trial_slope = loss.gradient(trial)
        gain = trial_loss - best
        if gain > 0:
            offset, best, slope = trial, trial_loss, trial_slope
        else:
            turn /= 2
        if abs(gain) <= _LEAST_GAIN * abs(best - here):
            break
    return math.inf if math.isnan(best) else best - here
