"""Results with no grid as lines: along a dimension of their matrix, or along the spectrum."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xarray as xr

from landscape_service.analysis.members import SEED, Member, grouped, shortened
from landscape_service.analysis.surface import losses_of, metrics_of, source_of
from landscape_service.core.errors import JobError, suggest
from landscape_service.core.space import Space

# A number by itself, or after a word that counts training's progress. Not so resnet18.
_PLAIN_NUMBER = re.compile(
    r"(?P<before>(.*/)?|.*(epoch|step|iter|iteration|checkpoint|ckpt)[-_= ]?)"
    r"(?P<number>\d+(\.\d+)?(e-?\d+)?)(?P<after>[./]\D*|)",
    re.IGNORECASE,
)


def as_lines(members: Sequence[Member], metric: str | None, along: str | None) -> list[Member]:
    first = members[0]
    counts = {name: len({m.labels.get(name) for m in members}) for name in first.labels}
    density = next((str(n) for n in first.dataset.data_vars if str(n).endswith("_density")), None)
    if density and (metric == density or not (metric or along)):
        return [replace(member, dataset=_spectrum(member.dataset, density)) for member in members]
    if not counts:
        raise JobError(
            "A job with no grid has one point, so there is nothing to plot. `analyze` prints it. "
            "Ask for curvature.density, or add a [matrix] or a [grid]."
        )
    if along is not None and along not in counts:
        raise JobError(f"There is no dimension '{along}'. {suggest(along, counts)}")
    along = along or max(counts, key=lambda name: (name != SEED, counts[name]))
    return [_line(group, along, metric) for group in grouped(members, along).values()]


def _with(dataset: xr.Dataset, space: Space, metrics: list[str], shown: list[str]) -> xr.Dataset:
    described = {"space": asdict(space), "metrics": metrics, "losses": shown}
    return dataset.assign_attrs({key: json.dumps(value) for key, value in described.items()})


def _spectrum(point: xr.Dataset, name: str) -> xr.Dataset:
    line = point[[name]].rename(eigenvalue="x")
    line = line.assign_coords(evaluated=("x", np.full(line.sizes["x"], bool(point["evaluated"]))))
    return _with(line, Space("spectrum", ["eigenvalue"], [0.0]), [name], [name])


def _line(members: Sequence[Member], along: str, metric: str | None) -> Member:
    points = [source_of(member.dataset, metric).dataset for member in members]
    metrics, labels = metrics_of(points[0]), [member.labels[along] for member in members]
    x, facts = _positions(labels)
    values = {name: ("x", [float(point.get(name, np.nan)) for point in points]) for name in metrics}
    coordinates = {"x": x, "evaluated": ("x", [bool(point["evaluated"]) for point in points])}
    line = xr.Dataset(values, coordinates, points[0].attrs).sortby("x")
    curved = [name for name in metrics if re.search(r"_(eigenvalue_1|trace|sharpness)$", name)]
    shown = curved[:1] or losses_of(points[0])
    kept = metrics if metric else [name for name in metrics if not name.endswith("_accuracy")]
    line = _with(line, Space("members", [along], [0.0], facts=facts), kept, shown)
    return Member({k: v for k, v in members[0].labels.items() if k != along}, line)


def _positions(labels: list[Any]) -> tuple[list[float], dict[str, Any]]:
    """Numbers stand at their values, as do names such as epoch_10.pt. Others stand in order."""
    if all(type(label) in (int, float) for label in labels):
        return labels, {}
    parts = [_PLAIN_NUMBER.fullmatch(str(label)) for label in labels]
    numbers = [float(part["number"]) for part in parts if part]
    if (
        len(set(numbers)) == len(labels)
        and len({(p["before"], p["after"]) for p in parts if p}) == 1
    ):
        return numbers, {}
    return list(range(len(labels))), {"ticks": shortened(labels)}
