"""Metrics that are a mean over splits, such as `mean_accuracy`, and a merge's tasks."""

import json

import xarray as xr

from landscape_service.analysis.attributes import (
    DERIVED,
    metrics_of,
    space_of,
    with_attributes,
)
from landscape_service.core.tasks import deciding, tasks_among


def tasks_of(dataset: xr.Dataset) -> list[str]:
    """A merge's metric on each task, with the one that chooses the best merge last.

    That is the mean accuracy, or else the mean loss, or with one task to choose by, its loss.
    """
    if space_of(dataset).kind != "merge":
        return []
    searched = space_of(dataset).facts.get("search", {}).get("metric", "")
    for mean in (searched, "mean_accuracy", "mean_loss"):
        if len(parts_of_mean(dataset, mean)) > 1:
            return [*_of_each_task(dataset, mean), mean]
    choosing = parts_of_mean(dataset, "mean_loss")
    return sorted(_of_each_task(dataset, "mean_loss"), key=lambda name: name in choosing)


def parts_of_mean(dataset: xr.Dataset, metric: str) -> list[str]:
    """For a name such as `mean_accuracy`, the metrics that it is the mean of.

    In a merge, splits whose names begin with `test` are held out if there are other tasks.
    """
    parts = _of_each_task(dataset, metric)
    if parts and space_of(dataset).kind == "merge":
        return deciding(parts)
    return parts


def _of_each_task(dataset: xr.Dataset, metric: str) -> list[str]:
    """For a name such as `mean_accuracy`, that metric of each split other than `train`."""
    if not metric.startswith("mean_"):
        return []
    ending = metric.removeprefix("mean")
    losses = json.loads(dataset.attrs["losses"])

    def is_task(split: str) -> bool:
        is_split = not losses or any(loss.startswith(f"{split}_") for loss in losses)
        return is_split and bool(tasks_among([split]))

    return [
        name
        for name in metrics_of(dataset)
        if name.endswith(ending) and is_task(name.removesuffix(ending))
    ]


def with_mean(dataset: xr.Dataset, metric: str, parts: list[str]) -> xr.Dataset:
    """The dataset with a new metric, the mean of `parts`, and its estimate if they all have one."""
    means = {
        metric + ending: sum(dataset[name + ending] for name in parts) / len(parts)
        for ending in ("", "_estimate")
        if all(name + ending in dataset for name in parts)
    }
    attributes: dict[str, object] = {"metrics": [*metrics_of(dataset), metric]}
    for key in ("better", DERIVED):  # The mean takes these from the first part that has them.
        by_metric = json.loads(dataset.attrs.get(key, "{}"))
        if inherited := [by_metric[name] for name in parts if name in by_metric]:
            by_metric[metric] = inherited[0]
        attributes[key] = by_metric
    return with_attributes(dataset.assign(means), attributes)
