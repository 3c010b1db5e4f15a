"""Results with no grid as lines: along a dimension of their matrix, or along the spectrum."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import xarray as xr

from landscape_service.analysis.attributes import losses_of, metrics_of, space_of, with_attributes
from landscape_service.analysis.members import (
    Member,
    grouped,
    label_counts,
    labels_along,
    layer_trace_of,
    shortened,
)
from landscape_service.analysis.surface import source_of
from landscape_service.core.aliases import Json, Label
from landscape_service.core.errors import JobError, suggest
from landscape_service.core.layers import LAYER
from landscape_service.core.provenance import OUTDATED, is_outdated
from landscape_service.core.space import CURVATURE_FACTS, Space, shared_by

GRIDLESS_KINDS = ("spectrum", "ranks", "layers", "members")
"""The kinds of the spaces that are made here, whose x is no place in weight space."""

# A number by itself, or after a word that counts training's progress. Not so resnet18.
_PLAIN_NUMBER = re.compile(
    r"(?P<before>(.*/)?|.*(epoch|step|iter|iteration|checkpoint|ckpt)[-_= ]?)"
    r"(?P<number>\d+(\.\d+)?(e-?\d+)?)(?P<after>[./]\D*|)",
    re.IGNORECASE,
)
_EIGENVALUE = re.compile(r".*_eigenvalue_(?P<rank>\d+|min)")
_CURVATURE_METRIC = re.compile(r"_(eigenvalue_1|trace|sharpness)$")


def as_lines(
    members: Sequence[Member], metric: str | None, along: str | None, averaged: Sequence[str]
) -> list[Member]:
    """Turn members that have no grid into lines that can be plotted.

    Each becomes its spectral density or else its layers' traces, if it has those and nothing else
    is asked for. Otherwise they are joined
    along the dimension `along`: by default the longest one that is not `averaged`.
    A single report with no density becomes a line through its eigenvalues.
    """
    first = members[0]
    names = map(str, first.dataset.data_vars)
    density = next((name for name in names if name.endswith("_density")), None)
    is_default = not metric and not along
    if density and (metric == density or is_default):
        return [replace(member, dataset=_spectrum(member.dataset, density)) for member in members]
    by_layer = layer_trace_of(first.dataset)
    if by_layer and (metric == by_layer or is_default):
        return [replace(member, dataset=_layers(member.dataset, by_layer)) for member in members]
    counts = label_counts(members)
    if not counts and is_default and _eigenvalues_of(first.dataset):
        return [replace(first, dataset=_ranks(first.dataset))]
    if not counts:
        raise JobError(
            "A job with no grid has one point, so there is nothing to plot. `analyze` prints it. "
            "Ask for curvature.density, or add a [matrix] or a [grid]."
        )
    if along is not None and along not in counts:
        raise JobError(f"There is no dimension '{along}'. {suggest(along, counts)}")

    def suitability(name: str) -> tuple[bool, int, bool]:
        return name not in averaged, counts[name], bool(_numbers_in(labels_along(members, name)))

    along = along or max(counts, key=suitability)
    labels = labels_along(members, along)
    return [_line(group, along, labels, metric) for group in grouped(members, along).values()]


def _described(
    line: xr.Dataset, space: Space, metrics: list[str], drawn_by_default: list[str]
) -> xr.Dataset:
    """A line, with the attributes that a plot reads."""
    stored = space_of(line).facts
    space = replace(
        space, facts=space.facts | {k: stored[k] for k in CURVATURE_FACTS if k in stored}
    )
    attributes = {"space": asdict(space), "metrics": metrics, "losses": drawn_by_default}
    return with_attributes(line, attributes)


def _report(point: xr.Dataset) -> dict[str, float | None]:
    """Each metric's value at a point, or None where that is not finite."""
    values = {name: float(point[name]) for name in metrics_of(point)}
    return {name: value if np.isfinite(value) else None for name, value in values.items()}


def _eigenvalues_of(point: xr.Dataset) -> dict[str, float]:
    """The eigenvalues that a point reports, by their rank: "1", "2" and so on, and "min"."""
    matches = filter(None, map(_EIGENVALUE.fullmatch, metrics_of(point)))
    return {match["rank"]: float(point[match[0]]) for match in matches}


def _spectrum(point: xr.Dataset, density: str) -> xr.Dataset:
    """A point's spectral density and its error, as a line whose x is the eigenvalue."""
    names = [name for name in (density, f"{density}_error") if name in point]
    line = point[names].rename(eigenvalue="x")
    evaluated = np.full(line.sizes["x"], bool(point["evaluated"]))
    line = line.assign_coords(evaluated=("x", evaluated))
    extremes = [
        {"name": f"λ{rank} = {value:.4g}", "x": value}
        for rank, value in _eigenvalues_of(point).items()
        if rank in ("1", "min") and np.isfinite(value)
    ]
    facts: dict[str, Json] = {"report": _report(point)}
    if bandwidth := point[density].attrs.get("bandwidth") or point.attrs.get("bandwidth"):
        facts["bandwidth"] = float(bandwidth)
    space = Space("spectrum", ["eigenvalue"], [0.0], extremes, facts=facts)
    return _described(line, space, [density], [density])


def _layers(point: xr.Dataset, trace: str) -> xr.Dataset:
    """A point's trace in each layer, with its error, as a line whose x is the layer's number."""
    layers = [name or "(the model)" for name in point[LAYER].values.tolist()]
    line = point[[name for name in (trace, f"{trace}_error") if name in point]].rename({LAYER: "x"})
    line = line.assign_coords(
        x=range(len(layers)), evaluated=("x", np.full(len(layers), bool(point["evaluated"])))
    )
    space = Space("layers", [LAYER], [0.0], facts={"report": _report(point), "ticks": layers})
    return _described(line, space, [trace], [trace])


def _ranks(point: xr.Dataset) -> xr.Dataset:
    """A point's eigenvalues, as a line whose x is their rank."""
    eigenvalues = _eigenvalues_of(point)
    count = len(eigenvalues)
    coordinates = {"x": range(count), "evaluated": ("x", [bool(point["evaluated"])] * count)}
    line = xr.Dataset({"eigenvalue": ("x", list(eigenvalues.values()))}, coordinates, point.attrs)
    space = Space(
        "ranks", ["rank"], [0.0], facts={"report": _report(point), "ticks": [*eigenvalues]}
    )
    line.encoding = point.encoding
    return _described(line, space, ["eigenvalue"], ["eigenvalue"])


def _line(members: Sequence[Member], along: str, labels: list[Label], metric: str | None) -> Member:
    """One line, with a point for each of these members, which differ only along `along`.

    `labels` are those of all the lines along it, of which this one may lack some.
    """
    points = [source_of(member.dataset, metric).dataset for member in members]
    metrics = metrics_of(points[0])
    numbers = _numbers_in(labels)
    facts = {} if numbers else {"ticks": shortened(labels)}
    places = dict(zip(labels, numbers or range(len(labels)), strict=True))
    x = [places[member.labels[along]] for member in members]
    values = {name: ("x", [float(point.get(name, np.nan)) for point in points]) for name in metrics}
    coordinates = {"x": x, "evaluated": ("x", [bool(point["evaluated"]) for point in points])}
    line = xr.Dataset(values, coordinates, points[0].attrs).sortby("x")
    line.encoding = points[0].encoding
    line.coords[OUTDATED] = is_outdated(points[0])  # Then they all are, or it would be left out.
    curvatures = [name for name in metrics if _CURVATURE_METRIC.search(name)]
    drawn_by_default = curvatures[:1] or losses_of(points[0])
    if not metric:
        metrics = [name for name in metrics if not name.endswith("_accuracy")]
    space = Space("members", [along], [0.0], facts=facts)
    line = _described(
        line.assign_attrs(space=_shared_space(points)), space, metrics, drawn_by_default
    )
    return replace(members[0].without(along), dataset=line)


def _shared_space(points: Sequence[xr.Dataset]) -> str:
    """The attribute `space`, with only the facts that all these points have."""
    return json.dumps(asdict(shared_by([space_of(point) for point in points])))


def _numbers_in(labels: list[Label]) -> list[float] | None:
    """The number that each label is, or that it holds as epoch_10.pt does.

    None unless the labels differ in that number, and in nothing else.
    """
    if all(type(label) in (int, float) for label in labels):
        return labels
    matches = [match for label in labels if (match := _PLAIN_NUMBER.fullmatch(str(label)))]
    numbers = [float(match["number"]) for match in matches]
    surroundings = {(match["before"], match["after"]) for match in matches}
    if len(set(numbers)) == len(labels) and len(surroundings) == 1:
        return numbers
    return None
