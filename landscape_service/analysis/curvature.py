"""What a map of the Hessian's extreme eigenvalues shows."""

from typing import TypedDict

import numpy as np
import xarray as xr

from landscape_service.analysis.attributes import metrics_of, space_of
from landscape_service.analysis.surface import source_of, surface_of
from landscape_service.core.grid import Floats

NEGLIGIBLE = 0.01
"""The share of the largest eigenvalue below which Li et al. (2018) ignore negative curvature."""
_MOST_SIDE = 2049  # Points an axis, as in `analyze`.


class FullConvexity(TypedDict):
    """How much the loss curves down, over the points whose eigenvalues were measured."""

    points: int
    share_not_convex: float
    largest_ratio: float
    threshold: float


def convexity_in_full(dataset: xr.Dataset) -> FullConvexity | None:
    """The loss's convexity by its Hessian's eigenvalues. None if the result has no map of them.

    Unlike the chords of a slice, this covers every direction in which weights may move.
    """
    ratio_names = [name for name in metrics_of(dataset) if name.endswith("_eigenvalue_ratio")]
    if not ratio_names or "curvature_of" in space_of(dataset).facts:  # Only the Hessian tells.
        return None
    smallest_name = ratio_names[0].removesuffix("ratio") + "min"
    if smallest_name not in dataset:
        return None
    ratios = _measured_values(dataset, ratio_names[0])
    smallest = _measured_values(dataset, smallest_name)
    known = np.isfinite(ratios)
    if not known.any():
        return None
    downward_ratios = np.where(smallest < 0, ratios, 0)[known]
    return {
        "points": int(known.sum()),
        "share_not_convex": float((downward_ratios > NEGLIGIBLE).mean()),
        "largest_ratio": float(downward_ratios.max()),
        "threshold": NEGLIGIBLE,
    }


def _measured_values(dataset: xr.Dataset, metric: str) -> Floats:
    return surface_of(source_of(dataset, metric, measured_only=True), _MOST_SIDE).values
