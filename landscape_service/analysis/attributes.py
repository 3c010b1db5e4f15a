"""Reads what a result's attributes say, each of which is a string of JSON."""

import json
from collections.abc import Mapping
from pathlib import PurePath

import xarray as xr

from landscape_service.core.space import Space

DERIVED = "derived"
"""The attribute that has a remark for each variable that is not as it was stored."""


def with_attributes(dataset: xr.Dataset, attributes: Mapping[str, object]) -> xr.Dataset:
    """The dataset with these attributes added, as JSON, which is how a store holds them."""
    return dataset.assign_attrs({key: json.dumps(value) for key, value in attributes.items()})


def metrics_of(dataset: xr.Dataset) -> list[str]:
    return [name for name in json.loads(dataset.attrs["metrics"]) if name in dataset]


def losses_of(dataset: xr.Dataset) -> list[str]:
    return [name for name in metrics_of(dataset) if name in json.loads(dataset.attrs["losses"])]


def tf32_errors_of(dataset: xr.Dataset) -> dict[str, float]:
    """The largest relative error that TF32 was seen to cause in each metric."""
    return dict(json.loads(dataset.attrs.get("tf32_errors", "{}")))


def space_of(dataset: xr.Dataset) -> Space:
    return Space(**json.loads(dataset.attrs["space"]))


def name_of(dataset: xr.Dataset | xr.DataArray) -> str:
    """The name of the store that a result came from, without its folder and its ending."""
    return PurePath(dataset.encoding.get("source", "landscape")).name.removesuffix(".zarr")
