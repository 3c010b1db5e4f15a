"""A store in the hands of its one writer. Values always reach the disk before their mask."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import zarr
from numpy.typing import DTypeLike

from landscape_service.core.aliases import Json
from landscape_service.core.grid import Floats, Grid, Integers
from landscape_service.store.chunks import Chunks, StoredArray
from landscape_service.store.location import Guard, Location
from landscape_service.store.metadata import (
    MASK,
    SPECTRUM,
    SUBGROUP,
    Header,
    Metadata,
    State,
    add_array,
    estimate_of,
)
from landscape_service.store.ownership import erase
from landscape_service.store.runs import runs_of
from landscape_service.store.store import Store

_LONG_CHUNK = 1 << 21  # The most entries in a chunk of an axis, a spectrum or an attachment's row.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attachment:
    """A two-dimensional array to keep in the subgroup."""

    array: StoredArray
    attributes: Mapping[str, Json]


class WritableStore(Store):
    """A store that is open for writing, with the number of measured points in each chunk."""

    def __init__(self, store: Store, guard: Guard) -> None:
        """Check every chunk, and unmark the points of any that is damaged."""
        super().__init__(store.location, store.metadata)
        self.guard = guard
        self.counts = np.zeros(len(self.grid.chunks), dtype=np.int64)
        self._count_sound_points()
        _ensure_coordinates(self.location, self.grid, guard)
        self._verify_estimate()

    @classmethod
    def create(
        cls,
        location: Location,
        guard: Guard,
        header: Header,
        attachments: Mapping[str, Attachment],
        state: State,
    ) -> "WritableStore":
        """Create an empty store in place of any that is there.

        The root comes last, so a store is either whole or recognisably unfinished.
        """
        erase(location)
        metadata = Metadata(location)
        with metadata.editing(guard) as root:
            root.attrs.update(header.attributes())
            _add_coordinate_arrays(root, header)
            for metric in header.metrics:
                _add_grid_array(root, header.grid, metric, np.float64)
            _add_grid_array(root, header.grid, MASK, bool)
            subgroup = root.create_group(SUBGROUP, attributes=state.attributes())
            for name, attachment in attachments.items():
                _add_attachment_array(subgroup, name, attachment)
                _write_attachment(location, name, attachment.array, guard)
            _ensure_coordinates(location, header.grid, guard)
        return cls(Store(location, metadata), guard)

    @property
    def evaluated(self) -> int:
        """The number of measured points."""
        return int(self.counts.sum())

    def _count_sound_points(self) -> None:
        """Fill `counts`, and unmark the points of each damaged chunk."""
        if not self.location.names(f"{MASK}/c"):
            return
        for chunk in self.grid.chunks:
            count = np.count_nonzero(self.mask(chunk))
            if count and not self.is_sound(self.header.metrics, chunk):
                self._forget(chunk)
            else:
                self.counts[chunk] = count

    def _verify_estimate(self) -> None:
        """Withdraw the estimate if it is out of date or damaged."""
        estimate = self.state.estimate
        if not estimate:
            return
        names = [estimate_of(metric) for metric in self.header.metrics]
        is_current = estimate["evaluated"] == self.evaluated
        if not is_current or not all(self.is_sound(names, chunk) for chunk in self.grid.chunks):
            self.withdraw_estimate()

    def _forget(self, chunk: int) -> None:
        """Unmark a damaged chunk's points, so that they are measured again."""
        log.warning(
            "Chunk %s is damaged or missing. Its points will be measured again.",
            self.position(chunk),
        )
        self._write(MASK, chunk, np.zeros(self.grid.chunk_size, dtype=bool))
        self.counts[chunk] = 0

    def _write(self, name: str, chunk: int, values: StoredArray) -> None:
        self.chunks(name).write(self.position(chunk), values, self.guard)

    def put(self, chunk: int, pieces: Sequence[tuple[Integers, Floats]]) -> None:
        """Add cells of one chunk, each piece with its values [cells, metrics]."""
        size = self.grid.chunk_size
        metrics = self.header.metrics
        stored = self.measured(chunk) if self.counts[chunk] else None
        if stored is None and self.counts[chunk]:
            self._forget(chunk)
        if stored:
            mask, arrays = stored
        else:
            mask = np.zeros(size, dtype=bool)
            arrays = [np.full(size, np.nan) for _ in metrics]
        for cells, values in pieces:
            offsets = cells & (size - 1)  # The size is a power of two.
            mask[offsets] = True
            for array, column in zip(arrays, values.T, strict=True):
                array[offsets] = column
        for metric, array in zip(metrics, arrays, strict=True):
            self._write(metric, chunk, array)
        self._write(MASK, chunk, mask)
        self.counts[chunk] = np.count_nonzero(mask)

    def update(self, state: State) -> None:
        """Store a new state, if it differs."""
        if state != self.state:
            with self.metadata.editing(self.guard) as root:
                root[SUBGROUP].attrs.update(state.attributes())

    def set_header(self, header: Header) -> None:
        """Store a new header, if it differs."""
        if header.attributes() != self.header.attributes():
            self.header = header
            with self.metadata.editing(self.guard) as root:
                root.attrs.update(self.header.attributes())

    def publish_runs(self) -> None:
        """Copy the records of its runs into the subgroup's attributes, for any Zarr reader."""
        runs = [asdict(run) for run in runs_of(self.location)]
        with self.metadata.editing(self.guard) as root:
            root[SUBGROUP].attrs["runs"] = json.dumps(runs)

    def withdraw_estimate(self) -> None:
        """Hide the estimate from readers, and record that a new one is due."""
        self.update(replace(self.state, estimate=None, estimate_pending=True))

    def restore_attachment(self, name: str, array: StoredArray) -> None:
        """Write the values of an existing attachment again."""
        _write_attachment(self.location, name, array, self.guard)

    def put_estimate(self, chunk: int, estimates: Sequence[Floats]) -> None:
        """Write a chunk of each metric's estimate, with measured values wherever there are any."""
        stored = self.measured(chunk) if self.counts[chunk] else None
        for index, (metric, block) in enumerate(zip(self.header.metrics, estimates, strict=True)):
            padded = np.full(self.grid.chunk_shape, np.nan)
            padded[: block.shape[0], : block.shape[1]] = block
            if stored:
                mask, measured = stored
                np.copyto(padded.ravel(), measured[index], where=mask)
            self._write(estimate_of(metric), chunk, padded)

    def put_spectrum(
        self, eigenvalues: Floats, arrays: Mapping[str, Floats], bandwidth: float
    ) -> None:
        """Write densities over their eigenvalues. Call it before `put` marks their point."""
        with self.metadata.editing(self.guard) as root:
            for name, values in {SPECTRUM: eigenvalues, **arrays}.items():
                if name in root:
                    del root[name]
                add_array(
                    root,
                    name,
                    {SPECTRUM: _with_chunk_length(len(values))},
                    np.float64,
                    bandwidth=bandwidth,
                )
                self.chunks(name).write((0,), values, self.guard)

    def publish_estimate(self, record: Mapping[str, Json]) -> None:
        """Show readers the estimate that `put_estimate` wrote, with `record` to describe it."""
        with self.metadata.editing(self.guard) as root:
            for name in map(estimate_of, self.header.metrics):
                if name not in root:
                    _add_grid_array(root, self.grid, name, np.float64)
            estimate = {**record, "evaluated": self.evaluated}
            state = replace(self.state, estimate=estimate, estimate_pending=False)
            root[SUBGROUP].attrs.update(state.attributes())


def _with_chunk_length(length: int) -> tuple[int, int]:
    """The length of a dimension that may be long, and the length of its chunks."""
    return length, min(length, _LONG_CHUNK)


def _add_coordinate_arrays(root: zarr.Group, header: Header) -> None:
    """Declare an array for the coordinates of each axis."""
    grid, space = header.grid, header.space
    for name, axis, label in zip(grid.dimensions, grid.axes, space.labels, strict=True):
        # Unlike the root's attributes, these stay with all that is computed from values.
        attributes = {"long_name": label, "isometric": int(space.isometric)}
        add_array(root, name, {name: _with_chunk_length(axis.points)}, np.float64, **attributes)


def _add_attachment_array(subgroup: zarr.Group, name: str, attachment: Attachment) -> None:
    """Declare an attachment's array, in which no chunk spans two rows."""
    rows, length = attachment.array.shape
    dimensions = {f"{name}_row": (rows, 1), f"{name}_entry": _with_chunk_length(length)}
    add_array(subgroup, name, dimensions, attachment.array.dtype, **attachment.attributes)


def _add_grid_array(root: zarr.Group, grid: Grid, name: str, dtype: DTypeLike) -> None:
    """Declare an array with one entry for each point of the grid."""
    sizes = zip(grid.shape, grid.chunk_shape, strict=True)
    add_array(root, name, dict(zip(grid.dimensions, sizes, strict=False)), dtype)


def _ensure_coordinates(location: Location, grid: Grid, guard: Guard) -> None:
    """Write each chunk of the axes' coordinates that is missing or damaged."""
    for name, axis in zip(grid.dimensions, grid.axes, strict=True):
        chunks = Chunks(location, name, np.dtype(np.float64))
        length, step = _with_chunk_length(axis.points)
        for number, start in enumerate(range(0, length, step)):
            if not chunks.is_sound((number,)):
                chunks.write((number,), axis.at(np.arange(start, start + step)), guard)


def _write_attachment(location: Location, name: str, array: StoredArray, guard: Guard) -> None:
    """Write an attachment's chunks. The last of each row is padded with zeros."""
    chunks = Chunks(location, f"{SUBGROUP}/{name}", array.dtype)
    length, step = _with_chunk_length(array.shape[1])
    for row, values in enumerate(array):
        for number, start in enumerate(range(0, length, step)):
            part = values[start : start + step]
            chunks.write((row, number), np.pad(part, (0, step - len(part))), guard)
