"""`analyze`: everything that can be said of one metric, as plain data.

To add a finding:

1. Write a function that computes it as plain data, from a `MetricSource` or a `Surface`.
2. Give it a key in `_grid_findings`. It is then in what `analyze` returns, and in `--json`.
3. Give it a paragraph of text in `_SECTIONS`, in `report/tables.py`.
4. If a matrix's table should compare it, add it to `_compared_figures` in `comparison.py`.
5. Describe its key in `docs/results.md`.
"""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from landscape_service.analysis.attributes import metrics_of, space_of
from landscape_service.analysis.comparison import comparison_row
from landscape_service.analysis.convexity import NO_CHORDS, ChordTest, chord_test
from landscape_service.analysis.curvature import convexity_in_full
from landscape_service.analysis.members import (
    SEED,
    Results,
    axis_renames,
    grouped,
    layer_trace_of,
    members_of,
)
from landscape_service.analysis.minima import find_minima
from landscape_service.analysis.profiles import PathStatistics, basin, path_statistics
from landscape_service.analysis.surface import (
    MetricSource,
    Surface,
    join_remarks,
    source_of,
    stride_for,
    surface_of,
)
from landscape_service.core.aliases import Json, Label
from landscape_service.core.errors import JobError
from landscape_service.core.grid import SAME_PLACE, Floats, Integers
from landscape_service.core.layers import LAYER
from landscape_service.core.provenance import is_outdated
from landscape_service.core.space import BY_DIFFERENCES, describe_curvature

_MOST_POINTS = {1: (1 << 22) + 1, 2: 2049}  # An axis, by the number of axes: 4 million in all.
_BAND_POINTS = 1 << 22  # A larger grid is read in bands of about this size, to bound memory.


def analyze(
    dataset: Results,
    metric: str | None = None,
    rise: float = 0.1,
    *,
    select: Mapping[str, Label] | None = None,
) -> dict[str, Json]:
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
    rows = []
    member_findings = []
    for name, seeds in grouped(members, SEED).items():
        seed_findings = [
            {"labels": seed.labels, **_findings(seed.dataset, metric, rise)} for seed in seeds
        ]
        rows.append(comparison_row(name, seed_findings))
        member_findings += seed_findings
    return {
        "metric": member_findings[0]["metric"],
        "rows": _as_json(rows, {}),
        "members": member_findings,
    }


def _findings(dataset: xr.Dataset, metric: str | None, rise: float) -> dict[str, Json]:
    """The findings of one landscape, ready for JSON."""
    source = source_of(dataset, metric)
    if not source.nodes:
        return dict(_as_json(_gridless_findings(source), {}))
    return dict(_as_json(_grid_findings(source, rise), axis_renames(dataset)))


def _gridless_findings(source: MetricSource) -> dict[str, object]:
    """The findings of a result with no grid: each metric's value at its one point."""
    dataset = source.dataset
    findings: dict[str, object] = {
        "metric": source.metric,
        "basis": source.basis,
        "remark": _remark_on_source(source),
        "values": {name: float(dataset[name]) for name in metrics_of(dataset)},
    }
    if (name := layer_trace_of(dataset)) and f"{name}_error" in dataset:
        columns = (dataset[each].values.tolist() for each in (LAYER, name, f"{name}_error"))
        findings["layers"] = {
            layer: {"trace": trace, "error": error}
            for layer, trace, error in zip(*columns, strict=True)
        }
    return findings


def _grid_findings(source: MetricSource, rise: float) -> dict[str, object]:
    """The findings of a line or a plane, each under its key. A new finding goes here."""
    most_side = _MOST_POINTS[len(source.nodes)]
    surface = surface_of(source, most_side)
    chords = _chords(surface)
    optima = optima_of(source, most_side)
    optima_by_key = {"minima": optima}
    if source.better == "higher":
        optima_by_key = {"minima": [], "maxima": optima}

    # Every line and plane has these.
    findings: dict[str, object] = {
        "metric": source.metric,
        "basis": source.basis,
        "remark": _remark_on_surface(surface),
        "not_finite": float(surface.not_finite.mean()),
        "better": source.better,
        "best": best_of(source, optima),
        **optima_by_key,
        "convex": chords["failed"] == 0 if chords["tested"] else None,
        "chords": chords,
        "centre": _centre(source, rise),
        "landmarks": _checkpoint_values(source),
    }

    # These are left out where they do not apply.
    if eigenvalues := space_of(source.dataset).facts.get("eigenvalues"):
        findings["eigenvalues"] = eigenvalues
    if search := space_of(source.dataset).facts.get("search"):
        best = best_of(source, optima)
        findings["search"] = search | {
            "coefficients_at_best": best and _coefficients_at(best, search)
        }
    if full_convexity := convexity_in_full(source.dataset):
        findings["curvature"] = full_convexity
    if len(source.nodes) == 1:
        paths = {
            name: _path(source_of(source.dataset, name), most_side)
            for name in metrics_of(source.dataset)
        }
        findings["barrier"] = paths[source.metric]["barrier"]
        findings["path"] = paths
    return findings


def _coefficients_at(point: Mapping[str, float], search: Mapping[str, Json]) -> dict[str, float]:
    """The coefficient of each fine-tune at a point of a merge's plane."""
    coordinates = [point[name] for name in "xy" if name in point]
    coefficients = np.array(coordinates) @ np.array(search["axes"])
    return dict(zip(search["coefficients"], coefficients.tolist(), strict=True))


def _remark_on_source(source: MetricSource) -> str:
    """What a reader must know about how the values were obtained."""
    remarks = [source.remark, describe_curvature(space_of(source.dataset).facts)]
    if space_of(source.dataset).facts.get("by_differences"):
        remarks.append(BY_DIFFERENCES.rstrip("."))
    return join_remarks(remarks)


def _remark_on_surface(surface: Surface) -> str:
    """What a reader must know about the values, and about how they were analysed."""
    source = surface.source
    remarks = [_remark_on_source(source)]
    if source.tf32_error:
        remarks.append(f"Allows for TF32's measured error of {source.tf32_error:.2g} of a value")
    if surface.values.shape != tuple(map(len, source.nodes)):
        size = " x ".join(map(str, surface.values.shape))
        remarks.append(f"Chords and passes are taken at {size}; each minimum is at full resolution")
    return join_remarks(remarks)


def _chords(surface: Surface) -> ChordTest:
    """The chord test of a loss. Convexity says nothing of a score, so that is not tested."""
    if surface.source.better == "higher":
        return NO_CHORDS
    return chord_test(_as_plane(surface.values), surface.axes, surface.source.error)


def _as_plane(values: Floats) -> Floats:
    """A plane as it is, or a line as one column."""
    return values.reshape(len(values), -1)


def optima_of(source: MetricSource, most_side: int) -> list[dict[str, Json]]:
    """The minima, or where higher is better the maxima, best first."""
    lowest, rows, columns = _pooled(source, most_side)
    evaluated = source.dataset["evaluated"].transpose(*source.dimensions).values
    axes = [source.dataset[name].values for name in source.dimensions]
    optima = []
    for minimum in find_minima(lowest, source.error):
        row_and_column = int(rows[minimum.index]), int(columns[minimum.index])
        index = row_and_column[: len(axes)]
        places = list(zip(axes, index, strict=True))
        point = [float(axis[i]) for axis, i in places]
        optima.append(
            {
                **_named(source, point),
                "value": source.sign * minimum.value,
                "depth": minimum.depth,
                "global": minimum.is_global,
                "on_border": any(i in (0, len(axis) - 1) for axis, i in places if len(axis) > 1),
                "measured": bool(evaluated[index]) and source.basis != "derived",
            }
        )
    return optima


def landmarks_of(source: MetricSource) -> list[list[float]]:
    """The points that compete with the grid's for the best: the centre, and the checkpoints.

    A part that was selected from a grid has only those inside it.
    """
    space = space_of(source.dataset)
    stored_grid = json.loads(source.dataset.attrs.get("grid", "{}"))
    stored_shape = [axis["points"] for axis in stored_grid.get("axes", ())]
    shape = [source.dataset.sizes[name] for name in source.dimensions]
    points = [point for _, point in space.checkpoints]
    if shape != stored_shape:
        points = [point for point in points if source.covers(point)]
    return [space.centre, *points] if source.covers(space.centre) else points


def best_of(source: MetricSource, optima: Sequence[Mapping[str, Json]]) -> dict[str, float] | None:
    """The coordinates and the `value` of the best of the grid's `optima` and the landmarks.

    None if no value is finite, if it is not known which way is better, or if it is outdated.
    """
    candidates = []
    if optima:
        candidates.append({key: optima[0][key] for key in (*source.dimensions, "value")})
    for point in landmarks_of(source):
        value = source.value_at(point)
        if value is not None and math.isfinite(value):
            candidates.append({**_named(source, point), "value": value})
    if not candidates or not source.better or is_outdated(source.dataset):
        return None
    return min(candidates, key=lambda candidate: source.sign * candidate["value"])


def _checkpoint_values(source: MetricSource) -> list[dict[str, object]]:
    """The name, the coordinates and the value of each checkpoint in the space."""
    return [
        {"name": name, **_named(source, point), "value": source.value_at(point)}
        for name, point in space_of(source.dataset).checkpoints
    ]


def _named(source: MetricSource, point: Sequence[float]) -> dict[str, float]:
    """A point's coordinates, by the names of their axes."""
    return dict(zip(source.dimensions, point, strict=True))


def _pooled(source: MetricSource, most_side: int) -> tuple[Floats, Integers, Integers]:
    """The least signed value in each block of a large grid, with its row and its column."""
    is_plane = len(source.nodes) == 2
    rows = source.nodes[0]
    columns = source.nodes[1] if is_plane else np.zeros(1, dtype=np.int64)
    block_height = stride_for(len(rows), most_side)
    block_width = stride_for(len(columns), most_side)
    band_height = block_height * max(1, _BAND_POINTS // (block_height * len(columns)))
    bands = []
    for start in range(0, len(rows), band_height):
        band_rows = rows[start : start + band_height]
        nodes = (band_rows, columns) if is_plane else (band_rows,)
        band = source.sign * _as_plane(source.read(nodes))
        least, at_rows, at_columns = _block_minima(band, block_height, block_width)
        bands.append((least, band_rows[at_rows], columns[at_columns]))
    least, at_rows, at_columns = map(np.concatenate, zip(*bands, strict=True))
    return least, at_rows, at_columns


def _block_minima(values: Floats, height: int, width: int) -> tuple[Floats, Integers, Integers]:
    """The least finite value in each block of this size, with its row and column in `values`."""
    row_count, column_count = values.shape
    margins = [(0, -row_count % height), (0, -column_count % width)]
    padded = np.pad(np.where(np.isfinite(values), values, np.inf), margins, constant_values=np.inf)
    blocks = padded.reshape(len(padded) // height, height, -1, width).swapaxes(1, 2)
    flat_blocks = blocks.reshape(*blocks.shape[:2], -1)
    inner_rows, inner_columns = np.divmod(flat_blocks.argmin(2), width)
    first_rows, first_columns = np.ix_(
        np.arange(0, row_count, height), np.arange(0, column_count, width)
    )
    return flat_blocks.min(2), first_rows + inner_rows, first_columns + inner_columns


def _centre(source: MetricSource, rise: float) -> dict[str, object] | None:
    """The value at the model's own weights, and the basin along the grid lines nearest to them.

    None where they lie outside the grid, and were not measured.
    """
    point = space_of(source.dataset).centre
    value = source.value_at(point)
    centre: dict[str, object] = {"value": value, "rise": rise}
    if not source.covers(point):
        if value is None:
            return None
        for name, at in _named(source, point).items():
            centre[name] = {"at": at, "curvature": None, "width": None}
        return centre
    axes = source.coordinates(source.nodes)
    nearest = [int(np.abs(axis - at).argmin()) for axis, at in zip(axes, point, strict=True)]
    for along, name in enumerate(source.dimensions):
        axis, index = axes[along], nearest[along]
        line = _line_through(source, nearest, along)
        centre[name] = {
            "at": float(axis[index]),
            **basin(axis, line, index, source.sign * rise, source.tf32_error),
        }
    return centre


def _line_through(source: MetricSource, index: Sequence[int], along: int) -> Floats:
    """The values on the grid line that runs along one axis, through the node with this index."""
    nodes = [axis_nodes[i : i + 1] for axis_nodes, i in zip(source.nodes, index, strict=True)]
    nodes[along] = source.nodes[along]
    return source.read(tuple(nodes)).ravel()


def _path(source: MetricSource, most_side: int) -> PathStatistics:
    """The statistics of one metric along a line, from its measured points and its landmarks."""
    line = surface_of(source, most_side)
    x, values = line.axes[0], line.values
    if not line.missing.all():
        x, values = x[~line.missing], values[~line.missing]
    for point in landmarks_of(source):  # The ends, where they are no points of the grid.
        tolerance = SAME_PLACE * np.ptp(x) / len(x)
        is_on_grid = np.isclose(x, point[0], rtol=0, atol=tolerance).any()
        if is_on_grid or not source.covers(point):
            continue
        if (value := source.value_at(point)) is not None:
            index = np.searchsorted(x, point[0])
            x = np.insert(x, index, point[0])
            values = np.insert(values, index, value)
    return path_statistics(x, values, space_of(source.dataset), source.better)


def _as_json(value: object, renames: Mapping[str, str]) -> Json:
    """A copy with its keys renamed, and with None for each NaN or infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {renames.get(key, key): _as_json(inner, renames) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_json(inner, renames) for inner in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
