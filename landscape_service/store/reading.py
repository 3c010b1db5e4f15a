"""A store as an xarray Dataset in which every cell marked as evaluated is right."""

import json
import os
import warnings
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from landscape_service.core.errors import JobError, RunError
from landscape_service.core.grid import Floats, Integers, Mask
from landscape_service.core.layers import LAYER, metric_and_layer
from landscape_service.core.provenance import OUTDATED, mark_as_stored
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

_LOAD_AT_ONCE_BYTES = 1 << 27  # A larger store's values are read when they are used.
_MOST_EIGENVALUES = 8192  # On the axis that the densities of a matrix's members share.
_MEMBER_ATTRIBUTES = (
    "fingerprints",
    "space",
    "estimate",
    "job",
    "metrics",
    "losses",
    "better",
    "tf32_errors",
    "reused",
    "revisions",
)
_UNSHARED_ATTRIBUTES = (
    "estimate",
    "fingerprints",
    "known_point",
    "tf32_errors",
    "reused",
    "revisions",
)

_Variables = dict[Hashable, xr.Variable]
_MemberIndex = tuple[int, ...]
"""A member's index along each dimension of its matrix."""


def open_landscape(path: str | os.PathLike[str]) -> xr.Dataset:
    """Open a store or a matrix, finished or not. A large store's values are read when used.

    A matrix has a leading dimension for each of its keys. Every checksum is verified. The points of
    a damaged chunk count as not evaluated, with a warning, until the job is run again.
    """
    matrix = find_matrix(path)
    location = Location(path)
    dataset = _matrix_dataset(matrix, location) if matrix else _store_dataset(Store.open(path))
    dataset = _with_layers_joined(dataset)
    dataset.encoding["source"] = location.address
    return mark_as_stored(dataset)


def _with_layers_joined(dataset: xr.Dataset) -> xr.Dataset:
    """The dataset with the columns of single layers joined, over the dimension `layer`."""
    by_metric: dict[str, dict[str, str]] = {}
    for column in json.loads(dataset.attrs["metrics"]):
        if found := metric_and_layer(column):
            metric, layer = found
            by_metric.setdefault(metric, {})[layer] = column
            if estimate_of(column) in dataset:
                by_metric.setdefault(estimate_of(metric), {})[layer] = estimate_of(column)
    for metric, columns in by_metric.items():
        parts = [dataset[column] for column in columns.values()]
        joined = (*parts[0].dims, LAYER), np.stack(parts, axis=-1)
        dataset = dataset.drop_vars(columns.values()).assign({metric: joined})
        dataset = dataset.assign_coords({LAYER: list(columns)})
    if not by_metric:
        return dataset
    metrics = [name for name in json.loads(dataset.attrs["metrics"]) if name in dataset]
    return dataset.assign_attrs(metrics=json.dumps(metrics))


def _matrix_dataset(matrix: MatrixRecord, location: Location) -> xr.Dataset:
    """Join a matrix's members. One that has not begun, or lacks a metric, is NaN.

    An outdated member keeps its values, and the coordinate `outdated` marks it.
    """
    shape = tuple(map(len, matrix.dimensions.values()))
    variables: _Variables = {}
    spectra: dict[_MemberIndex, xr.Dataset] = {}
    member_attributes: dict[str, dict[str, str]] = {}
    metrics: list[str] = []
    first = None
    outdated = set(matrix.outdated)
    stores = zip(np.ndindex(shape), stores_of(matrix, location), strict=True)
    # The current members come first, since they decide the axes.
    for index, (labels, store) in sorted(stores, key=lambda s: member_name(s[1][0]) in outdated):
        if not store:
            continue
        member = _store_dataset(store)
        if first is None:
            first = member
        if store.grid != Header.of(first.attrs).grid:
            if member_name(labels) in outdated:  # It has no place here. Its own folder opens.
                continue
            raise JobError(
                f"The members of {location} have different axes: {described(labels)} is from "
                "another job, or chose other ranges. Give min and max, and run the matrix with "
                "--overwrite."
            )
        metrics += [metric for metric in store.header.metrics if metric not in metrics]
        member_attributes[member_name(labels)] = {
            key: value for key, value in member.attrs.items() if key in _MEMBER_ATTRIBUTES
        }
        if SPECTRUM in member.dims:
            spectra[index] = member
            bandwidth = member[SPECTRUM].attrs["bandwidth"]
            member_attributes[member_name(labels)]["bandwidth"] = json.dumps(bandwidth)
            member = member.drop_dims(SPECTRUM)
        for name, array in member.data_vars.items():
            if name not in variables:
                blank = np.full(shape + array.shape, False if name == MASK else np.nan)
                variables[name] = xr.Variable((*matrix.dimensions, *array.dims), blank)
            variables[name].values[index] = array.values
    if first is None:
        raise JobError(f"No member of {location} has been started. Run or resume its job.")
    if spectra:
        variables |= _densities_on_one_axis(spectra, tuple(matrix.dimensions), shape)
    current = [name for name in member_attributes if name not in outdated] or member_attributes
    spaces = [Space(**json.loads(member_attributes[name]["space"])) for name in current]
    coordinates: dict[Hashable, object] = dict(matrix.dimensions.items())
    coordinates |= _shared_axes(first, spaces)
    names = [member_name(labels) for labels in matrix.members()]
    coordinates["member"] = xr.Variable(tuple(matrix.dimensions), np.reshape(names, shape))
    marks = np.reshape([name in outdated for name in names], shape)
    coordinates.setdefault(OUTDATED, xr.Variable(tuple(matrix.dimensions), marks))
    shared = {key: value for key, value in first.attrs.items() if key not in _UNSHARED_ATTRIBUTES}
    attributes = shared | _matrix_attributes(matrix, member_attributes, metrics, spaces)
    return xr.Dataset(variables, coordinates, attributes)


def _shared_axes(first: xr.Dataset, spaces: list[Space]) -> dict[Hashable, xr.DataArray]:
    """The first member's axes, each without its label if the members' labels differ."""
    axes = {name: first[name].copy() for name in first[MASK].dims}
    for number, axis in enumerate(axes.values()):
        if len({space.labels[number] for space in spaces}) > 1:
            del axis.attrs["long_name"]
    return axes


def _matrix_attributes(
    matrix: MatrixRecord,
    member_attributes: Mapping[str, Mapping[str, str]],
    metrics: list[str],
    spaces: list[Space],
) -> dict[str, str]:
    """The attributes that describe a matrix as a whole, each a string of JSON."""
    members = {
        name: {**own, "tf32_errors": own.get("tf32_errors", "{}")}
        for name, own in member_attributes.items()
    }
    attributes = {
        "metrics": metrics,
        "members": members,
        "job": matrix.job,
        "space": asdict(shared_by(spaces)),
    }
    tf32_errors = [json.loads(own["tf32_errors"]) for own in members.values()]
    if any(tf32_errors):  # A mean over members has at most their largest.
        attributes["tf32_errors"] = {
            metric: max(errors.get(metric, 0) for errors in tf32_errors) for metric in metrics
        }
    return {key: json.dumps(value) for key, value in attributes.items()}


def _densities_on_one_axis(
    spectra: Mapping[_MemberIndex, xr.Dataset], dimensions: tuple[str, ...], shape: tuple[int, ...]
) -> _Variables:
    """Interpolate the members' densities onto one axis. Each is zero beyond its own range."""
    eigenvalues = np.unique(np.concatenate([member[SPECTRUM] for member in spectra.values()]))
    stride = len(eigenvalues) // _MOST_EIGENVALUES + 1
    axis = np.union1d(eigenvalues[::stride], eigenvalues[-1])
    variables: _Variables = {SPECTRUM: xr.Variable(SPECTRUM, axis)}
    for index, member in spectra.items():
        for name, density in member.data_vars.items():
            if not density.dims:
                continue
            if name not in variables:
                blank = np.full((*shape, len(axis)), np.nan)
                variables[name] = xr.Variable((*dimensions, SPECTRUM), blank)
            resampled = np.interp(axis, member[SPECTRUM], density, left=0, right=0)
            variables[name].values[index] = resampled
    return variables


def _store_dataset(store: Store) -> xr.Dataset:
    """One store as a Dataset. What is damaged is left out, with a warning."""
    grid, metrics, state = store.grid, store.header.metrics, store.state
    evaluated, sound_chunks, is_damaged = _verified_mask(store)
    arrays = {metric: _LazyValues(store, metric, sound_chunks, evaluated) for metric in metrics}
    attributes = store.metadata.attributes()
    if state.reused:
        attributes["reused"] = json.dumps(state.reused)
    if state.tf32_errors:
        attributes["tf32_errors"] = json.dumps(state.tf32_errors)
    if state.estimate and not is_damaged:
        names = [estimate_of(metric) for metric in metrics]
        if all(store.is_sound(names, chunk) for chunk in grid.chunks):
            arrays |= {name: _LazyValues(store, name, grid.chunks, None) for name in names}
            attributes["estimate"] = json.dumps(state.estimate)
        else:
            is_damaged = True
    if is_damaged:
        warnings.warn(
            f"{store.location} has damaged or missing chunks, whose values are left out. "
            "Run `landscape resume` on it to redo them.",
            stacklevel=3,
        )
    variables: dict[str, object] = {
        name: xr.Variable(grid.dimensions, indexing.LazilyIndexedArray(array))
        for name, array in arrays.items()
    }
    if evaluated.all():
        for name in store.spectral:
            values = store.chunks(name).read((0,))
            variables[name] = (SPECTRUM, values, store.metadata.attributes(name))
    variables[MASK] = (grid.dimensions, evaluated.reshape(grid.shape[: len(grid.axes)]))
    coordinates = {
        name: (name, axis.at(np.arange(axis.points)), store.metadata.attributes(name))
        for name, axis in zip(grid.dimensions, grid.axes, strict=True)
    }
    dataset = xr.Dataset(variables, coordinates, attributes)
    return dataset.load() if dataset.nbytes <= _LOAD_AT_ONCE_BYTES else dataset


def _verified_mask(store: Store) -> tuple[Mask, set[int], bool]:
    """The points that are measured and sound, their chunks, and whether any chunk is damaged."""
    grid = store.grid
    evaluated = np.zeros(grid.shape, dtype=bool)
    sound_chunks = set()
    is_damaged = False
    for chunk in grid.chunks:
        mask = store.read_chunk(MASK, chunk)
        if mask is None:
            key = store.chunks(MASK).key(store.position(chunk))
            exists = store.location.modified(key) is not None
            # It is read again, since a live writer may have just created it.
            if exists and not store.is_sound([MASK], chunk):
                is_damaged = True
        elif store.is_sound(store.header.metrics, chunk):
            window = evaluated[grid.window(chunk)]
            height, width = window.shape
            window[...] = mask.reshape(grid.chunk_shape)[:height, :width]
            sound_chunks.add(chunk)
        elif mask.any():
            is_damaged = True
    return evaluated, sound_chunks, is_damaged


class _LazyValues(BackendArray):
    """An array over the grid that reads its chunks when it is indexed.

    It is NaN outside `sound_chunks`, and outside `mask` if there is one.
    """

    def __init__(
        self, store: Store, name: str, sound_chunks: Iterable[int], mask: Mask | None
    ) -> None:
        self._store = store
        self._name = name
        self._sound_chunks = set(sound_chunks)
        self._mask = mask
        self.shape = store.grid.shape[: len(store.grid.axes)]
        self.dtype = np.dtype(np.float64)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> object:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )

    def _read(self, key: tuple[int | slice | Integers, ...]) -> Floats:
        """The values at one index, slice or ascending array of indices for each axis."""
        grid = self._store.grid
        row_key, column_key, *_ = (*key, 0, 0)  # An axis that is absent has only the index 0.
        wanted = np.arange(grid.shape[0])[row_key], np.arange(grid.shape[1])[column_key]
        rows, columns = map(np.atleast_1d, wanted)
        result = np.full((len(rows), len(columns)), np.nan)
        height, width = grid.chunk_shape
        column_groups = list(_grouped(columns, width))
        for down, at_rows in _grouped(rows, height):
            for across, at_columns in column_groups:
                chunk = down * grid.chunk_counts[1] + across
                if chunk in self._sound_chunks:
                    wanted_rows = self._chunk(chunk)[rows[at_rows] % height]
                    result[at_rows, at_columns] = wanted_rows[:, columns[at_columns] % width]
        return result.reshape([len(index) for index in wanted if np.ndim(index)])

    def _chunk(self, chunk: int) -> Floats:
        """One chunk's values in two dimensions, NaN where the mask is not set."""
        store = self._store
        if (values := store.read_chunk(self._name, chunk)) is None:
            raise RunError(f"{store.location} was removed or damaged after it was opened.")
        block = values.reshape(store.grid.chunk_shape)
        if self._mask is not None:  # A live writer may have added values since the mask was read.
            known = self._mask[store.grid.window(chunk)]
            block[: len(known), : known.shape[1]][~known] = np.nan
        return block


def _grouped(indices: Integers, length: int) -> Iterable[tuple[int, slice]]:
    """Each stretch of ascending `indices` that lies in one chunk, after that chunk's number."""
    numbers, starts, counts = np.unique(indices // length, return_index=True, return_counts=True)
    for number, start, count in zip(numbers.tolist(), starts, counts, strict=True):
        yield number, slice(start, start + count)
