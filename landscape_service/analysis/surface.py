"""The best whole picture of one metric that a result holds, finished or not."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import xarray as xr

from landscape_service.core.better import better_of
from landscape_service.core.errors import JobError, suggest
from landscape_service.core.grid import SAME_PLACE, Floats, Integers, Mask, levels
from landscape_service.core.space import Space

DERIVED = "derived"
"""The attribute that has a remark for each variable that is not as it was stored."""
_NEARLY_ALL = 0.99  # A few points that killed their workers should not cost a whole level.


@dataclass(frozen=True)
class MetricSource:
    """Which array to read, and at which indices, for a picture without holes."""

    dataset: xr.Dataset
    metric: str
    variable: str
    nodes: tuple[Integers, ...]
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
        """Whether higher or lower is, if that is known."""
        return better_of(self.dataset.attrs).get(self.metric)

    @property
    def dimensions(self) -> tuple[str, ...]:
        return tuple(name for name in ("x", "y") if name in self.dataset.dims)

    def coordinates(self, nodes: tuple[Integers, ...]) -> list[Floats]:
        return [self.dataset[d].values[i] for d, i in zip(self.dimensions, nodes, strict=True)]

    def read(self, nodes: tuple[Integers, ...], variable: str | None = None) -> Any:
        array = self.dataset[variable or self.variable].transpose(*self.dimensions)
        return array.isel(dict(zip(self.dimensions, nodes, strict=True))).values

    def value_at(self, point: Sequence[float]) -> float | None:
        """Its value at exactly this point, on the grid or beside it. None if that is not known."""
        measured = space_of(self.dataset).values_at(point) if self.basis != "derived" else None
        names = parts_of_mean(self.dataset, self.metric) or [self.metric]
        if measured and all(name in measured for name in names):
            return float(np.mean([measured[name] for name in names]))
        nodes = []
        for name, at in zip(self.dimensions, point, strict=True):
            axis = self.dataset[name].values
            step = np.ptp(axis) / max(len(axis) - 1, 1)
            nodes.append(np.flatnonzero(np.abs(axis - at) <= SAME_PLACE * step)[:1])
        if not all(map(len, nodes)):
            return None
        is_known = self.basis != "measured" or self.read(tuple(nodes), "evaluated").item()
        return float(self.read(tuple(nodes)).item()) if is_known else None

    def covers(self, point: Sequence[float]) -> bool:
        axes = self.coordinates(self.nodes)
        return all(axis[0] <= at <= axis[-1] for axis, at in zip(axes, point, strict=True))

    def thinned(self, most: int) -> tuple[Integers, ...]:
        """At most `most` nodes an axis, evenly spaced but for the last."""
        strides = (max(1, math.ceil((len(kept) - 1) / (most - 1))) for kept in self.nodes)
        return tuple(np.union1d(k[::s], k[-1:]) for k, s in zip(self.nodes, strides, strict=True))


@dataclass(frozen=True)
class Surface:
    """A source, read at a size that can be drawn."""

    source: MetricSource
    axes: list[Floats]
    values: Floats
    missing: Mask
    remark: str

    @property
    def metric(self) -> str:
        return self.source.metric

    @property
    def finite(self) -> Floats:
        return np.asarray(self.values[np.isfinite(self.values)])


def common_name(surfaces: Sequence[Surface]) -> str:
    """Such as "loss", for `train_loss` and `test_loss`."""
    names = {surface.metric for surface in surfaces}
    kinds = {name.rpartition("_")[2] for name in names}
    return names.pop() if len(names) == 1 else kinds.pop() if len(kinds) == 1 else "value"


def metrics_of(dataset: xr.Dataset) -> list[str]:
    return [name for name in json.loads(dataset.attrs["metrics"]) if name in dataset]


def losses_of(dataset: xr.Dataset) -> list[str]:
    return [name for name in metrics_of(dataset) if name in json.loads(dataset.attrs["losses"])]


def tf32_errors_of(dataset: xr.Dataset) -> dict[str, float]:
    return dict(json.loads(dataset.attrs.get("tf32_errors", "{}")))


def space_of(dataset: xr.Dataset) -> Space:
    return Space(**json.loads(dataset.attrs["space"]))


def name_of(dataset: xr.Dataset | xr.DataArray) -> str:
    return PurePath(dataset.encoding.get("source", "landscape")).name.removesuffix(".zarr")


def source_of(
    dataset: xr.Dataset, metric: str | None = None, measured_only: bool = False
) -> MetricSource:
    """By default the first split's loss, or a merge's mean over its tasks.

    With `measured_only`, the whole grid, holes and all.
    """
    valid = metrics_of(dataset)
    metric = metric or (tasks_of(dataset)[-1:] or losses_of(dataset) or valid)[0]
    if metric not in valid and (parts := parts_of_mean(dataset, metric)):
        dataset = _with_mean(dataset, metric, parts)
        valid = metrics_of(dataset)
    if metric not in valid:
        nearest = suggest(metric, valid)
        listing = f" Its metrics are: {', '.join(valid)}." if nearest.startswith("Did") else ""
        raise JobError(f"{name_of(dataset)} has no metric '{metric}'. {nearest}{listing}")
    mask = dataset["evaluated"].transpose("x", "y", missing_dims="ignore").values
    share = np.count_nonzero(mask) / mask.size
    every = tuple(map(np.arange, mask.shape))
    if remark := json.loads(dataset.attrs.get(DERIVED, "{}")).get(metric):
        if f"{metric}_estimate" in dataset and not measured_only:
            return MetricSource(
                dataset, metric, f"{metric}_estimate", every, "derived", f"{remark}, from estimates"
            )
        return MetricSource(dataset, metric, metric, every, "derived", remark)
    if not share and not (f"{metric}_estimate" in dataset or "member" in dataset.coords):
        raise JobError(f"{name_of(dataset)} has nothing measured yet. Run or resume its job.")
    remark = "" if share == 1 else f"{share:.2%} of the points measured"
    if share == 1 or measured_only or not every:
        return MetricSource(dataset, metric, metric, every, "measured", remark)
    if f"{metric}_estimate" in dataset:
        record = json.loads(dataset.attrs.get("estimate", "{}"))
        error = record.get("audit", {}).get(metric, {}).get("max")
        audited = "" if error is None else f"; largest audited error {error:.2%}"
        bound = max(error or 0.0, record.get("tolerance", 0.0))
        cost = f" in {record['passes']:,.0f} passes over the data" if "passes" in record else ""
        remark = f"Estimated{cost}, with {remark}{audited}"
        return MetricSource(
            dataset, metric, f"{metric}_estimate", every, "estimated", remark, bound
        )
    finest = None
    for nodes in levels(mask.shape):
        if math.prod(map(len, nodes)) * _NEARLY_ALL > share * mask.size:
            break
        if mask[np.ix_(*nodes)].mean() >= _NEARLY_ALL:
            finest = nodes
    if finest is not None and tuple(map(len, finest)) != mask.shape:
        remark += f"; shown from its finest complete level, {_shape(finest)}"
    return MetricSource(
        dataset, metric, metric, finest or every, "measured", f"Unfinished: {remark}"
    )


def tasks_of(dataset: xr.Dataset) -> list[str]:
    """A merge's metric on each task, with the one that chooses the best merge last.

    That is the mean accuracy, or else the mean loss, or with one task to choose by, its loss.
    """
    if space_of(dataset).kind != "merge":
        return []
    for mean in ("mean_accuracy", "mean_loss"):
        if len(parts := parts_of_mean(dataset, mean)) > 1:
            return [*_of_each_task(dataset, mean), mean]
    return sorted(_of_each_task(dataset, "mean_loss"), key=parts.__contains__)


def parts_of_mean(dataset: xr.Dataset, metric: str) -> list[str]:
    """For a name such as `mean_accuracy`, the metrics that it is the mean of.

    In a merge, splits whose names begin with `test` are held out if there are other tasks.
    """
    parts = _of_each_task(dataset, metric)
    if parts and space_of(dataset).kind == "merge":
        return [name for name in parts if not name.lower().startswith("test")] or parts
    return parts


def _of_each_task(dataset: xr.Dataset, metric: str) -> list[str]:
    """For a name such as `mean_accuracy`, that metric of each split other than `train`."""
    ending, losses = metric.removeprefix("mean"), json.loads(dataset.attrs["losses"])
    names = [
        name for name in metrics_of(dataset) if metric.startswith("mean_") and name.endswith(ending)
    ]
    splits = {name: name.removesuffix(ending) for name in names}
    return [
        name
        for name, split in splits.items()
        if split not in ("train", "mean")
        and (not losses or any(loss.startswith(f"{split}_") for loss in losses))
    ]


def _with_mean(dataset: xr.Dataset, metric: str, parts: list[str]) -> xr.Dataset:
    means = {
        metric + ending: sum(dataset[name + ending] for name in parts) / len(parts)
        for ending in ("", "_estimate")
        if all(name + ending in dataset for name in parts)
    }
    described: dict[str, Any] = {"metrics": [*metrics_of(dataset), metric]}
    for key in ("better", DERIVED):
        known = json.loads(dataset.attrs.get(key, "{}"))
        described[key] = known | next(
            ({metric: known[name]} for name in parts if name in known), {}
        )
    return dataset.assign(means).assign_attrs({k: json.dumps(v) for k, v in described.items()})


def above_centre(surface: Surface) -> Surface:
    """Less its value at the model's own weights, which is interpolated if it is not known."""
    source = surface.source
    axes, centre = source.coordinates(source.nodes), space_of(source.dataset).centre
    if (known := source.value_at(centre)) is not None:
        return replace(surface, values=surface.values - known)
    if not source.covers(centre):
        raise JobError("The model's own weights lie outside the grid, so there is no centre.")
    places = [
        np.interp(at, axis, np.arange(len(axis))).round(6)
        for axis, at in zip(axes, centre, strict=True)
    ]
    around = [n[int(at) : math.ceil(at) + 1] for n, at in zip(source.nodes, places, strict=True)]
    value = source.read(tuple(around))
    for place in places:
        value = value[0] + place % 1 * (value[-1] - value[0])
    return replace(surface, values=surface.values - value)


def surface_of(source: MetricSource, most: int) -> Surface:
    nodes = source.thinned(most)
    missing = ~source.read(nodes, "evaluated") & (source.basis != "estimated")
    if source.basis == "derived":
        missing &= np.isnan(source.read(nodes))
    remarks = [source.remark]
    if _shape(nodes) != _shape(source.nodes):
        remarks.append(f"Downsampled from {_shape(source.nodes)} to {_shape(nodes)}")
    values = np.where(missing, np.nan, source.read(nodes))
    if values.size > 1 and (values == values.flat[0]).all():
        remarks.append(f"Every value is {values.flat[0]:.6g}")
    return Surface(
        source, source.coordinates(nodes), values, missing, ". ".join(filter(None, remarks))
    )


def _shape(nodes: tuple[Integers, ...]) -> str:
    return " x ".join(str(len(kept)) for kept in nodes)
