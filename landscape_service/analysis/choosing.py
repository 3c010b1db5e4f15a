"""The point of a result that a user means: by its coordinates, or the best."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xarray as xr

from landscape_service.analysis.attributes import space_of
from landscape_service.analysis.findings import best_of, landmarks_of, optima_of
from landscape_service.analysis.means import parts_of_mean
from landscape_service.analysis.surface import MetricSource, source_of
from landscape_service.core.errors import JobError
from landscape_service.core.provenance import is_outdated

_MOST_SIDE = 2049  # Points an axis, as in `analyze`.

Score = Callable[[Mapping[str, float]], float]
"""A function that ranks a point by its metrics' values. Lower is better."""


def candidates_for(
    dataset: xr.Dataset, at: str | float | Sequence[float], metric: str | None
) -> tuple[list[list[float]], Score]:
    """The points that `at` may mean, with the likeliest last, and a score to choose among them."""
    if at == "best":
        return _candidates_for_best(dataset, metric)
    return [_point_at(dataset, at)], _equal_score


def _equal_score(values: Mapping[str, float]) -> float:
    """The score where there is only one candidate."""
    return 0


def _point_at(dataset: xr.Dataset, at: str | float | Sequence[float]) -> list[float]:
    """The coordinates that the user gave, checked against the result's space."""
    space = space_of(dataset)
    expected = f"`at` is best, or {len(space.labels)} number(s) such as 0.5 or 0.5,1"
    point = _parse_coordinates(at)
    if point is None or len(point) != len(space.labels) or not all(map(math.isfinite, point)):
        raise JobError(f"{expected}, not {at}.")
    if space.curve and not 0 <= point[0] <= 1:
        raise JobError(f"{expected}, not {at}, which lies beyond the curve's ends.")
    return point


def _parse_coordinates(at: str | float | Sequence[float]) -> list[float] | None:
    """The numbers in a text such as "0.5,1", a number or a sequence. None if one is no number."""
    try:
        parts = at.split(",") if isinstance(at, str) else np.atleast_1d(at)
        return [float(part) for part in parts if part != ""]
    except (ValueError, TypeError):
        return None


def _candidates_for_best(
    dataset: xr.Dataset, metric: str | None
) -> tuple[list[list[float]], Score]:
    """The landmarks that have no value, the best measured point, and the best estimated one."""
    source = source_of(dataset, metric)
    if not source.better:
        raise JobError(
            f"Whether a higher or a lower {source.metric} is better is not known, so there is no "
            "best point. Say which under [better] and run the job again, or give coordinates."
        )
    if is_outdated(dataset):
        raise JobError("This member is outdated, so it has no best point. Run its job again.")
    if not source.nodes:
        return [[]], _equal_score
    measured = source_of(dataset, metric, measured_only=True)
    best_points = [*_best_point(measured), *_best_point(source)]
    if not best_points:
        raise JobError(f"No value of {source.metric} is finite, so there is no best point.")
    unmeasured = [tuple(point) for point in landmarks_of(source) if source.value_at(point) is None]
    distinct = dict.fromkeys([*unmeasured, *best_points])
    names = parts_of_mean(dataset, source.metric) or [source.metric]
    sign = source.sign

    def score(values: Mapping[str, float]) -> float:
        return sign * sum(values.get(name, 0) for name in names)

    return [list(point) for point in distinct], score


def _best_point(source: MetricSource) -> list[tuple[float, ...]]:
    """A list of the best point's coordinates, which is empty if no value is finite."""
    best = best_of(source, optima_of(source, _MOST_SIDE))
    return [tuple(best[name] for name in source.dimensions)] if best else []
