"""The best whole picture of one metric that a result holds, finished or not."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import xarray as xr

from landscape_service.analysis.attributes import (
    DERIVED,
    losses_of,
    metrics_of,
    name_of,
    space_of,
    tf32_errors_of,
)
from landscape_service.analysis.means import parts_of_mean, tasks_of, with_mean
from landscape_service.core.better import better_of
from landscape_service.core.errors import JobError, suggest
from landscape_service.core.grid import SAME_PLACE, Floats, Integers, Mask, levels
from landscape_service.core.layers import LAYER
from landscape_service.core.provenance import is_outdated

_NEARLY_ALL = 0.99  # A few points that killed their workers should not cost a whole level.

Nodes = tuple[Integers, ...]
"""Some of a grid's points, as the indices that are kept along each axis."""


@dataclass(frozen=True)
class MetricSource:
    """Which array to read, and at which indices, for a picture without holes."""

    dataset: xr.Dataset
    metric: str
    variable: str
    """The array that is read: the metric itself, or its estimate."""
    nodes: Nodes
    """Empty for a result with no grid."""
    basis: Literal["measured", "estimated", "derived"]
    remark: str
    """What a reader must know about it. Empty if every point is measured."""
    estimate_error: float = 0.0
    """The relative error that an estimate is known to keep."""

    @property
    def tf32_error(self) -> float:
        """The largest relative error that TF32 was seen to cause, if it was used."""
        errors = tf32_errors_of(self.dataset)
        parts = [self.metric] if self.metric in errors else parts_of_mean(self.dataset, self.metric)
        return max((errors.get(name, 0.0) for name in parts), default=0.0)

    @property
    def error(self) -> float:
        """The relative error of its values, beyond float32's rounding."""
        return self.estimate_error + self.tf32_error

    @property
    def better(self) -> str | None:
        """Which values are better, "higher" or "lower", if that is known."""
        return better_of(self.dataset.attrs).get(self.metric)

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes the best value the lowest."""
        return -1 if self.better == "higher" else 1

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the grid's axes."""
        return tuple(name for name in ("x", "y") if name in self.dataset.dims)

    def coordinates(self, nodes: Nodes) -> list[Floats]:
        """The coordinates of these nodes along each axis."""
        return [
            self.dataset[name].values[indices]
            for name, indices in zip(self.dimensions, nodes, strict=True)
        ]

    def select(self, variable: str, nodes: Nodes) -> xr.DataArray:
        """Any variable of the dataset at these nodes, indexed [x, y]."""
        array = self.dataset[variable].transpose(*self.dimensions)
        return array.isel(dict(zip(self.dimensions, nodes, strict=True)))

    def read(self, nodes: Nodes) -> Floats:
        """The metric's values at these nodes, indexed [x, y]."""
        return self.select(self.variable, nodes).values

    def evaluated(self, nodes: Nodes) -> Mask:
        """Whether each of these nodes was measured."""
        return self.select("evaluated", nodes).values

    def value_at(self, point: Sequence[float]) -> float | None:
        """The value at exactly this point, on the grid or beside it. None if that is not known."""
        measured = space_of(self.dataset).values_at(point) if self.basis != "derived" else None
        names = parts_of_mean(self.dataset, self.metric) or [self.metric]
        if measured and all(name in measured for name in names):
            return float(np.mean([measured[name] for name in names]))
        node = self._node_at(point)
        if node is None:
            return None
        if self.basis == "measured" and not self.evaluated(node).item():
            return None
        return float(self.read(node).item())

    def _node_at(self, point: Sequence[float]) -> Nodes | None:
        """The one node of the grid that lies at this point, if there is one."""
        node = []
        for name, at in zip(self.dimensions, point, strict=True):
            axis = self.dataset[name].values
            step = np.ptp(axis) / max(len(axis) - 1, 1)
            matches = np.flatnonzero(np.abs(axis - at) <= SAME_PLACE * step)
            node.append(matches[:1])
        return tuple(node) if all(map(len, node)) else None

    def covers(self, point: Sequence[float]) -> bool:
        """Whether the point lies within the grid's bounds."""
        axes = self.coordinates(self.nodes)
        return all(axis[0] <= at <= axis[-1] for axis, at in zip(axes, point, strict=True))

    def thinned(self, most_side: int) -> Nodes:
        """At most `most_side` nodes an axis, evenly spaced but for the last."""
        return tuple(
            np.union1d(indices[:: stride_for(len(indices), most_side)], indices[-1:])
            for indices in self.nodes
        )


@dataclass(frozen=True)
class Surface:
    """A source, read at a size that can be drawn."""

    source: MetricSource
    axes: list[Floats]
    values: Floats
    missing: Mask
    """Where nothing was measured or estimated. The values there are NaN."""
    measured: Mask
    """Where the value is a measurement, and neither estimated nor derived."""
    remark: str

    @property
    def metric(self) -> str:
        return self.source.metric

    @property
    def finite(self) -> Floats:
        """The finite values, in one dimension."""
        return np.asarray(self.values[np.isfinite(self.values)])

    @property
    def not_finite(self) -> Mask:
        """Where there is a value, but it is NaN or infinite."""
        return np.asarray(~np.isfinite(self.values) & ~self.missing)


def stride_for(count: int, most: int) -> int:
    """The shortest stride that thins `count` nodes to at most `most`, with both ends."""
    return max(1, math.ceil((count - 1) / (most - 1)))


def join_remarks(remarks: Iterable[str]) -> str:
    """The remarks that are not empty, as sentences. The last gets no full stop."""
    return ". ".join(filter(None, remarks))


def common_name(surfaces: Sequence[Surface]) -> str:
    """One name for the metrics of all the surfaces, such as "loss" for train_loss and test_loss."""
    names = {surface.metric for surface in surfaces}
    if len(names) == 1:
        return names.pop()
    endings = {name.rpartition("_")[2] for name in names}
    return endings.pop() if len(endings) == 1 else "value"


def source_of(
    dataset: xr.Dataset, metric: str | None = None, measured_only: bool = False
) -> MetricSource:
    """Choose how to read a metric: as measured, from its estimate, or from a coarser level.

    The default metric is the first split's loss, or a merge's mean over its tasks. With
    `measured_only` it is always the whole grid, holes and all.
    """
    source = _source(dataset, metric or _default_metric(dataset), measured_only)
    if not is_outdated(dataset):
        return source
    remark = join_remarks(["Outdated: made by an earlier version of the job", source.remark])
    return replace(source, remark=remark)


def _source(dataset: xr.Dataset, metric: str, measured_only: bool) -> MetricSource:
    dataset = _with_metric(dataset, metric)
    mask = dataset["evaluated"].transpose("x", "y", missing_dims="ignore").values
    share = np.count_nonzero(mask) / mask.size
    whole_grid = tuple(map(np.arange, mask.shape))
    estimate = f"{metric}_estimate"
    has_estimate = estimate in dataset

    if remark := json.loads(dataset.attrs.get(DERIVED, "{}")).get(metric):
        if has_estimate and not measured_only:
            remark += ", from estimates"
            return MetricSource(dataset, metric, estimate, whole_grid, "derived", remark)
        return MetricSource(dataset, metric, metric, whole_grid, "derived", remark)

    if not share and not has_estimate and "member" not in dataset.coords:
        raise JobError(f"{name_of(dataset)} has nothing measured yet. Run or resume its job.")
    remark = "" if share == 1 else f"{share:.2%} of the points measured"
    measured = MetricSource(dataset, metric, metric, whole_grid, "measured", remark)
    if share == 1 or measured_only or not whole_grid:
        return measured
    return _estimated(measured) if has_estimate else _unfinished(measured, mask, share)


def _default_metric(dataset: xr.Dataset) -> str:
    if tasks := tasks_of(dataset):
        return tasks[-1]
    searched = space_of(dataset).facts.get("search", {}).get("metric")
    if searched in metrics_of(dataset):
        return str(searched)
    return (losses_of(dataset) or metrics_of(dataset))[0]


def _with_metric(dataset: xr.Dataset, metric: str) -> xr.Dataset:
    """The dataset, with the metric added if it is a mean of others. Raises if it is unknown."""
    valid = metrics_of(dataset)
    if metric not in valid and (parts := parts_of_mean(dataset, metric)):
        dataset = with_mean(dataset, metric, parts)
        valid = metrics_of(dataset)
    if metric not in valid and metric in dataset and LAYER in dataset[metric].dims:
        raise JobError(f"{metric} has a value for each layer. Choose one with --select layer=NAME.")
    if metric not in valid:
        nearest = suggest(metric, valid)
        listing = f" Its metrics are: {', '.join(valid)}." if nearest.startswith("Did") else ""
        raise JobError(f"{name_of(dataset)} has no metric '{metric}'. {nearest}{listing}")
    return dataset


def _estimated(measured: MetricSource) -> MetricSource:
    """The source that reads a refined result's estimate, and says what it cost and may be off."""
    record = json.loads(measured.dataset.attrs.get("estimate", "{}"))
    error = record.get("audit", {}).get(measured.metric, {}).get("max")
    audited = "" if error is None else f"; largest audited error {error:.2%}"
    cost = f" in {record['passes']:,.0f} passes over the data" if "passes" in record else ""
    return replace(
        measured,
        variable=f"{measured.metric}_estimate",
        basis="estimated",
        remark=f"Estimated{cost}, with {measured.remark}{audited}",
        estimate_error=max(error or 0.0, record.get("tolerance", 0.0)),
    )


def _unfinished(measured: MetricSource, mask: Mask, share: float) -> MetricSource:
    """The source that reads an unfinished result's finest complete level, or else its whole grid.

    `mask` says which points are measured, and `share` is their share of all.
    """
    finest = None
    for nodes in levels(mask.shape):
        if math.prod(map(len, nodes)) * _NEARLY_ALL > share * mask.size:
            break
        if mask[np.ix_(*nodes)].mean() >= _NEARLY_ALL:
            finest = nodes
    remark = f"Unfinished: {measured.remark}"
    if finest is not None and tuple(map(len, finest)) != mask.shape:
        remark += f"; shown from its finest complete level, {_shape_text(finest)}"
    return replace(measured, nodes=finest or measured.nodes, remark=remark)


def above_centre(surface: Surface) -> Surface:
    """The surface less its value at the model's own weights, which is interpolated if unknown."""
    source = surface.source
    centre = space_of(source.dataset).centre
    if (known := source.value_at(centre)) is not None:
        return replace(surface, values=surface.values - known)
    if not source.covers(centre):
        raise JobError("The model's own weights lie outside the grid, so there is no centre.")
    return replace(surface, values=surface.values - _interpolated(source, centre))


def _interpolated(source: MetricSource, point: Sequence[float]) -> Floats:
    """The value at a point, interpolated linearly between the nodes around it."""
    fractional_indices = [
        np.interp(at, axis, np.arange(len(axis))).round(6)
        for axis, at in zip(source.coordinates(source.nodes), point, strict=True)
    ]
    around = tuple(
        indices[int(index) : math.ceil(index) + 1]
        for indices, index in zip(source.nodes, fractional_indices, strict=True)
    )
    value = source.read(around)
    for index in fractional_indices:  # Each round removes one axis.
        value = value[0] + index % 1 * (value[-1] - value[0])
    return value


def surface_of(source: MetricSource, most_side: int) -> Surface:
    """Read a source, at up to `most_side` points an axis."""
    nodes = source.thinned(most_side)
    values = source.read(nodes)
    evaluated = np.asarray(source.evaluated(nodes))
    missing = ~evaluated
    if source.basis == "estimated":
        missing = np.zeros_like(missing)
    elif source.basis == "derived":
        missing &= np.isnan(values)
    values = np.where(missing, np.nan, values)
    remarks = [source.remark]
    if _shape_text(nodes) != _shape_text(source.nodes):
        remarks.append(f"Downsampled from {_shape_text(source.nodes)} to {_shape_text(nodes)}")
    if values.size > 1 and (values == values.flat[0]).all():
        remarks.append(f"Every value is {values.flat[0]:.6g}")
    measured = evaluated & (source.basis != "derived")
    axes = source.coordinates(nodes)
    return Surface(source, axes, values, missing, measured, join_remarks(remarks))


def _shape_text(nodes: Nodes) -> str:
    """The number of nodes on each axis, as in "25 x 25"."""
    return " x ".join(str(len(indices)) for indices in nodes)
