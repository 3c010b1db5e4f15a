"""One HTML file that works offline, with a rotatable surface and a contour view."""

import base64
import html
import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import PurePath
from string import Template
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.colors import to_hex

from landscape_service.analysis.members import SEED, Member
from landscape_service.analysis.surface import (
    DERIVED,
    Surface,
    metrics_of,
    name_of,
    source_of,
    space_of,
)
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.report.files import replacing
from landscape_service.report.lines import curves_of, remark_on
from landscape_service.report.marks import marks_of
from landscape_service.report.options import PlotOptions

_MOST_VALUES = 700_000  # 7.5 MB as text, beside plotly's own 5.
_MOST_SIDE = {1: 8193, 2: 301}


def write_page(members: Sequence[Member], path: str | os.PathLike[str], look: PlotOptions) -> None:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise JobError("An .html page needs plotly: install the `html` extra.") from error
    first = source_of(members[0].dataset, look.metric).metric
    room = _MOST_VALUES // sum(len(metrics_of(member.dataset)) for member in members)
    views = []
    for has_y in dict.fromkeys("y" in member.dataset.dims for member in members):
        alike = [member for member in members if ("y" in member.dataset.dims) == has_y]
        for metric in dict.fromkeys([first, *(n for m in alike for n in metrics_of(m.dataset))]):
            own = replace(look, metric=metric)
            own = own if metric == first else replace(own, scale="auto", vmin=None, vmax=None)
            is_mean = metric == first and metric not in metrics_of(members[0].dataset)
            if having := [m for m in alike if is_mean or metric in metrics_of(m.dataset)]:
                own = own if len(having) == len(members) else replace(own, labels=())
                views.append((_planes if has_y else _lines)(having, own, room))
    page = Template(
        files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    ).substitute(
        title=html.escape(
            look.title
            or ("landscapes" if "result" in members[0].labels else name_of(members[0].dataset))
        ),
        plotly=get_plotlyjs(),
        views=json.dumps(views, allow_nan=False).replace("<", "\\u003c"),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _encoded(values: Floats) -> str:
    return base64.b64encode(values.astype("<f8").tobytes()).decode()


def _view(surfaces: Sequence[Surface], look: PlotOptions) -> dict[str, Any]:
    """One scale serves all that it can show."""
    linear, log = replace(look, scale="linear").range(surfaces), None
    with suppress(JobError):
        log = replace(look, scale="log").range(surfaces)
    return {
        "metric": surfaces[0].metric,
        "quantity": look.quantity(surfaces[0].metric),
        "log": look.range(surfaces).log,
        "limits": {"linear": [linear.low, linear.high], "log": log and [log.low, log.high]},
    }


def _scene(surface: Surface, name: str, look: PlotOptions) -> dict[str, Any]:
    space = space_of(surface.source.dataset)
    return {
        "name": name,
        "remark": surface.remark,
        "labels": [
            given or own
            for given, own in zip((look.xlabel, look.ylabel), space.labels, strict=False)
        ],
        "landmarks": [
            {k: mark[k] for k in ("name", "x", "y") if k in mark} for mark in space.landmarks
        ],
        "facts": _facts(surface.source.dataset),
    }


def _lines(members: Sequence[Member], look: PlotOptions, room: int) -> dict[str, Any]:
    groups = look.groups(members, SEED)
    curves = curves_of(groups, look, max(2, min(_MOST_SIDE[1], room // 4)))
    lines = [
        {"name": name, "colour": curve.colour, "x": _encoded(curve.x), "seeds": len(curve.seeds)}
        | {key: _encoded(getattr(curve.values, key)(0)) for key in ("mean", "min", "max")}
        for name, curve in zip(groups, curves, strict=True)
    ]
    scene = _scene(curves[0].seeds[0], "", look) | {
        "lines": lines,
        "remark": remark_on(curves),
        "place": [],
    }
    view = _view([seed for curve in curves for seed in curve.seeds], look)
    return view | {"scenes": [scene], "sliders": []}


def _planes(members: Sequence[Member], look: PlotOptions, room: int) -> dict[str, Any]:
    most = max(2, min(_MOST_SIDE[2], math.isqrt(room)))
    surfaces = [look.surface(member, look.metric, most) for member in members]
    dimensions = dict.fromkeys(name for member in members for name in member.labels)
    stops = {d: list(dict.fromkeys(member.labels.get(d) for member in members)) for d in dimensions}
    scenes = []
    for name, member, surface in zip(look.groups(members), members, surfaces, strict=True):
        marks = marks_of(surface)
        plane = {
            "place": [labels.index(member.labels.get(d)) for d, labels in stops.items()],
            "isometric": space_of(member.dataset).isometric,
            "axes": list(map(_encoded, surface.axes)),
            "values": _encoded(surface.values.T),
            "paths": {key: path.tolist() for key, path in marks.paths.items()},
            "names": marks.names,
            "optimum": marks.optimum,
            "minima": marks.minima.tolist(),
        }
        scenes.append(_scene(surface, name, look) | plane)
    steps = np.linspace(0, 1, 17)
    palette = [[at, to_hex(colormaps[look.cmap](at))] for at in steps.tolist()]
    sliders = [{"name": name, "stops": len(labels)} for name, labels in stops.items()]
    return _view(surfaces, look) | {"scenes": scenes, "sliders": sliders, "palette": palette}


def _facts(dataset: xr.Dataset) -> dict[str, str]:
    space, job = space_of(dataset), json.loads(dataset.attrs.get("job", "{}")) or {}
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
        "measured": ""
        if json.loads(dataset.attrs[DERIVED])
        else f"{np.count_nonzero(mask):,} points",
        "versions": ", ".join(
            map(" ".join, json.loads(dataset.attrs.get("versions", "{}")).items())
        ),
    }
    return {key: value for key, value in facts.items() if value}
