"""`export`: a result in formats that other programs read."""

import csv
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from landscape_service.analysis.attributes import DERIVED, metrics_of, with_attributes
from landscape_service.analysis.members import (
    Member,
    Results,
    axis_renames,
    labels_along,
    layer_trace_of,
    members_of,
)
from landscape_service.analysis.surface import Surface, join_remarks, source_of, surface_of
from landscape_service.core.aliases import Label
from landscape_service.core.errors import JobError, listed
from landscape_service.core.grid import Floats
from landscape_service.core.layers import LAYER, column_for
from landscape_service.core.provenance import OUTDATED, is_outdated
from landscape_service.report.files import replacing, require_ending
from landscape_service.report.style import choose_range

_CSV_BAND_POINTS = 1 << 18  # Rows that are in memory at a time.
_VTS_SIDE = 2049  # The most points an axis.
_STL_SIDE = 513
_STL_WIDTH = 100.0  # Millimetres along the longer side.
_STL_RELIEF = 40.0  # Millimetres from the lowest value to the highest.
_STL_BASE = 3.0  # Millimetres below the lowest value.
_STL_LEAST_SIDE = 0.2  # Of the longer side.
_FORMULA_STARTS = tuple("=+-@\t\r")


def export(
    dataset: Results,
    path: str | os.PathLike[str],
    metric: str | None = None,
    *,
    select: Mapping[str, Label] | None = None,
) -> str:
    """Write .csv, .npz, .vts or .stl, by the ending, and return what a reader should know.

    `metric` gives the heights of the last two, which hold one plane. `select` picks one label of
    some dimensions.
    """
    ending = require_ending(path, [*_TABLES, *_MESHES])
    members = [_for_export(member, metric) for member in members_of(dataset, select)]
    if any(is_outdated(member.dataset) for member in members):
        members = list(map(_with_outdated_column, members))
    if ending in _MESHES:
        _require_one_plane(members, ending)
    first = members[0].dataset
    try:
        with replacing(path) as draft:
            if ending in _MESHES:
                return _MESHES[ending](first, draft, source_of(first, metric).metric)
            _TABLES[ending](members, draft)
    except ImportError as error:
        raise JobError(f"A {ending} file needs {error.name}: install the `mesh` extra.") from error
    derived = json.loads(first.attrs[DERIVED])
    return f"Derived, and not measured: {listed(derived)}." if derived else ""


def _for_export(member: Member, metric: str | None) -> Member:
    """The member indexed [x, y], with its axes' own names, and with `metric` if that is a mean."""
    dataset = source_of(_with_layers_apart(member.dataset), metric).dataset
    dataset = dataset.transpose("x", "y", ..., missing_dims="ignore")
    return replace(member, dataset=dataset.rename(axis_renames(dataset)))


def _with_layers_apart(dataset: xr.Dataset) -> xr.Dataset:
    """The dataset with a metric for each layer's trace, and for its error, as a store has them."""
    if not (trace := layer_trace_of(dataset)):
        return dataset
    columns = {
        column_for(name, layer): dataset[name].sel({LAYER: layer}, drop=True)
        for name in (trace, f"{trace}_error")
        if name in dataset
        for layer in dataset[LAYER].values.tolist()
    }
    return with_attributes(dataset.assign(columns), {"metrics": [*metrics_of(dataset), *columns]})


def _with_outdated_column(member: Member) -> Member:
    """The member, with a variable that says at each point whether it is outdated."""
    dataset = member.dataset.drop_vars(OUTDATED, errors="ignore")
    mask = dataset["evaluated"]
    marks = mask.dims, np.full(mask.shape, is_outdated(member.dataset))
    return replace(member, dataset=dataset.assign({OUTDATED: marks}))


def _require_one_plane(members: Sequence[Member], ending: str) -> None:
    shape = members[0].dataset["evaluated"].shape
    if len(shape) < 2 or min(shape) < 2:
        raise JobError(f"A {ending} file needs a plane. Export this result as .csv or .npz.")
    if len(members) > 1:
        raise JobError(
            f"A {ending} file holds one plane. Use `select` on: {', '.join(members[0].labels)}."
        )


def _variables(dataset: xr.Dataset) -> list[str]:
    """The variables to export: the metrics, their estimates, and the mask if any is measured."""
    metrics = metrics_of(dataset)
    estimates = [f"{metric}_estimate" for metric in metrics]
    names = metrics + [name for name in estimates if name in dataset]
    derived = json.loads(dataset.attrs[DERIVED])
    if any(metric not in derived for metric in metrics):
        names.append("evaluated")
    if OUTDATED in dataset.data_vars:
        names.append(OUTDATED)
    return names


def _all_variables(members: Sequence[Member]) -> list[str]:
    """The variables to export that any of the members has."""
    return list(dict.fromkeys(name for member in members for name in _variables(member.dataset)))


def _escape_formula(value: object) -> object:
    """Put a quote before a text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def _write_csv(members: Sequence[Member], path: Path) -> None:
    """Write a row for each point of each member."""
    dimensions = dict.fromkeys(
        name for member in members for name in (*member.labels, *member.dataset["evaluated"].dims)
    )
    header = [*dimensions, *_all_variables(members)]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(map(_escape_formula, header))
        for member in members:
            for table in _csv_bands(member):
                table.reindex(columns=header).to_csv(file, header=False, index=False, na_rep="nan")


def _csv_bands(member: Member) -> Iterator[pd.DataFrame]:
    """One member's rows, a band of x at a time."""
    dataset = member.dataset
    labels = {name: _escape_formula(label) for name, label in member.labels.items()}
    band_height = max(1, _CSV_BAND_POINTS // dataset.sizes.get("y", 1))
    for start in range(0, dataset.sizes.get("x", 1), band_height):
        band = dataset.isel(x=slice(start, start + band_height), missing_dims="ignore")
        axes = band["evaluated"].dims
        arrays = xr.broadcast(*(band[name] for name in (*axes, *_variables(dataset))))
        columns = {array.name: array.transpose(*axes).values.ravel() for array in arrays}
        yield pd.DataFrame(columns | labels)


def _write_npz(members: Sequence[Member], path: Path) -> None:
    """Write an array for each dimension, and one for each variable over all the members."""
    first = members[0].dataset
    labels = {dimension: labels_along(members, dimension) for dimension in members[0].labels}
    matrix_shape = tuple(map(len, labels.values()))
    axes = first["evaluated"].dims
    is_full_matrix = math.prod(matrix_shape) == len(members)
    if not is_full_matrix or not all(
        np.array_equal(member.dataset[axis], first[axis]) for member in members for axis in axes
    ):
        raise JobError("A .npz file needs results with the same axes. Export them one by one.")

    def values_of(member: Member, name: str) -> Floats:
        if name not in member.dataset:
            return np.full(first["evaluated"].shape, np.nan)
        return member.dataset[name].copy(deep=False).values  # The dataset would cache them.

    def arrays() -> Iterator[tuple[str, ArrayLike]]:
        yield from labels.items()
        for axis in axes:
            yield str(axis), first[axis].values
        for name in _all_variables(members):
            parts = [values_of(member, name) for member in members]
            yield name, np.reshape(parts, matrix_shape + parts[0].shape) if labels else parts[0]

    # What np.savez does, but with one array in memory at a time.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def _relief(dataset: xr.Dataset, metric: str, most_side: int) -> tuple[Surface, Floats, str]:
    """The surface, its heights from 0 to 1 with gaps at the top, and how they were scaled."""
    surface = surface_of(source_of(dataset, metric), most_side)
    value_range = choose_range([surface.finite])
    low, high = value_range.low, value_range.high
    values = np.where(np.isfinite(surface.values), surface.values, high).clip(low, high)
    scaled = np.log if value_range.log else np.asarray
    heights = (scaled(values) - scaled(low)) / (scaled(high) - scaled(low))
    scale = f"Heights show {metric} from {low:.4g} to {high:.4g}"
    if value_range.log:
        scale += " on a log scale"
    return surface, heights, join_remarks([scale, surface.remark]) + "."


def _write_vts(dataset: xr.Dataset, path: Path, metric: str) -> str:
    """Write a ParaView surface that carries every variable, and return how it was scaled."""
    from pyevtk.hl import gridToVTK

    surface, heights, remark = _relief(dataset, metric, _VTS_SIDE)
    nodes = surface.source.thinned(_VTS_SIDE)
    x, y = np.meshgrid(*surface.axes, indexing="ij")
    z = heights * np.ptp(x) / 2
    point_data = {
        name: _as_layer(surface.source.select(name, nodes).values.astype(float))
        for name in _variables(dataset)
    }
    gridToVTK(str(path.with_suffix("")), *map(_as_layer, (x, y, z)), pointData=point_data)
    return remark


def _as_layer(plane: Floats) -> Floats:
    """A plane as VTK takes it: a contiguous volume that is one point thick."""
    return np.ascontiguousarray(plane[..., None])


def _write_stl(dataset: xr.Dataset, path: Path, metric: str) -> str:
    """Write a solid for printing, whose top is the surface, and return how it was scaled."""
    from stl import mesh

    surface, heights, remark = _relief(dataset, metric, _STL_SIDE)
    spans = np.array([np.ptp(axis) for axis in surface.axes])
    sides = _STL_WIDTH * np.maximum(spans / spans.max(), _STL_LEAST_SIDE)
    millimetres = [
        (axis - axis[0]) / np.ptp(axis) * side
        for axis, side in zip(surface.axes, sides, strict=True)
    ]
    x, y = np.meshgrid(*millimetres, indexing="ij")
    top = np.stack([x, y, _STL_BASE + _STL_RELIEF * heights], axis=-1)
    triangles = _closed_solid(top, sides)
    solid = mesh.Mesh(np.zeros(len(triangles), dtype=mesh.Mesh.dtype))
    solid.vectors = triangles
    solid.save(str(path))
    return remark


def _closed_solid(top: Floats, sides: Floats) -> Floats:
    """The triangles of a watertight solid between a grid of points, `top`, and the ground."""
    # Anticlockwise from above.
    rim = np.concatenate([top[:-1, 0], top[-1, :-1], top[:0:-1, -1], top[0, :0:-1]])
    foot = rim * [1, 1, 0]
    next_rim, next_foot = np.roll(rim, -1, 0), np.roll(foot, -1, 0)
    middle = np.broadcast_to([*(sides / 2), 0], foot.shape)
    faces = [
        (top[:-1, :-1], top[1:, :-1], top[1:, 1:]),  # The top.
        (top[:-1, :-1], top[1:, 1:], top[:-1, 1:]),
        (foot, next_foot, next_rim),  # The walls.
        (foot, next_rim, rim),
        (middle, next_foot, foot),  # The bottom.
    ]
    return np.concatenate([np.stack(face, axis=-2).reshape(-1, 3, 3) for face in faces])


_TABLES = {".csv": _write_csv, ".npz": _write_npz}
_MESHES = {".vts": _write_vts, ".stl": _write_stl}
