"""The point of a result that a user means: by its coordinates, or the best."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr

from landscape_service.analysis.findings import best_of, landmarks_of, optima_of
from landscape_service.analysis.surface import parts_of_mean, source_of, space_of
from landscape_service.core.errors import JobError

_MOST_SIDE = 2049

Score = Callable[[Mapping[str, float]], float]
"""Of a point's values. Lower is better."""


def candidates_for(
    dataset: xr.Dataset, at: Any, metric: str | None
) -> tuple[list[list[float]], Score]:
    """The likeliest comes last. The best estimate, and a landmark with no value, are tried too."""
    return _best(dataset, metric) if at == "best" else ([_point(dataset, at)], lambda _: 0)


def _point(dataset: xr.Dataset, at: Any) -> list[float]:
    space = space_of(dataset)
    with suppress(ValueError, TypeError):
        parts = at.split(",") if isinstance(at, str) else np.atleast_1d(at)
        point = [float(part) for part in parts if part != ""]
        if len(point) == len(space.labels) and all(map(math.isfinite, point)):
            if space.curve and not 0 <= point[0] <= 1:
                at = f"{at}, which lies beyond the curve's ends"
            else:
                return point
    raise JobError(
        f"`at` is best, or {len(space.labels)} number(s) such as 0.5 or 0.5,1, not {at}."
    )


def _best(dataset: xr.Dataset, metric: str | None) -> tuple[list[list[float]], Score]:
    source = source_of(dataset, metric)
    if not source.better:
        raise JobError(
            f"Whether a higher or a lower {source.metric} is better is not known, so there is no "
            "best point. Say which under [better] and run the job again, or give coordinates."
        )
    if not source.nodes:
        return [[]], lambda _: 0
    sources = [source_of(dataset, metric, measured_only=True), source]
    found = [best_of(each, optima_of(each, _MOST_SIDE)) for each in sources]
    if not any(found):
        raise JobError(f"No value of {source.metric} is finite, so there is no best point.")
    unmeasured = [tuple(point) for point in landmarks_of(source) if source.value_at(point) is None]
    best = [tuple(each[name] for name in source.dimensions) for each in found if each]
    points = dict.fromkeys([*unmeasured, *best])
    names, sign = (
        parts_of_mean(dataset, source.metric) or [source.metric],
        -1 if source.better == "higher" else 1,
    )
    return list(map(list, points)), lambda values: sign * sum(values.get(name, 0) for name in names)
