"""What a map of the Hessian's extreme eigenvalues shows."""

from typing import Any

import numpy as np
import xarray as xr

from landscape_service.analysis.surface import metrics_of, source_of, surface_of

NEGLIGIBLE = 0.01
"""Of the largest eigenvalue. Li et al. (2018) call negative curvature below this insignificant."""
_MOST_SIDE = 2049


def convexity_in_full(dataset: xr.Dataset) -> dict[str, Any] | None:
    """Unlike the chords of a slice, this covers every direction in which weights may move."""
    ratio = next((name for name in metrics_of(dataset) if name.endswith("_eigenvalue_ratio")), "")
    if not ratio or (smallest := ratio.removesuffix("ratio") + "min") not in dataset:
        return None
    ratios, lowest = (
        surface_of(source_of(dataset, name, True), _MOST_SIDE).values for name in (ratio, smallest)
    )
    known = np.isfinite(ratios)
    negative = np.where(lowest < 0, ratios, 0)[known]
    if not known.any():
        return None
    return {
        "points": int(known.sum()),
        "share_not_convex": float((negative > NEGLIGIBLE).mean()),
        "largest_ratio": float(negative.max()),
        "threshold": NEGLIGIBLE,
    }
