"""`export`: a result in formats that other programs read."""

import csv
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from landscape_service.analysis.members import Member, Results, members_of, own_names
from landscape_service.analysis.surface import DERIVED, metrics_of, source_of, surface_of
from landscape_service.core.errors import JobError, listed
from landscape_service.core.grid import Floats
from landscape_service.report.files import replacing, require_ending
from landscape_service.report.style import choose_range

_CSV_BAND_POINTS = 1 << 18
_VTS_SIDE, _STL_SIDE = 2049, 513
_STL_WIDTH, _STL_RELIEF, _STL_BASE = 100.0, 40.0, 3.0  # Millimetres.


def export(
    dataset: Results,
    path: str | os.PathLike[str],
    metric: str | None = None,
    *,
    select: Mapping[str, Any] | None = None,
) -> str:
    """Write .csv, .npz, .vts or .stl, by the ending, and return what a reader should know.

    `metric` gives the heights of the last two, which hold one plane. `select` picks one label of
    some dimensions.
    """
    ending, members = require_ending(path, [*_TABLES, *_MESHES]), members_of(dataset, select)
    members = [
        replace(
            m,
            dataset=source_of(m.dataset, metric).dataset.transpose(
                "x", "y", ..., missing_dims="ignore"
            ),
        )
        for m in members
    ]
    shape = members[0].dataset["evaluated"].shape
    if ending in _MESHES and (len(shape) < 2 or min(shape) < 2):
        raise JobError(f"A {ending} file needs a plane. Export this result as .csv or .npz.")
    if ending in _MESHES and len(members) > 1:
        raise JobError(
            f"A {ending} file holds one plane. Use `select` on: {', '.join(members[0].labels)}."
        )
    members = [replace(m, dataset=m.dataset.rename(own_names(m.dataset))) for m in members]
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


def _columns(dataset: xr.Dataset) -> list[str]:
    metrics = metrics_of(dataset)
    estimates = [name for metric in metrics if (name := f"{metric}_estimate") in dataset]
    has_measurements = not json.loads(dataset.attrs[DERIVED]).keys() >= set(metrics)
    return [*metrics, *estimates, *["evaluated"] * has_measurements]


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def _write_csv(members: Sequence[Member], path: Path) -> None:
    names = list(
        dict.fromkeys(n for m in members for n in (*m.labels, *m.dataset["evaluated"].dims))
    )
    names += dict.fromkeys(name for member in members for name in _columns(member.dataset))
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(map(_as_text, names))
        for member in members:
            dataset, labels = member.dataset, {k: _as_text(v) for k, v in member.labels.items()}
            rows = max(1, _CSV_BAND_POINTS // dataset.sizes.get("y", 1))
            for start in range(0, dataset.sizes.get("x", 1), rows):
                band = dataset.isel(x=slice(start, start + rows), missing_dims="ignore")
                axes = band["evaluated"].dims
                columns = xr.broadcast(*(band[name] for name in (*axes, *_columns(dataset))))
                table = pd.DataFrame(
                    {c.name: c.transpose(*axes).values.ravel() for c in columns} | labels
                )
                table.reindex(columns=names).to_csv(file, header=False, index=False, na_rep="nan")


def _write_npz(members: Sequence[Member], path: Path) -> None:
    first = members[0].dataset
    labels = {d: list(dict.fromkeys(m.labels.get(d) for m in members)) for d in members[0].labels}
    shape, axes = tuple(map(len, labels.values())), first["evaluated"].dims
    if math.prod(shape) != len(members) or not all(
        np.array_equal(m.dataset[a], first[a]) for m in members for a in axes
    ):
        raise JobError("A .npz file needs results with the same axes. Export them one by one.")

    def arrays() -> Iterator[tuple[Any, Any]]:
        yield from labels.items()
        yield from ((name, first[name].values) for name in axes)
        for name in dict.fromkeys(name for member in members for name in _columns(member.dataset)):
            parts = [
                m.dataset[name].copy(deep=False).values
                if name in m.dataset
                else np.full(first["evaluated"].shape, np.nan)
                for m in members
            ]
            yield name, np.reshape(parts, shape + parts[0].shape) if labels else parts[0]

    # What np.savez does, but with one array in memory at a time.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _relief(dataset: xr.Dataset, metric: str, side: int) -> tuple[Any, Floats, str]:
    """The surface, its heights from 0 to 1 with gaps at the top, and how they were scaled."""
    surface = surface_of(source_of(dataset, metric), side)
    shown = choose_range([surface.finite])
    scaled = np.log if shown.log else np.asarray
    values = np.where(np.isfinite(surface.values), surface.values, shown.high).clip(
        shown.low, shown.high
    )
    heights = (scaled(values) - scaled(shown.low)) / (scaled(shown.high) - scaled(shown.low))
    scale = f"Heights show {metric} from {shown.low:.4g} to {shown.high:.4g}"
    scale += " on a log scale" * shown.log
    return surface, heights, ". ".join(filter(None, [scale, surface.remark])) + "."


def _write_vts(dataset: xr.Dataset, path: Path, metric: str) -> str:
    from pyevtk.hl import gridToVTK

    surface, heights, remark = _relief(dataset, metric, _VTS_SIDE)
    nodes = surface.source.thinned(_VTS_SIDE)
    x, y = np.meshgrid(*surface.axes, indexing="ij")
    points = [np.ascontiguousarray(a[..., None]) for a in (x, y, heights * np.ptp(x) / 2)]
    arrays = {name: surface.source.read(nodes, name).astype(float) for name in _columns(dataset)}
    data = {name: np.ascontiguousarray(array[..., None]) for name, array in arrays.items()}
    gridToVTK(str(path.with_suffix("")), *points, pointData=data)
    return remark


def _write_stl(dataset: xr.Dataset, path: Path, metric: str) -> str:
    from stl import mesh

    surface, heights, remark = _relief(dataset, metric, _STL_SIDE)
    spans = np.array([np.ptp(axis) for axis in surface.axes])
    sides = _STL_WIDTH * np.maximum(spans / spans.max(), 0.2)
    x, y = np.meshgrid(
        *((a - a[0]) / np.ptp(a) * s for a, s in zip(surface.axes, sides, strict=True)),
        indexing="ij",
    )
    top = np.stack([x, y, _STL_BASE + _STL_RELIEF * heights], axis=-1)
    # Anticlockwise from above.
    rim = np.concatenate([top[:-1, 0], top[-1, :-1], top[:0:-1, -1], top[0, :0:-1]])
    foot = rim * [1, 1, 0]
    next_rim, next_foot = np.roll(rim, -1, 0), np.roll(foot, -1, 0)
    middle = np.broadcast_to([*(sides / 2), 0], foot.shape)
    faces = [
        (top[:-1, :-1], top[1:, :-1], top[1:, 1:]),
        (top[:-1, :-1], top[1:, 1:], top[:-1, 1:]),
        (foot, next_foot, next_rim),
        (foot, next_rim, rim),
        (middle, next_foot, foot),
    ]
    triangles = np.concatenate([np.stack(face, axis=-2).reshape(-1, 3, 3) for face in faces])
    solid = mesh.Mesh(np.zeros(len(triangles), dtype=mesh.Mesh.dtype))
    solid.vectors = triangles
    solid.save(str(path))
    return remark


_TABLES = {".csv": _write_csv, ".npz": _write_npz}
_MESHES = {".vts": _write_vts, ".stl": _write_stl}
