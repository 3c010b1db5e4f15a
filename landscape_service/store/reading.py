"""A store as an xarray Dataset in which every cell marked as evaluated is right."""

import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from landscape_service.core.errors import JobError, RunError
from landscape_service.core.grid import Floats
from landscape_service.core.provenance import mark_as_stored
from landscape_service.core.space import Space, shared_by
from landscape_service.store.location import Location
from landscape_service.store.matrix import (
    MatrixRecord,
    described,
    find_matrix,
    member_name,
)
from landscape_service.store.metadata import MASK, SPECTRUM, Header, estimate_of
from landscape_service.store.store import Store, stores_of

_LOAD_AT_ONCE_BYTES = 1 << 27
_MOST_EIGENVALUES = 8192
_OWN_ATTRIBUTES = (
    "fingerprints",
    "space",
    "estimate",
    "job",
    "metrics",
    "losses",
    "better",
    "tf32_errors",
)


def open_landscape(path: str | os.PathLike[str]) -> xr.Dataset:
    """Open a store or a matrix, finished or not. A large store's values are read when used.

    A matrix has a leading dimension for each of its keys. Every checksum is verified. The points of
    a damaged chunk count as not evaluated, with a warning, until the job is run again.
    """
    matrix, location = find_matrix(path), Location(path)
    dataset = _joined(matrix, location) if matrix else _dataset(Store.open(path))
    dataset.encoding["source"] = location.address
    return mark_as_stored(dataset)


def _joined(matrix: MatrixRecord, location: Location) -> xr.Dataset:
    """A member that has not begun, is outdated, or lacks a metric, is NaN there."""
    shape, names = (
        tuple(map(len, matrix.dimensions.values())),
        list(map(member_name, matrix.members())),
    )
    arrays: dict[Any, tuple[Any, Any]] = {}
    spectra: dict[Any, xr.Dataset] = {}
    first, own, metrics = None, {}, dict[str, None]()
    for place, (labels, store) in zip(np.ndindex(shape), stores_of(matrix, location), strict=True):
        if not store:
            continue
        member = _dataset(store)
        first = member if first is None else first
        if store.grid != Header.of(first.attrs).grid:
            raise JobError(
                f"The members of {location} have different axes: {described(labels)} is from "
                "another job. Run the matrix with --overwrite."
            )
        metrics |= dict.fromkeys(store.header.metrics)
        own[member_name(labels)] = {k: v for k, v in member.attrs.items() if k in _OWN_ATTRIBUTES}
        if SPECTRUM in member.dims:
            spectra[place], member = member, member.drop_dims(SPECTRUM)
        for name, array in member.data_vars.items():
            if name not in arrays:
                blank = np.full(shape + array.shape, False if name == MASK else np.nan)
                arrays[name] = (*matrix.dimensions, *array.dims), blank
            arrays[name][1][place] = array.values
    if first is None:
        raise JobError(f"No member of {location} has been started. Run or resume its job.")
    coordinates: dict[Any, Any] = {**matrix.dimensions, **{n: first[n] for n in first[MASK].dims}}
    spaces = [Space(**json.loads(each["space"])) for each in own.values()]
    for axis, name in enumerate(first[MASK].dims):
        if len({space.labels[axis] for space in spaces}) > 1:  # Each member has its own.
            coordinates[name] = first[name].copy()
            del coordinates[name].attrs["long_name"]
    arrays |= _on_one_axis(spectra, tuple(matrix.dimensions), shape) if spectra else {}
    coordinates["member"] = tuple(matrix.dimensions), np.reshape(names, shape)
    common = {
        key: value
        for key, value in first.attrs.items()
        if key not in ("estimate", "fingerprints", "known_point", "tf32_errors")
    }
    attributes = {"metrics": list(metrics), "members": own, "job": matrix.job}
    attributes["space"] = asdict(shared_by(spaces))
    errors = [json.loads(each.setdefault("tf32_errors", "{}")) for each in own.values()]
    if any(errors):  # A mean over members has at most their largest.
        attributes["tf32_errors"] = {m: max(each.get(m, 0) for each in errors) for m in metrics}
    return xr.Dataset(
        arrays, coordinates, common | {k: json.dumps(v) for k, v in attributes.items()}
    )


def _on_one_axis(
    spectra: dict[Any, xr.Dataset], dimensions: tuple[str, ...], shape: tuple[int, ...]
) -> dict[Any, Any]:
    """Each member's density has its own range. Beyond that it is zero."""
    every = np.unique(np.concatenate([member[SPECTRUM] for member in spectra.values()]))
    axis = np.union1d(every[:: len(every) // _MOST_EIGENVALUES + 1], every[-1])
    arrays: dict[Any, Any] = {SPECTRUM: (SPECTRUM, axis)}
    for place, member in spectra.items():
        for name in (name for name, array in member.data_vars.items() if array.dims):
            if name not in arrays:
                arrays[name] = (*dimensions, SPECTRUM), np.full((*shape, len(axis)), np.nan)
            arrays[name][1][place] = np.interp(axis, member[SPECTRUM], member[name], 0, 0)
    return arrays


def _dataset(store: Store) -> xr.Dataset:
    grid, metrics, state = store.grid, store.header.metrics, store.state
    evaluated, sound, damaged = np.zeros(grid.shape, dtype=bool), set(), 0
    for chunk in grid.chunks:
        key = store.chunks(MASK).key(store.position(chunk))
        if (mask := store.read_chunk(MASK, chunk)) is None:
            damaged += store.location.modified(key) is not None and not store.is_sound(
                [MASK], chunk
            )
        elif store.is_sound(metrics, chunk):
            window = evaluated[grid.window(chunk)]
            window[...] = mask.reshape(grid.chunk_shape)[: len(window), : window.shape[1]]
            sound.add(chunk)
        else:
            damaged += bool(mask.any())
    arrays = {metric: _Values(store, metric, sound, evaluated) for metric in metrics}
    attributes = store.metadata.attributes()
    if state.tf32_errors:
        attributes["tf32_errors"] = json.dumps(state.tf32_errors)
    if record := state.estimate:
        names = list(map(estimate_of, metrics))
        if not damaged and all(store.is_sound(names, chunk) for chunk in grid.chunks):
            arrays |= {name: _Values(store, name, grid.chunks, None) for name in names}
            attributes["estimate"] = json.dumps(record)
        else:
            damaged = damaged or 1
    if damaged:
        warnings.warn(
            f"{store.location} has damaged or missing chunks, whose values are left out. "
            "Run `landscape resume` on it to redo them.",
            stacklevel=3,
        )
    shape = grid.shape[: len(grid.axes)]
    variables: dict[str, Any] = {
        name: xr.Variable(grid.dimensions, indexing.LazilyIndexedArray(array))
        for name, array in arrays.items()
    }
    for name in store.spectral if evaluated.all() else ():
        variables[name] = SPECTRUM, store.chunks(name).read((0,)), store.metadata.attributes(name)
    coordinates: dict[str, Any] = {
        name: (name, axis.at(np.arange(axis.points)), store.metadata.attributes(name))
        for name, axis in zip(grid.dimensions, grid.axes, strict=True)
    }
    variables[MASK] = grid.dimensions, evaluated.reshape(shape)
    dataset = xr.Dataset(variables, coordinates, attributes)
    return dataset.load() if dataset.nbytes <= _LOAD_AT_ONCE_BYTES else dataset


class _Values(BackendArray):
    def __init__(
        self, store: Store, name: str, sound: Iterable[int], mask: NDArray[Any] | None
    ) -> None:
        self._store, self._name, self._sound, self._mask = store, name, set(sound), mask
        self.shape, self.dtype = store.grid.shape[: len(store.grid.axes)], np.dtype(np.float64)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )

    def _read(self, key: tuple[Any, ...]) -> Floats:
        grid = self._store.grid
        wanted = [np.arange(n)[k] for n, k in zip(grid.shape, (*key, 0, 0), strict=False)]
        rows, columns = map(np.atleast_1d, wanted)
        result = np.full((len(rows), len(columns)), np.nan)
        (height, width), across_count = grid.chunk_shape, grid.chunk_counts[1]
        column_groups = list(_grouped(columns, width))
        for down, at_rows in _grouped(rows, height):
            for across, at_columns in column_groups:
                if (chunk := down * across_count + across) in self._sound:
                    block = self._chunk(chunk)[rows[at_rows] % height][
                        :, columns[at_columns] % width
                    ]
                    result[at_rows, at_columns] = block
        return result.reshape([len(index) for index in wanted if np.ndim(index)])

    def _chunk(self, chunk: int) -> Floats:
        store = self._store
        if (values := store.read_chunk(self._name, chunk)) is None:
            raise RunError(f"{store.location} was removed or damaged after it was opened.")
        block = values.reshape(store.grid.chunk_shape)
        if self._mask is not None:  # A live writer may have added values since the mask was read.
            known = self._mask[store.grid.window(chunk)]
            block[: len(known), : known.shape[1]][~known] = np.nan
        return block


def _grouped(indices: NDArray[Any], length: int) -> Iterable[tuple[int, slice]]:
    """Each stretch of ascending `indices` that lies in one chunk."""
    numbers, starts, counts = np.unique(indices // length, return_index=True, return_counts=True)
    for number, start, count in zip(numbers.tolist(), starts, counts, strict=True):
        yield number, slice(start, start + count)
