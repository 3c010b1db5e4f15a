"""`export`: a result in formats that other programs read."""

import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from landscape_service.analysis.surface import metrics_of, source_of, surface_of
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.report.files import replacing, require_ending
from landscape_service.report.style import choose_range

_CSV_BAND_POINTS = 1 << 18
_VTS_SIDE, _STL_SIDE = 2049, 513
_STL_WIDTH, _STL_RELIEF, _STL_BASE = 100.0, 40.0, 3.0  # Millimetres.


def export(dataset: xr.Dataset, path: str | os.PathLike[str], metric: str | None = None) -> str:
    """Write .csv, .npz, .vts or .stl, by the ending, and return what a reader should know.

    `metric` gives the heights of the last two.
    """
    ending = require_ending(path, _WRITERS)
    metric = source_of(dataset, metric).metric
    try:
        with replacing(path) as draft:
            return _WRITERS[ending](
                dataset.transpose("x", "y", missing_dims="ignore"), draft, metric
            )
    except ImportError as error:
        raise JobError(f"A {ending} file needs {error.name}: install the `mesh` extra.") from error


def _columns(dataset: xr.Dataset) -> list[str]:
    metrics = metrics_of(dataset)
    estimates = [name for metric in metrics if (name := f"{metric}_estimate") in dataset]
    return [*metrics, *estimates, "evaluated"]


def _write_csv(dataset: xr.Dataset, path: Path, _: str) -> str:
    rows = max(1, _CSV_BAND_POINTS // dataset.sizes.get("y", 1))
    with path.open("w", encoding="utf-8", newline="") as file:
        for start in range(0, dataset.sizes["x"], rows):
            band = dataset[_columns(dataset)].isel(x=slice(start, start + rows))
            table = band.to_dataframe(dim_order=list(dataset["evaluated"].dims)).reset_index()
            # A spreadsheet would run a name that starts like a formula.
            names = [f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name for name in table]
            table.to_csv(file, header=names if not start else False, index=False, na_rep="nan")
    return ""


def _write_npz(dataset: xr.Dataset, path: Path, _: str) -> str:
    # What np.savez does, but with one array in memory at a time.
    with zipfile.ZipFile(path, "w") as archive:
        for name in (*dataset["evaluated"].dims, *_columns(dataset)):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, dataset[name].copy(deep=False).values)
    return ""


def _relief(dataset: xr.Dataset, metric: str, side: int) -> tuple[Any, Floats, str]:
    """The surface, its heights from 0 to 1 with gaps at the top, and how they were scaled."""
    if "y" not in dataset.dims or min(dataset["evaluated"].shape) < 2:
        raise JobError("A .vts or .stl file needs a plane. Export a line as .csv or .npz.")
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


_WRITERS: dict[str, Callable[[xr.Dataset, Path, str], str]] = {
    ".csv": _write_csv,
    ".npz": _write_npz,
    ".vts": _write_vts,
    ".stl": _write_stl,
}
