"""One HTML file that works offline, with a rotatable surface and a contour view."""

import base64
import html
import json
import math
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import PurePath
from string import Template
from typing import Any

import numpy as np
import xarray as xr

from landscape_service.analysis.surface import (
    Surface,
    metrics_of,
    name_of,
    source_of,
    space_of,
    surface_of,
)
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.report.files import replacing
from landscape_service.report.marks import marks_of
from landscape_service.report.style import Scale, choose_range

_MOST_VALUES = 700_000  # 7.5 MB as text, beside plotly's own 5.
_MOST_SIDE = {1: 8193, 2: 301}


def write_page(
    datasets: Sequence[xr.Dataset],
    path: str | os.PathLike[str],
    *,
    metric: str | None = None,
    scale: Scale = "auto",
    vmin: float | None = None,
    vmax: float | None = None,
    title: str | None = None,
) -> None:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise JobError("An .html page needs plotly: install the `html` extra.") from error
    first = source_of(datasets[0], metric).metric
    count = sum(len(metrics_of(dataset)) for dataset in datasets)
    views = []
    for dataset in datasets:
        axes = len(dataset["evaluated"].dims)
        room = _MOST_VALUES // count
        most = max(2, min(_MOST_SIDE[axes], math.isqrt(room) if axes == 2 else room // 2))
        for name in sorted(metrics_of(dataset), key=first.__ne__):
            surface = surface_of(source_of(dataset, name), most)
            chosen = (scale, vmin, vmax) if name == first else ("auto", None, None)
            label = f"{name_of(dataset)}: {name}" if len(datasets) > 1 else name
            views.append(_view(surface, label, *chosen))
    page = Template(
        files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    ).substitute(
        title=html.escape(title or name_of(datasets[0])),
        plotly=get_plotlyjs(),
        views=json.dumps(views, allow_nan=False).replace("<", "\\u003c"),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _encoded(values: Floats) -> str:
    return base64.b64encode(values.astype("<f8").tobytes()).decode()


def _view(
    surface: Surface, label: str, scale: Scale, low: float | None, high: float | None
) -> dict[str, Any]:
    dataset, finite = surface.source.dataset, surface.finite
    shown = choose_range([finite], scale, low, high)
    linear = choose_range([finite], "linear", low, high)
    log = (
        choose_range([finite], "log", low, high)
        if shown.log
        or ((finite > 0).any() and (low is None or low > 0) and (high is None or high > 0))
        else None
    )
    space = space_of(dataset)
    view = {
        "label": label,
        "metric": surface.metric,
        "remark": surface.remark,
        "labels": space.labels,
        "isometric": space.isometric,
        "axes": list(map(_encoded, surface.axes)),
        "values": _encoded(surface.values.T),
        "log": shown.log,
        "limits": {"linear": [linear.low, linear.high], "log": log and [log.low, log.high]},
        "landmarks": [
            {key: mark[key] for key in ("name", "x", "y") if key in mark}
            for mark in space.landmarks
        ],
        "facts": _facts(dataset),
    }
    if len(surface.axes) == 2:
        marks = marks_of(surface)
        paths = {name: path.tolist() for name, path in marks.paths.items()}
        view |= {"paths": paths, "names": marks.names, "minima": marks.minima.tolist()}
    return view


def _facts(dataset: xr.Dataset) -> dict[str, str]:
    space, job = space_of(dataset), json.loads(dataset.attrs["job"]) or {}
    mask = dataset["evaluated"].values
    facts = {
        "model": job.get("model", {}).get("call"),
        "checkpoint": PurePath(job.get("model", {}).get("checkpoint") or "").name,
        "data": ", ".join(
            f"{name}: {table['call']}" for name, table in job.get("data", {}).items()
        ),
        "loss": (job.get("loss") or job.get("measure") or {}).get("call"),
        "space": space.kind,
        **{
            key.replace("_", " "): json.dumps(value)
            for key, value in space.facts.items()
            if key != "gram"
        },
        "grid": " x ".join(map(str, mask.shape)),
        "measured": f"{np.count_nonzero(mask):,} points",
        "versions": ", ".join(map(" ".join, json.loads(dataset.attrs["versions"]).items())),
    }
    return {key: value for key, value in facts.items() if value}
