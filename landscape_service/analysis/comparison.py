"""One model's findings over its seeds, as a row of a table."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from landscape_service.analysis.members import SEED
from landscape_service.core.aliases import Json, Label


class SeedSummary(TypedDict):
    """One figure over the seeds. Both numbers are NaN if some seed lacks it."""

    mean: float
    spread: float | None
    """The standard deviation. None for a single seed."""


class ComparisonRow(TypedDict):
    """One entry of the `rows` that `analyze` returns for a matrix."""

    name: str
    labels: dict[str, Label]
    seeds: int
    basis: str
    is_unfinished: bool
    is_outdated: bool
    figures: dict[str, SeedSummary]


def comparison_row(name: str, seeds: Sequence[Mapping[str, Json]]) -> ComparisonRow:
    """The summary of one model, from the findings of each of its seeds."""
    figures_by_seed = [_compared_figures(findings) for findings in seeds]
    summaries = {
        key: _summary([figures.get(key) for figures in figures_by_seed])
        for key in figures_by_seed[0]
    }
    return {
        "name": name,
        "labels": {key: label for key, label in seeds[0]["labels"].items() if key != SEED},
        "seeds": len(seeds),
        "basis": ", ".join(dict.fromkeys(findings["basis"] for findings in seeds)),
        "is_unfinished": any(findings["remark"].startswith("Unfinished") for findings in seeds),
        "is_outdated": any(findings["remark"].startswith("Outdated") for findings in seeds),
        "figures": summaries,
    }


def _summary(figures: Sequence[float | None]) -> SeedSummary:
    values = np.array(figures, dtype=float)
    # Measured from the first value, so that equal values have a spread of exactly zero.
    spread = float((values - values[0]).std(ddof=1)) if len(values) > 1 else None
    return {"mean": float(values.mean()), "spread": spread}


def _compared_figures(findings: Mapping[str, Json]) -> dict[str, float | None]:
    """The numbers among one member's findings that get a column, by the column's heading."""
    if "values" in findings:  # A result with no grid.
        return {
            name: value for name, value in findings["values"].items() if "_residual_" not in name
        }
    centre = findings["centre"] or {}
    best = findings["best"] or {}
    figures = {"centre": centre.get("value"), "best": best.get("value")}
    for axis in "xy":
        if axis in centre:
            figures[f"curvature in {axis}"] = centre[axis]["curvature"]
            figures[f"width in {axis}"] = centre[axis]["width"]
    if "barrier" in findings:
        figures["barrier"] = findings["barrier"]
    return figures
