"""Tells values that were read from a store from values that were computed from those."""

import numpy as np
import xarray as xr

_KEY = "landscape"
_MOST_COMPARED = 33  # Along each dimension.


class _Original:
    def __init__(self, array: xr.DataArray) -> None:
        self.array = array

    def __deepcopy__(self, _: object) -> "_Original":
        return self


def mark_as_stored(dataset: xr.Dataset) -> xr.Dataset:
    """In each variable's encoding, which selections keep and arithmetic drops."""
    for name, array in dataset.data_vars.items():
        dataset.variables[name].encoding[_KEY] = _Original(_thinned(array).copy().load())
    return dataset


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
    known = original.array
    if not set(known.dims) <= set(array.coords):
        return False
    now = array.reset_coords(
        [c for c in array.coords if c not in {*known.dims, *array.dims}], drop=True
    )
    now = now.expand_dims([d for d in known.dims if d not in now.dims])
    shared = {d: np.intersect1d(known[d], now[d]) for d in known.dims}
    ours, theirs = (each.drop_duplicates(...).sel(shared) for each in (now, known))
    return bool(((ours == theirs) | (ours.isnull() & theirs.isnull())).all())
