"""Formulas that stand for loss surfaces."""

import numpy as np

CLUSTERS = np.random.default_rng(0).normal([-0.5, 0.4], 0.1, (20, 2)).ravel()


def tilted(x, y):
    """A valley with no symmetry, so that swapped or flipped axes show."""
    return 2 + x + 10 * y**2 + x * y


def well(x, y, at=(0.37, -0.52), sigma=0.03):
    """A shallow bowl with a narrow dip."""
    return (
        2
        + 0.3 * (x**2 + y**2)
        - 1.5 * np.exp(-((x - at[0]) ** 2 + (y - at[1]) ** 2) / (2 * sigma**2))
    )


# Each with the largest share of a 1025 x 1025 grid that refinement may measure.
SURFACES = {
    "well": (well, 0.02),
    "well between the starting nodes": (lambda x, y: well(x, y, (1 / 64, 33 / 64)), 0.02),
    "k-means": (lambda x, y: sum(np.minimum((p - x) ** 2, (p - y) ** 2) for p in CLUSTERS), 0.04),
    "cliff": (lambda x, y: 1 + x**2 + 5 * (x + 0.4 * y > 0.2), 0.04),
    "NaN region": (
        lambda x, y: np.where((x - 0.3) ** 2 + y**2 < 0.1, np.nan, 1 + x * y + y**2),
        0.04,
    ),
    "infinite region": (lambda x, y: np.where(x + y > 1.1, np.inf, np.exp(3 * x)), 0.04),
    "sign change": (lambda x, y: np.sin(3 * x) + y**3 - 0.2, 0.02),
    "zero minimum": (lambda x, y: (x - 0.1) ** 4 + (y + 0.3) ** 2, 0.02),
    "constant zero": (lambda x, y: 0 * x * y, 0.005),
}
