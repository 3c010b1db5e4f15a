"""How large a difference between nearby values may be put down to rounding."""

import numpy as np

from landscape_service.core.grid import Floats

ROUNDING = 1e-6
"""The relative error allowed for rounding: a few units in the last place of float32."""

_BLOCK = 16  # The side of the blocks of points in which noise is estimated.
_ORDER = 6  # Of the differences.
# The median size of normal noise is 0.6745 sigma. The sixth binomial row's squares add up to 924.
_SIGMA_PER_MEDIAN = 1 / (0.6745 * 924**0.5)
_COARSEST_ROUNDING = 2**-7  # Relative: one step of bfloat16.
_SIGMAS = 10  # From the lowest of many noisy values to the highest.


@np.errstate(all="ignore")
def roughness(values: Floats) -> Floats:
    """The spread of the noise around each point of a plane or of a one-column line.

    Sixth differences all but remove a smooth surface, and their median ignores creases.
    """
    estimates = []
    for axis in range(2):
        if values.shape[axis] < _BLOCK:
            continue
        margins = [(0, 0), (0, 0)]
        margins[axis] = (_ORDER // 2, _ORDER // 2)
        differences = np.pad(np.abs(np.diff(values, _ORDER, axis)), margins, "reflect")
        estimates.append(_block_medians(np.nan_to_num(differences, posinf=0)))
    if not estimates:
        return np.zeros(values.shape)
    return np.asarray(np.minimum.reduce(estimates) * _SIGMA_PER_MEDIAN * _SIGMAS)


def noise_around(line: Floats, centre: int) -> float:
    """The standard deviation of the rounding in a line's values, near one of them."""
    near = line[max(centre - _BLOCK, 0) : centre + _BLOCK + 1]
    differences = np.abs(np.diff(near, _ORDER))
    differences = differences[np.isfinite(differences)]
    if len(differences) < _ORDER or not np.diff(near).any():
        return ROUNDING / 10 * abs(float(line[centre]))
    noise = float(np.median(differences)) * _SIGMA_PER_MEDIAN
    # A steep bend on a coarse grid raises the differences too, by more than rounding can. Values
    # that reach zero may be differences of larger ones, so their size sets no such limit.
    if (near > 0).all():
        noise = min(noise, _COARSEST_ROUNDING * float(line[centre]))
    # Rounding gives steps with flat stretches between them, in which a median would see nothing.
    flat_share = np.mean(np.diff(near) == 0)
    step_noise = float(differences.mean() * flat_share) * _SIGMA_PER_MEDIAN
    return max(noise, step_noise)


def _block_medians(values: Floats) -> Floats:
    """For each value, the median of the block that it lies in."""
    height, width = (_BLOCK, _BLOCK) if values.shape[1] > 1 else (4 * _BLOCK, 1)
    margins = [(0, -len(values) % height), (0, -values.shape[1] % width)]
    padded = np.pad(values, margins, "symmetric")
    blocks = padded.reshape(len(padded) // height, height, -1, width)
    medians = np.median(blocks, axis=(1, 3)).repeat(height, 0).repeat(width, 1)
    return np.asarray(medians[: len(values), : values.shape[1]])
