"""The data that the page's scripts draw.

A *view* is one metric, which the reader picks from a menu. It has a *scene* for each plane, which
sliders pick, or one scene for all the lines.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from landscape_service.analysis.attributes import metrics_of, space_of
from landscape_service.analysis.members import Member, label_texts
from landscape_service.analysis.surface import Surface, source_of
from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats, Mask
from landscape_service.report.curves import LossCurve, curves_of, remark_on, x_label
from landscape_service.report.marks import marks_of, names_to_show
from landscape_service.report.options import PlotOptions
from landscape_service.report.page.facts import facts_of, save_command
from landscape_service.report.page.packing import (
    BYTES_PER_VALUE,
    Packed,
    deflated,
    packed,
    packed_within,
)
from landscape_service.report.planes import MOST_SIDE, true_shape

_MOST_VALUES = 4 * 1025**2  # At most 12.6 MB as text, beside plotly's own 1.9.
_MOST_LINE_POINTS = 8193
_ARRAYS_PER_LINE = 8  # Its mean and its band's edges, and its x, which takes more digits.
_LINE_DIGITS = 8
_AXIS_DIGITS = 12
_STATUSES = ("measured", "estimated", "derived", "not measured")  # As in `values.js`.


def views_of(members: Sequence[Member], options: PlotOptions) -> list[dict[str, Json]]:
    """A view of each metric, with the chosen one first. Planes and lines get separate views."""
    chosen = source_of(members[0].dataset, options.metric).metric
    chosen_is_mean = chosen not in metrics_of(members[0].dataset)
    arrays = sum(len(metrics_of(member.dataset)) + chosen_is_mean for member in members)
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
            own = replace(options, metric=metric)
            if metric != chosen:  # These were meant for the chosen metric.
                own = replace(own, scale="auto", vmin=None, vmax=None, guides=())
                own = own if are_planes else replace(own, ylabel=None)
            if len(shown) != len(members):  # The user's labels were meant for all the members.
                own = replace(own, labels=())
            views.append(build_view(shown, own, _MOST_VALUES // arrays))
    return views


def _view(surfaces: Sequence[Surface], options: PlotOptions) -> dict[str, Json]:
    """What every view has: its metric, and the limits on each scale, which its scenes share."""
    opening = options.range(surfaces)
    limits: dict[str, list[float] | None] = {}
    for scale in ("linear", "log"):
        try:
            found = replace(options, scale=scale).range(surfaces)
            limits[scale] = [found.low, found.high]
        except JobError:  # These values have no such scale, so the page does not offer it.
            limits[scale] = None
    limits["log" if opening.log else "linear"] = [opening.low, opening.high]
    return {
        "metric": surfaces[0].metric,
        "quantity": options.quantity(surfaces[0].metric),
        "log": opening.log,
        "limits": limits,
        "isFixed": [options.vmin is not None, options.vmax is not None],
        "guides": [{"value": value, "label": label} for value, label in options.labelled_guides()],
    }


def _packed_axis(axis: Floats) -> Packed:
    """An axis, without the rounding error that would show its zero as 1e-17."""
    largest = np.abs(axis).max()
    return packed(np.where(np.abs(axis) < 1e-14 * largest, 0, axis), _AXIS_DIGITS)


def _packed_statuses(basis: str, measured: Mask, missing: Mask) -> str:
    """For each point, the index in `_STATUSES` of where its value came from."""
    statuses = np.full(measured.shape, _STATUSES.index(basis), dtype=np.uint8)
    statuses[measured] = _STATUSES.index("measured")
    statuses[missing] = _STATUSES.index("not measured")
    return deflated(statuses.tobytes())


def _lines_view(
    members: Sequence[Member], options: PlotOptions, values_each: int
) -> dict[str, Json]:
    """The view of one metric's lines, with up to `values_each` numbers for each member."""
    groups = options.line_groups(members)
    most_points = max(2, min(_MOST_LINE_POINTS, values_each // _ARRAYS_PER_LINE))
    curves = curves_of(groups, options, most_points)
    surfaces = [seed for curve in curves for seed in curve.seeds]
    space = space_of(surfaces[0].source.dataset)
    scene: dict[str, Json] = {
        "name": "",
        "place": {},
        "remark": remark_on(curves, options),
        "labels": [
            options.xlabel or x_label(curves),
            options.ylabel or options.quantity(surfaces[0].metric),
        ],
        "hasBars": space.kind == "layers",
        "ticks": space.facts.get("ticks"),
        "lines": [_line(name, curve, options) for name, curve in zip(groups, curves, strict=True)],
    }
    return _view(surfaces, options) | {"scenes": [scene], "sliders": []}


def _line(name: str, curve: LossCurve, options: PlotOptions) -> dict[str, Json]:
    """One model's line: the mean over its seeds, and the edges of the band around it."""
    first = curve.seeds[0].source
    basis = "derived" if len(curve.seeds) > 1 else first.basis
    band = curve.band
    landmarks = curve.landmarks if options.marks else []
    return {
        "name": name,
        "colour": curve.colour,
        "x": _packed_axis(curve.x),
        "values": packed(curve.mean, _LINE_DIGITS),
        "band": None if band is None else [packed(edge, _LINE_DIGITS) for edge in band],
        "statuses": _packed_statuses(basis, curve.measured & (basis != "derived"), curve.missing),
        "count": len(curve.seeds),
        "showsPoints": curve.shows_points,
        "landmarks": [
            {"name": shown, "x": mark["x"]}
            for mark, shown in zip(landmarks, names_to_show(landmarks), strict=True)
        ],
        "facts": facts_of([seed.source.dataset for seed in curve.seeds]),
        "command": save_command(first) if len(curve.seeds) == 1 else None,
    }


def _planes_view(
    members: Sequence[Member], options: PlotOptions, values_each: int
) -> dict[str, Json]:
    """The view of one metric's planes, with up to `values_each` numbers for each member."""
    most_side = max(2, min(MOST_SIDE, math.isqrt(values_each)))
    surfaces = [options.surface(member, options.metric, most_side) for member in members]
    dimensions = dict.fromkeys(name for member in members for name in member.labels)
    stops = {dimension: label_texts(members, dimension) for dimension in dimensions}
    scenes = []
    for name, member, surface in zip(options.groups(members), members, surfaces, strict=True):
        place = {dimension: stops[dimension][label] for dimension, label in member.labels.items()}
        plane = _plane(surface, options, values_each * BYTES_PER_VALUE)
        scenes.append({"name": name, "place": place} | plane)
    sliders = [{"name": name, "stops": list(texts.values())} for name, texts in stops.items()]
    return _view(surfaces, options) | {"scenes": scenes, "sliders": sliders}


def _plane(surface: Surface, options: PlotOptions, most_bytes: float) -> dict[str, Json]:
    """One plane's values, indexed [y, x], and what is drawn and said about it."""
    source = surface.source
    x_label, y_label = space_of(source.dataset).labels
    return {
        "remark": surface.remark,
        "labels": [options.xlabel or x_label, options.ylabel or y_label],
        "isometric": true_shape(surface) is not None,
        "axes": list(map(_packed_axis, surface.axes)),
        "values": packed_within(surface.values.T, most_bytes),
        "statuses": _packed_statuses(source.basis, surface.measured.T, surface.missing.T),
        "marks": _marks(surface) if options.marks else None,
        "facts": facts_of([source.dataset]),
        "command": save_command(source),
    }


def _marks(surface: Surface) -> dict[str, Json]:
    marks = marks_of(surface)
    landmarks = space_of(surface.source.dataset).landmarks
    return {
        "paths": {name: path.tolist() for name, path in marks.paths.items()},
        "points": marks.points.tolist(),
        "names": [landmark["name"] for landmark in landmarks],
        "shownNames": marks.names,
        "centre": marks.centre.tolist() if np.isfinite(marks.centre).all() else [],
        "optimum": marks.optimum,
        "minima": marks.minima.tolist(),
    }
