"""`analyze`: everything that can be said of one metric, as plain data."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from landscape_service.analysis.comparison import comparison_row
from landscape_service.analysis.convexity import NO_CHORDS, chord_test
from landscape_service.analysis.curvature import convexity_in_full
from landscape_service.analysis.members import SEED, Results, grouped, members_of, own_names
from landscape_service.analysis.minima import find_minima
from landscape_service.analysis.profiles import basin, path_statistics
from landscape_service.analysis.surface import (
    MetricSource,
    metrics_of,
    source_of,
    space_of,
    surface_of,
)
from landscape_service.core.errors import JobError
from landscape_service.core.grid import SAME_PLACE, Floats, Integers
from landscape_service.core.space import BY_DIFFERENCES

_MOST_POINTS = {1: (1 << 22) + 1, 2: 2049}
_BAND_ROWS = 512


def analyze(
    dataset: Results,
    metric: str | None = None,
    rise: float = 0.1,
    *,
    select: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Minima, convexity, the basin around the centre and, for a line, the path's statistics.

    The basin reaches as far as the metric stays within `rise` of its value at the centre. For a
    matrix there are `rows`, one for each model with the mean and spread over its seeds, and each
    member's own findings under `members`. `select` picks one label of some dimensions.
    """
    if not 0 < rise < math.inf:
        raise JobError(f"rise must be a positive number, not {rise}.")
    members = members_of(dataset, select)
    if not members[0].labels:
        return _findings(members[0].dataset, metric, rise)
    groups = {
        name: [{"labels": m.labels} | _findings(m.dataset, metric, rise) for m in group]
        for name, group in grouped(members, SEED).items()
    }
    every = [found for group in groups.values() for found in group]
    rows = [comparison_row(name, group) for name, group in groups.items()]
    return {"metric": every[0]["metric"], "rows": _as_json(rows, {}), "members": every}


def _findings(dataset: xr.Dataset, metric: str | None, rise: float) -> dict[str, Any]:
    source = source_of(dataset, metric)
    method = BY_DIFFERENCES.rstrip(".") if space_of(dataset).facts.get("by_differences") else ""
    if not source.nodes:
        values = {name: float(source.dataset[name]) for name in metrics_of(source.dataset)}
        facts = {
            "metric": source.metric,
            "basis": source.basis,
            "remark": ". ".join(filter(None, [source.remark, method])),
        }
        return dict(_as_json(facts | {"values": values}, {}))
    most = _MOST_POINTS[len(source.nodes)]
    surface = surface_of(source, most)
    # Convexity says something of a loss, and nothing of a score.
    chords = (
        NO_CHORDS
        if source.better == "higher"
        else chord_test(_as_plane(surface.values), surface.axes, source.error)
    )
    remarks = [source.remark, method]
    if source.tf32_error:
        remarks.append(f"Allows for TF32's measured error of {source.tf32_error:.2g} of a value")
    if surface.values.shape != tuple(map(len, source.nodes)):
        size = " x ".join(map(str, surface.values.shape))
        remarks.append(f"Chords and passes are taken at {size}; each minimum is at full resolution")
    optima = optima_of(source, most)
    findings = {
        "metric": source.metric,
        "basis": source.basis,
        "remark": ". ".join(filter(None, remarks)),
        "not_finite": float((~np.isfinite(surface.values) & ~surface.missing).mean()),
        "better": source.better,
        "best": best_of(source, optima),
        "minima": [] if source.better == "higher" else optima,
        **({"maxima": optima} if source.better == "higher" else {}),
        "convex": not chords["failed"] if chords["tested"] else None,
        "chords": chords,
        "centre": _centre(source, rise),
        "landmarks": [
            {"name": name} | _finding(source, point, source.value_at(point))
            for name, point in space_of(dataset).checkpoints
        ],
    }
    if eigenvalues := space_of(dataset).facts.get("eigenvalues"):
        findings["eigenvalues"] = eigenvalues
    if in_full := convexity_in_full(dataset):
        findings["curvature"] = in_full
    if len(source.nodes) == 1:
        paths = {
            name: _path(source_of(source.dataset, name), most)
            for name in metrics_of(source.dataset)
        }
        findings |= {"barrier": paths[source.metric]["barrier"], "path": paths}
    return dict(_as_json(findings, own_names(dataset)))


def _sign(source: MetricSource) -> int:
    return -1 if source.better == "higher" else 1


def _as_plane(values: Floats) -> Floats:
    return values.reshape(len(values), -1)


def optima_of(source: MetricSource, most: int) -> list[dict[str, Any]]:
    """The minima, or where higher is better the maxima, best first."""
    lowest, rows, columns = _pooled(source, most)
    evaluated = source.dataset["evaluated"].transpose(*source.dimensions).values
    axes = [source.dataset[name].values for name in source.dimensions]
    found = []
    for minimum in find_minima(lowest, source.error):
        index = (int(rows[minimum.index]), int(columns[minimum.index]))[: len(axes)]
        found.append(
            {name: float(axis[i]) for name, axis, i in zip("xy", axes, index, strict=False)}
            | {
                "value": _sign(source) * minimum.value,
                "depth": minimum.depth,
                "global": bool(minimum.is_global),
                "on_border": any(
                    i in (0, len(a) - 1) for i, a in zip(index, axes, strict=True) if len(a) > 1
                ),
                "measured": bool(evaluated[index]) and source.basis != "derived",
            }
        )
    return found


def landmarks_of(source: MetricSource) -> list[list[float]]:
    """The points that compete with the grid's for the best: the centre, and the checkpoints.

    Of a part that was selected from a grid, only those inside it.
    """
    space, stored = space_of(source.dataset), json.loads(source.dataset.attrs.get("grid", "{}"))
    points = [point for _, point in space.checkpoints]
    shape = [source.dataset.sizes[name] for name in source.dimensions]
    if shape != [axis["points"] for axis in stored.get("axes", ())]:
        points = list(filter(source.covers, points))
    return [space.centre, *points] if source.covers(space.centre) else points


def best_of(source: MetricSource, optima: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The best of the grid's `optima` and the landmarks. None if no direction is known."""
    found = [{key: best[key] for key in (*source.dimensions, "value")} for best in optima[:1]]
    for point in landmarks_of(source):
        if (value := source.value_at(point)) is not None and math.isfinite(value):
            found.append(_finding(source, point, value))
    if not (found and source.better):
        return None
    return min(found, key=lambda each: _sign(source) * each["value"])


def _finding(source: MetricSource, point: list[float], value: float | None) -> dict[str, Any]:
    return dict(zip(source.dimensions, point, strict=True)) | {"value": value}


def _pooled(source: MetricSource, most: int) -> tuple[Floats, Integers, Integers]:
    """The least value in each block of a large grid, with the row and column where it lies."""
    down, across = (*source.nodes, np.zeros(1, dtype=np.int64))[:2]
    height, width = (max(1, math.ceil((len(nodes) - 1) / (most - 1))) for nodes in (down, across))
    step = height * max(1, _BAND_ROWS * 8192 // (height * len(across)))
    parts = []
    for start in range(0, len(down), step):
        rows = down[start : start + step]
        band = _sign(source) * _as_plane(source.read((rows, across)[: len(source.nodes)]))
        margins = [(0, -len(rows) % height), (0, -len(across) % width)]
        padded = np.pad(np.where(np.isfinite(band), band, np.inf), margins, constant_values=np.inf)
        squares = padded.reshape(len(padded) // height, height, -1, width).swapaxes(1, 2)
        blocks = squares.reshape(*squares.shape[:2], -1)
        inner_rows, inner_columns = np.divmod(blocks.argmin(2), width)
        first_rows, first_columns = np.ix_(
            np.arange(0, len(rows), height), np.arange(0, len(across), width)
        )
        parts.append(
            (blocks.min(2), rows[first_rows + inner_rows], across[first_columns + inner_columns])
        )
    lowest, at_rows, at_columns = map(np.concatenate, zip(*parts, strict=True))
    return lowest, at_rows, at_columns


def _centre(source: MetricSource, rise: float) -> dict[str, Any] | None:
    """The value at the model's own weights, and the basin along the grid lines nearest to them.

    None where they lie outside the grid, and were not measured.
    """
    axes, wanted = source.coordinates(source.nodes), space_of(source.dataset).centre
    centre: dict[str, Any] = {"value": source.value_at(wanted), "rise": rise}
    if not source.covers(wanted):
        places = zip(source.dimensions, wanted, strict=True)
        unknown = {name: {"at": at, "curvature": None, "width": None} for name, at in places}
        return None if centre["value"] is None else centre | unknown
    nearest = [int(np.abs(axis - at).argmin()) for axis, at in zip(axes, wanted, strict=False)]
    point = [nodes[index : index + 1] for nodes, index in zip(source.nodes, nearest, strict=True)]
    for number, name in enumerate(source.dimensions):
        line = source.read((*point[:number], source.nodes[number], *point[number + 1 :])).ravel()
        at = float(axes[number][nearest[number]])
        centre[name] = {
            "at": at,
            **basin(axes[number], line, nearest[number], _sign(source) * rise, source.tf32_error),
        }
    return centre


def _path(source: MetricSource, most: int) -> dict[str, Any]:
    line = surface_of(source, most)
    known = ~line.missing | line.missing.all()
    x, values, space = line.axes[0][known], line.values[known], space_of(source.dataset)
    for point in landmarks_of(source):  # The ends, where they are no points of the grid.
        is_new = not np.isclose(x, point[0], 0, SAME_PLACE * np.ptp(x) / len(x)).any()
        if is_new and source.covers(point) and (value := source.value_at(point)) is not None:
            index = np.searchsorted(x, point[0])
            x, values = np.insert(x, index, point[0]), np.insert(values, index, value)
    return path_statistics(x, values, space, source.better)


def _as_json(value: Any, names: Mapping[str, str]) -> Any:
    """JSON has no NaN. Keys in `names` are renamed."""
    if isinstance(value, dict):
        return {names.get(key, key): _as_json(inner, names) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_json(inner, names) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
