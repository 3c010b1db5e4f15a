"""One HTML file that works offline, with a rotatable surface and a contour view.

The script in `page.html` draws the data that is built here. A *view* is one metric, which the
reader picks from a menu. It has a *scene* for each plane, which sliders pick, or one for all lines.
"""

import base64
import html
import json
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import PurePath
from string import Template

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.colors import to_hex

from landscape_service.analysis.members import SEED, Member, labels_along
from landscape_service.analysis.surface import (
    DERIVED,
    Surface,
    metrics_of,
    name_of,
    source_of,
    space_of,
)
from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.report.files import replacing
from landscape_service.report.lines import LossCurve, curves_of, remark_on
from landscape_service.report.marks import marks_of
from landscape_service.report.options import PlotOptions

_MOST_VALUES = 700_000  # 7.5 MB as text, beside plotly's own 5.
_MOST_LINE_POINTS = 8193
_MOST_PLANE_SIDE = 301
_ARRAYS_PER_LINE = 4  # Its x, mean, min and max.
_PALETTE_STEPS = 17


def write_page(
    members: Sequence[Member], path: str | os.PathLike[str], options: PlotOptions
) -> None:
    """Write the members as an .html page, with a view of each of their metrics."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise JobError("An .html page needs plotly: install the `html` extra.") from error
    views = _views(members, options)
    default_title = "landscapes" if "result" in members[0].labels else name_of(members[0].dataset)
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = Template(template).substitute(
        title=html.escape(options.title or default_title),
        plotly=get_plotlyjs(),
        # A "<" in a label could close the script that holds the data.
        views=json.dumps(views, allow_nan=False).replace("<", "\\u003c"),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _views(members: Sequence[Member], options: PlotOptions) -> list[dict[str, Json]]:
    """A view of each metric, with the chosen one first. Planes and lines get separate views."""
    chosen = source_of(members[0].dataset, options.metric).metric
    chosen_is_mean = chosen not in metrics_of(members[0].dataset)
    values_each = _MOST_VALUES // sum(len(metrics_of(member.dataset)) for member in members)
    views = []
    for are_planes in dict.fromkeys("y" in member.dataset.dims for member in members):
        alike = [member for member in members if ("y" in member.dataset.dims) == are_planes]
        build_view = _planes_view if are_planes else _lines_view
        metrics = [name for member in alike for name in metrics_of(member.dataset)]
        for metric in dict.fromkeys([chosen, *metrics]):
            if metric == chosen and chosen_is_mean:
                shown = alike
            else:
                shown = [member for member in alike if metric in metrics_of(member.dataset)]
            if not shown:
                continue
            view_options = replace(options, metric=metric)
            if metric != chosen:  # The user's scale and limits were meant for the chosen metric.
                view_options = replace(view_options, scale="auto", vmin=None, vmax=None)
            if len(shown) != len(members):  # The user's labels were meant for all the members.
                view_options = replace(view_options, labels=())
            views.append(build_view(shown, view_options, values_each))
    return views


def _encoded(values: Floats) -> str:
    """An array as the page's script reads it: little-endian float64, in base64."""
    return base64.b64encode(values.astype("<f8").tobytes()).decode()


def _view(surfaces: Sequence[Surface], options: PlotOptions) -> dict[str, Json]:
    """What every view has: its metric, and the limits on each scale, which its scenes share."""
    linear = replace(options, scale="linear").range(surfaces)
    try:
        log = replace(options, scale="log").range(surfaces)
        log_limits = [log.low, log.high]
    except JobError:  # These values have no log scale, so the page does not offer one.
        log_limits = None
    return {
        "metric": surfaces[0].metric,
        "quantity": options.quantity(surfaces[0].metric),
        "log": options.range(surfaces).log,
        "limits": {"linear": [linear.low, linear.high], "log": log_limits},
    }


def _scene(surface: Surface, name: str, options: PlotOptions) -> dict[str, Json]:
    """What every scene has: its texts and its landmarks."""
    space = space_of(surface.source.dataset)
    labels = zip((options.xlabel, options.ylabel), space.labels, strict=False)
    return {
        "name": name,
        "remark": surface.remark,
        "labels": [user_label or default for user_label, default in labels],
        "landmarks": [
            {key: mark[key] for key in ("name", "x", "y") if key in mark}
            for mark in space.landmarks
        ],
        "facts": _facts(surface.source.dataset),
    }


def _lines_view(
    members: Sequence[Member], options: PlotOptions, values_each: int
) -> dict[str, Json]:
    """The view of one metric's lines, with up to `values_each` numbers for each member."""
    groups = options.groups(members, SEED)
    most_points = max(2, min(_MOST_LINE_POINTS, values_each // _ARRAYS_PER_LINE))
    curves = curves_of(groups, options, most_points)
    scene = _scene(curves[0].seeds[0], "", options) | {
        "lines": [_line(name, curve) for name, curve in zip(groups, curves, strict=True)],
        "remark": remark_on(curves),
        "place": [],
    }
    surfaces = [seed for curve in curves for seed in curve.seeds]
    return _view(surfaces, options) | {"scenes": [scene], "sliders": []}


def _line(name: str, curve: LossCurve) -> dict[str, Json]:
    """One model's line: the mean over its seeds, and the edges of the band around it."""
    values = curve.values
    return {
        "name": name,
        "colour": curve.colour,
        "x": _encoded(curve.x),
        "seeds": len(curve.seeds),
        "mean": _encoded(values.mean(0)),
        "min": _encoded(values.min(0)),
        "max": _encoded(values.max(0)),
    }


def _planes_view(
    members: Sequence[Member], options: PlotOptions, values_each: int
) -> dict[str, Json]:
    """The view of one metric's planes, with up to `values_each` numbers for each member."""
    most_side = max(2, min(_MOST_PLANE_SIDE, math.isqrt(values_each)))
    surfaces = [options.surface(member, options.metric, most_side) for member in members]
    dimensions = dict.fromkeys(name for member in members for name in member.labels)
    stops = {dimension: labels_along(members, dimension) for dimension in dimensions}
    scenes = []
    for name, member, surface in zip(options.groups(members), members, surfaces, strict=True):
        marks = marks_of(surface)
        slider_positions = [
            labels.index(member.labels.get(dimension)) for dimension, labels in stops.items()
        ]
        plane = {
            "place": slider_positions,
            "isometric": space_of(member.dataset).isometric,
            "axes": list(map(_encoded, surface.axes)),
            "values": _encoded(surface.values.T),
            "paths": {key: path.tolist() for key, path in marks.paths.items()},
            "names": marks.names,
            "optimum": marks.optimum,
            "minima": marks.minima.tolist(),
        }
        scenes.append(_scene(surface, name, options) | plane)
    steps = np.linspace(0, 1, _PALETTE_STEPS).tolist()
    palette = [[at, to_hex(colormaps[options.cmap](at))] for at in steps]
    sliders = [{"name": name, "stops": len(labels)} for name, labels in stops.items()]
    return _view(surfaces, options) | {"scenes": scenes, "sliders": sliders, "palette": palette}


def _facts(dataset: xr.Dataset) -> dict[str, str]:
    """The list below the picture that says how the result was made. Unknown facts are left out."""
    space = space_of(dataset)
    job = json.loads(dataset.attrs.get("job", "{}")) or {}
    model = job.get("model", {})
    loss = job.get("loss") or job.get("measure") or {}
    splits = job.get("data", {})
    versions = json.loads(dataset.attrs.get("versions", "{}"))
    mask = dataset["evaluated"].values
    is_derived = bool(json.loads(dataset.attrs[DERIVED]))
    space_facts = {
        key.replace("_", " "): json.dumps(value)
        for key, value in space.facts.items()
        if key != "gram"
    }
    facts = {
        "model": model.get("call"),
        "checkpoint": PurePath(model.get("checkpoint") or "").name,
        "data": ", ".join(f"{name}: {table['call']}" for name, table in splits.items()),
        "loss": loss.get("call"),
        "space": space.kind,
        **space_facts,
        "grid": " x ".join(map(str, mask.shape)),
        "measured": "" if is_derived else f"{np.count_nonzero(mask):,} points",
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }
    return {key: value for key, value in facts.items() if value}
