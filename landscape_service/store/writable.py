"""A store in the hands of its one writer. Values always reach the disk before their mask."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from landscape_service.core.errors import JobError, listed
from landscape_service.core.grid import Floats, Grid, Integers
from landscape_service.store.chunks import Chunks
from landscape_service.store.lease import FOLDER, Lease
from landscape_service.store.location import Guard, Location
from landscape_service.store.matrix import find_matrix
from landscape_service.store.metadata import (
    MASK,
    ROOT,
    SPECTRUM,
    SUBGROUP,
    Header,
    Metadata,
    State,
    add_array,
    estimate_of,
)
from landscape_service.store.store import Store

_LONG_CHUNK = 1 << 21

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attachment:
    """A two-dimensional array to keep in the subgroup."""

    array: NDArray[Any]
    attributes: Mapping[str, Any]


def require_ours(location: Location) -> None:
    """Refuse a place that holds anything but a store, or the start of one."""
    if Store.find(location) or not (names := [n for n in location.names() if n[0] != "."]):
        return
    if find_matrix(location.address):
        raise JobError(
            f"{location} holds a matrix, which a single sweep never replaces. Choose another "
            "output, or remove it."
        )
    being_created = "lease" in location.names(SUBGROUP) or (
        names == [SUBGROUP] and not location.names(SUBGROUP)
    )
    if not being_created or ROOT in names:
        raise JobError(
            f"{location} is not a landscape store, and is not empty ({listed(names, 4)}). It is "
            "left as it is, also with --overwrite. Choose another output."
        )
    if location.names(f"{MASK}/c"):
        raise JobError(
            f"{location} has measured points but no {ROOT}. Restore that file, or choose "
            "another output."
        )


@contextmanager
def leased(location: Location) -> Iterator[Guard]:
    require_ours(location)
    lease = Lease(location)
    try:
        location.remove_partial_files()
        yield lease.check
    finally:
        lease.release()


def is_in_an_array(location: Location, path: Path) -> bool:
    """Whether `erase` would remove it."""
    inside = (
        path.relative_to(location.address).parts if path.is_relative_to(location.address) else ()
    )
    return bool(inside) and (
        inside[0] == SUBGROUP or Path(location.address, inside[0], ROOT).exists()
    )


def erase(location: Location) -> None:
    """Remove a leased store's arrays, and leave any file that the user keeps beside them."""
    store = Store.find(location)
    nodes = store.metadata.nodes if store else []
    # Without its mask, and then its root, a half-erased store counts as one being created.
    location.remove(f"{MASK}/c")
    location.remove(ROOT)
    nodes += [name for name in location.names() if location.read(f"{name}/{ROOT}") and not store]
    for node in {*nodes, *(f"{SUBGROUP}/{name}" for name in location.names(SUBGROUP))} - {
        SUBGROUP,
        FOLDER,
    }:
        location.remove(node)


class WritableStore(Store):
    def __init__(self, store: Store, guard: Guard) -> None:
        """Checks every chunk, and unmarks the points of any that is damaged."""
        super().__init__(store.location, store.metadata)
        self.guard = guard
        self.counts = np.zeros(len(self.grid.chunks), dtype=np.int64)
        self._verify()

    @classmethod
    def create(
        cls,
        location: Location,
        guard: Guard,
        header: Header,
        attachments: Mapping[str, Attachment],
        state: State,
    ) -> "WritableStore":
        """The root comes last, so a store is either whole or recognisably unfinished."""
        erase(location)
        metadata, grid = Metadata(location), header.grid
        with metadata.editing(guard) as root:
            root.attrs.update(header.attributes())
            for name, axis, label in zip(
                grid.dimensions, grid.axes, header.space.labels, strict=True
            ):
                # Unlike the root's attributes, these stay with all that is computed from values.
                described = {"long_name": label, "isometric": int(header.space.isometric)}
                add_array(root, name, {name: _long(axis.points)}, np.float64, **described)
            for metric in header.metrics:
                _add_grid_array(root, grid, metric, np.float64)
            _add_grid_array(root, grid, MASK, bool)
            subgroup = root.create_group(SUBGROUP, attributes=state.attributes())
            for name, attachment in attachments.items():
                rows, length = attachment.array.shape
                dimensions = {f"{name}_row": (rows, 1), f"{name}_entry": _long(length)}
                add_array(
                    subgroup, name, dimensions, attachment.array.dtype, **attachment.attributes
                )
                write_attachment(location, name, attachment.array, guard)
            _ensure_coordinates(location, grid, guard)
        return cls(Store(location, metadata), guard)

    @property
    def evaluated(self) -> int:
        return int(self.counts.sum())

    def _verify(self) -> None:
        if self.location.names(f"{MASK}/c"):
            for chunk in self.grid.chunks:
                count = np.count_nonzero(self.mask(chunk))
                if count and not self.is_sound(self.header.metrics, chunk):
                    self._forget(chunk)
                else:
                    self.counts[chunk] = count
        _ensure_coordinates(self.location, self.grid, self.guard)
        estimates = [estimate_of(metric) for metric in self.header.metrics]
        if (estimate := self.state.estimate) and (
            estimate["evaluated"] != self.evaluated
            or not all(self.is_sound(estimates, chunk) for chunk in self.grid.chunks)
        ):
            self.withdraw_estimate()

    def _forget(self, chunk: int) -> None:
        log.warning(
            "Chunk %s is damaged or missing. Its points will be measured again.",
            self.position(chunk),
        )
        self._write(MASK, chunk, np.zeros(self.grid.chunk_size, dtype=bool))
        self.counts[chunk] = 0

    def _write(self, name: str, chunk: int, values: NDArray[Any]) -> None:
        self.chunks(name).write(self.position(chunk), values, self.guard)

    def put(self, chunk: int, pieces: Sequence[tuple[Integers, Floats]]) -> None:
        """Add cells of one chunk, each piece with its values [cells, metrics]."""
        size, metrics = self.grid.chunk_size, self.header.metrics
        stored = self.measured(chunk) if self.counts[chunk] else None
        if stored is None and self.counts[chunk]:
            self._forget(chunk)
        mask, arrays = stored or (
            np.zeros(size, dtype=bool),
            [np.full(size, np.nan) for _ in metrics],
        )
        for cells, values in pieces:
            offsets = cells & (size - 1)
            mask[offsets] = True
            for array, column in zip(arrays, values.T, strict=True):
                array[offsets] = column
        for metric, array in zip(metrics, arrays, strict=True):
            self._write(metric, chunk, array)
        self._write(MASK, chunk, mask)
        self.counts[chunk] = np.count_nonzero(mask)

    def update(self, state: State) -> None:
        if state != self.state:
            with self.metadata.editing(self.guard) as root:
                root[SUBGROUP].attrs.update(state.attributes())

    def set_header(self, header: Header) -> None:
        if header.attributes() != self.header.attributes():
            self.header = header
            with self.metadata.editing(self.guard) as root:
                root.attrs.update(self.header.attributes())

    def withdraw_estimate(self) -> None:
        self.update(replace(self.state, estimate=None, estimate_pending=True))

    def restore_attachment(self, name: str, array: NDArray[Any]) -> None:
        write_attachment(self.location, name, array, self.guard)

    def put_estimate(self, chunk: int, estimates: Sequence[Floats]) -> None:
        """Write a chunk of each metric's estimate, with measured values wherever there are any."""
        stored = self.measured(chunk) if self.counts[chunk] else None
        for index, (metric, block) in enumerate(zip(self.header.metrics, estimates, strict=True)):
            padded = np.full(self.grid.chunk_shape, np.nan)
            padded[: block.shape[0], : block.shape[1]] = block
            if stored:
                np.copyto(padded.ravel(), stored[1][index], where=stored[0])
            self._write(estimate_of(metric), chunk, padded)

    def put_spectrum(
        self, eigenvalues: Floats, arrays: Mapping[str, Floats], bandwidth: float
    ) -> None:
        """Before the point that it belongs to."""
        with self.metadata.editing(self.guard) as root:
            for name, values in {SPECTRUM: eigenvalues, **arrays}.items():
                if name in root:
                    del root[name]
                add_array(
                    root, name, {SPECTRUM: _long(len(values))}, np.float64, bandwidth=bandwidth
                )
                self.chunks(name).write((0,), values, self.guard)

    def publish_estimate(self, record: Mapping[str, Any]) -> None:
        with self.metadata.editing(self.guard) as root:
            for name in map(estimate_of, self.header.metrics):
                if name not in root:
                    _add_grid_array(root, self.grid, name, np.float64)
            estimate = {**record, "evaluated": self.evaluated}
            state = replace(self.state, estimate=estimate, estimate_pending=False)
            root[SUBGROUP].attrs.update(state.attributes())


def _long(length: int) -> tuple[int, int]:
    return length, min(length, _LONG_CHUNK)


def _padded(values: NDArray[Any], length: int) -> NDArray[Any]:
    return np.pad(values, (0, length - len(values)))


def _add_grid_array(root: zarr.Group, grid: Grid, name: str, dtype: Any) -> None:
    sizes = zip(grid.shape, grid.chunk_shape, strict=True)
    add_array(root, name, dict(zip(grid.dimensions, sizes, strict=False)), dtype)


def _ensure_coordinates(location: Location, grid: Grid, guard: Guard) -> None:
    for name, axis in zip(grid.dimensions, grid.axes, strict=True):
        chunks, (length, step) = Chunks(location, name, np.dtype(np.float64)), _long(axis.points)
        for number, start in enumerate(range(0, length, step)):
            if not chunks.is_sound((number,)):
                chunks.write((number,), axis.at(np.arange(start, start + step)), guard)


def write_attachment(location: Location, name: str, array: NDArray[Any], guard: Guard) -> None:
    chunks, (length, step) = (
        Chunks(location, f"{SUBGROUP}/{name}", array.dtype),
        _long(array.shape[1]),
    )
    for row, values in enumerate(array):
        for number, start in enumerate(range(0, length, step)):
            chunks.write((row, number), _padded(values[start : start + step], step), guard)
