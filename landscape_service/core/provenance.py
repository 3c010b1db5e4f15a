"""Tells values that were read from a store from values that were computed from those."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

OUTDATED = "outdated"
"""The coordinate that marks the members of a matrix that an earlier version of its job made."""

_KEY = "landscape"
_MOST_COMPARED = 33  # Values along each axis that are kept, to detect an edit in place.


class _Mask(np.ndarray[tuple[int, ...], np.dtype[np.bool_]]):
    """A mask whose difference with another holds the points that both have.

    NumPy refuses to subtract booleans, which would fail the difference of two results.
    """

    def __sub__(self, other: Any) -> Any:
        if np.result_type(self, other) == np.bool_:
            return self & other
        return np.asarray(self) - other


@dataclass(frozen=True)
class _Original:
    """What a variable was when it was read from its store. All of its copies share this."""

    values: xr.DataArray
    """A sample of its values."""
    context: xr.Dataset
    """The store's mask and attributes."""

    def __deepcopy__(self, _: object) -> "_Original":
        return self


def mark_as_stored(dataset: xr.Dataset) -> xr.Dataset:
    """Note each variable's origin in its encoding, which selections keep and arithmetic drops."""
    dataset["evaluated"].data = dataset["evaluated"].values.view(_Mask)
    context = dataset[["evaluated"]]
    for name, array in dataset.drop_vars("evaluated").data_vars.items():
        dataset.variables[name].encoding[_KEY] = _Original(_thinned(array).copy().load(), context)
    return dataset


def with_context(array: xr.DataArray) -> xr.Dataset:
    """The array as a Dataset, with its store's mask and attributes if it is as it was stored."""
    name = "value" if array.name is None or array.name in array.coords else str(array.name)
    dataset = array.to_dataset(name=name)
    original = array.encoding.get(_KEY)
    if not isinstance(original, _Original) or not is_as_stored(array):
        return dataset
    mask = original.context["evaluated"]
    with suppress(KeyError):  # It has coordinates that the store has not.
        mask = mask.sel({dim: array[dim].values for dim in mask.dims})
        dataset["evaluated"] = mask.variable
    return dataset.assign_attrs(original.context.attrs)


def is_outdated(dataset: xr.Dataset) -> bool:
    """Whether one landscape is an outdated member of a matrix."""
    return OUTDATED in dataset.coords and dataset[OUTDATED].values.tolist() is True


def _thinned(array: xr.DataArray) -> xr.DataArray:
    """A sample of an array's values. It is from the middle of a large grid, to read few chunks."""
    spans = {}
    for name, length in array.sizes.items():
        margin = max(length - _MOST_COMPARED**2, 0) // 2
        step = (length - 2 * margin) // _MOST_COMPARED + 1
        spans[name] = slice(margin, length - margin, step) if name in ("x", "y") else slice(None)
    return array.reset_coords(drop=True).isel(spans)


def is_as_stored(array: xr.DataArray) -> bool:
    """Whether an array holds a store's values, or a selection of them, unchanged.

    An edit in place keeps the encoding, so some values are compared too.
    """
    original = array.encoding.get(_KEY)
    if not isinstance(original, _Original):
        return "compressors" in array.encoding  # Opened by xarray itself.
    sample = original.values
    if not all(dim in array.coords and array[dim].dims in ((), (dim,)) for dim in sample.dims):
        return False
    unrelated = [name for name in array.coords if name not in {*sample.dims, *array.dims}]
    current = array.reset_coords(unrelated, drop=True)
    current = current.expand_dims([dim for dim in sample.dims if dim not in current.dims])
    shared = {dim: np.intersect1d(sample[dim], current[dim]) for dim in sample.dims}
    now = current.drop_duplicates(...).sel(shared)
    before = sample.drop_duplicates(...).sel(shared)
    is_same = (now == before) | (now.isnull() & before.isnull())
    return bool(is_same.all())
