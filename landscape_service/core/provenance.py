"""Tells values that were read from a store from values that were computed from those."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

_KEY = "landscape"
_MOST_COMPARED = 33  # Along each dimension.


class _Mask(np.ndarray[Any, Any]):
    """NumPy refuses to subtract booleans, which would fail the difference of two results."""

    def __sub__(self, other: Any) -> Any:
        return self & other if np.result_type(self, other) == np.bool_ else np.asarray(self) - other


@dataclass(frozen=True)
class _Original:
    values: xr.DataArray
    """Some of them."""
    context: xr.Dataset
    """The mask and the attributes."""

    def __deepcopy__(self, _: object) -> "_Original":
        return self


def mark_as_stored(dataset: xr.Dataset) -> xr.Dataset:
    """In each variable's encoding, which selections keep and arithmetic drops."""
    dataset["evaluated"].data = dataset["evaluated"].values.view(_Mask)
    context = dataset[["evaluated"]]
    for name, array in dataset.drop_vars("evaluated").data_vars.items():
        dataset.variables[name].encoding[_KEY] = _Original(_thinned(array).copy().load(), context)
    return dataset


def with_context(array: xr.DataArray) -> xr.Dataset:
    """With the mask and the attributes of its store, if it is as it was stored."""
    name = "value" if array.name is None or array.name in array.coords else str(array.name)
    dataset = array.to_dataset(name=name)
    if not (isinstance(original := array.encoding.get(_KEY), _Original) and is_as_stored(array)):
        return dataset
    mask = original.context["evaluated"]
    with suppress(KeyError):  # It has coordinates that the store has not.
        mask = mask.sel({dim: array[dim].values for dim in mask.dims})
        dataset["evaluated"] = mask.variable
    return dataset.assign_attrs(original.context.attrs)


def _thinned(array: xr.DataArray) -> xr.DataArray:
    """From the middle of a large grid, so that few of its chunks are read."""
    spans = {}
    for name, length in array.sizes.items():
        margin = max(length - _MOST_COMPARED**2, 0) // 2
        step = (length - 2 * margin) // _MOST_COMPARED + 1
        spans[name] = slice(margin, length - margin, step) if name in ("x", "y") else slice(None)
    return array.reset_coords(drop=True).isel(spans)


def is_as_stored(array: xr.DataArray) -> bool:
    """An edit in place keeps the encoding, so some values are compared too."""
    if not isinstance(original := array.encoding.get(_KEY), _Original):
        return "compressors" in array.encoding  # Opened by xarray itself.
    known = original.values
    if not all(d in array.coords and array[d].dims in ((), (d,)) for d in known.dims):
        return False
    now = array.reset_coords(
        [c for c in array.coords if c not in {*known.dims, *array.dims}], drop=True
    )
    now = now.expand_dims([d for d in known.dims if d not in now.dims])
    shared = {d: np.intersect1d(known[d], now[d]) for d in known.dims}
    ours, theirs = (each.drop_duplicates(...).sel(shared) for each in (now, known))
    return bool(((ours == theirs) | (ours.isnull() & theirs.isnull())).all())
