"""A store as any reader sees it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Literal

import numpy as np

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats, Integers, Mask
from landscape_service.core.scratch import scratch_array
from landscape_service.store import lease
from landscape_service.store.chunks import Chunks, StoredArray
from landscape_service.store.location import Location
from landscape_service.store.matrix import (
    Labels,
    MatrixRecord,
    find_matrix,
    member_location,
    member_name,
)
from landscape_service.store.metadata import MASK, SPECTRUM, SUBGROUP, Header, Metadata, State
from landscape_service.store.runs import Run, runs_of
from landscape_service.store.tallies import passes_on_subsets

_KILLED = "Its driver was killed, or lost its machine or its storage."


@dataclass(frozen=True)
class Status:
    """How far a sweep has come, as `landscape status` reports it."""

    points: int
    evaluated: int
    passes: float | None
    """What the points have cost, in passes over all the data. That of curvature is not counted."""
    state: Literal["running", "interrupted", "complete"]
    shape: list[int]
    metrics: list[str]
    writer: str | None
    plans: dict[str, Json]
    tf32_errors: dict[str, float]
    estimate: dict[str, Json] | None
    facts: dict[str, Json]
    """The space's facts, such as eigenvalues."""
    values: dict[str, float | None] | None
    """The metrics of a job with no grid."""
    rate: float | None
    """Points a second. Like the next two, it is known only while a run goes on."""
    seconds_left: float | None
    workers: int | None
    job_id: str | None
    """The id of the last run's job, if it was submitted."""
    error: str | None
    """Why the last run did not finish."""
    worker_seconds: float
    runs: list[Run]
    versions: dict[str, str]
    revisions: dict[str, str]
    reused: list[dict[str, Json]]


class Store:
    """Reads one store's chunks, with its metadata as it was when the store was opened."""

    def __init__(self, location: Location, metadata: Metadata) -> None:
        self.location = location
        self.metadata = metadata
        self.header = Header.of(metadata.attributes())
        self.grid = self.header.grid

    @classmethod
    def find(cls, location: Location) -> "Store | None":
        """The store at a location, or None if there is none."""
        location.require_reachable()
        metadata = Metadata.read(location)
        return Store(location, metadata) if metadata else None

    @classmethod
    def open(cls, address: str | os.PathLike[str]) -> "Store":
        """The store at an address. If there is none, a JobError says what is there."""
        location = Location(address)
        is_file = not location.remote and os.path.isfile(location.address)
        if not is_file and (store := cls.find(location)):
            return store
        if matrix := find_matrix(address):
            first = member_location(location, next(matrix.members()))
            raise JobError(f"{location} is a matrix. Name one of its members, such as {first}")
        if not is_file and SUBGROUP in location.names():
            raise JobError(
                f"{location} is not a store yet: it is being created, or that was "
                "interrupted. Run its job."
            )
        raise JobError(
            f"{location} is not a landscape store. Give the `output` of a job that has run, "
            "which for JOB.toml is runs/JOB.zarr by default."
        )

    @property
    def state(self) -> State:
        return State.of(self.metadata.attributes(SUBGROUP))

    def chunks(self, name: str) -> Chunks:
        """The chunk files of an array, which is taken for float64 if it is not declared yet."""
        document = self.metadata.array(name) or {"data_type": "float64"}
        return Chunks(self.location, name, np.dtype(document["data_type"]))

    def position(self, chunk: int) -> tuple[int, ...]:
        """A chunk's index along each axis, from its number."""
        return divmod(chunk, self.grid.chunk_counts[1])[: len(self.grid.axes)]

    def read_chunk(self, name: str, chunk: int) -> StoredArray | None:
        """One chunk of an array over the grid, flat, or None if it is missing or damaged."""
        return self.chunks(name).read(self.position(chunk), self.grid.chunk_size)

    def mask(self, chunk: int) -> Mask:
        """Which cells of a chunk are marked as measured."""
        found = self.read_chunk(MASK, chunk)
        return np.zeros(self.grid.chunk_size, dtype=bool) if found is None else found

    def is_sound(self, names: Sequence[str], chunk: int) -> bool:
        """Whether this chunk of each named array passes its checksum, as any spectrum must."""
        if not all(self.chunks(name).is_sound((0,)) for name in self.spectral):
            return False
        return all(self.chunks(name).is_sound(self.position(chunk)) for name in names)

    @property
    def spectral(self) -> list[str]:
        """The arrays over the dimension `eigenvalue`, which belong to a grid's only point."""
        if self.grid.axes:
            return []
        arrays = {name: self.metadata.array(name) or {} for name in self.metadata.nodes}
        return [
            name for name, array in arrays.items() if array.get("dimension_names") == [SPECTRUM]
        ]

    def measured(self, chunk: int) -> tuple[Mask, list[Floats]] | None:
        """A chunk's mask and each metric's values, or None if it holds nothing sound."""
        mask = self.read_chunk(MASK, chunk)  # First, since a live writer writes it last.
        if mask is None:
            return None
        read = [self.read_chunk(metric, chunk) for metric in self.header.metrics]
        values = [found for found in read if found is not None]
        return (mask, values) if len(values) == len(read) else None

    def attachment(self, name: str) -> StoredArray | None:
        """A two-dimensional array of the subgroup, or None if it is absent or damaged."""
        if (document := self.metadata.array(f"{SUBGROUP}/{name}")) is None:
            return None
        chunks = self.chunks(f"{SUBGROUP}/{name}")
        rows, length = document["shape"]
        step = document["chunk_grid"]["configuration"]["chunk_shape"][1]
        array = scratch_array((rows, length), chunks.dtype)
        for row in range(rows):
            for number, start in enumerate(range(0, length, step)):
                if (part := chunks.read((row, number), step)) is None:
                    return None
                array[row, start : start + step] = part[: length - start]
        return array

    def is_finished(self, evaluated: int) -> bool:
        """Whether this many measured points fill the grid, or are those of its estimate."""
        estimate = self.state.estimate
        if self.state.estimate_pending:
            return False
        return evaluated == self.grid.size or bool(estimate and estimate["evaluated"] == evaluated)

    def satisfies(self, tolerance: float | None, evaluated: int | None = None) -> bool:
        """Whether a job with this tolerance has nothing left to do."""
        evaluated = self.sound_count() if evaluated is None else evaluated
        if not self.is_finished(evaluated):
            return False
        if tolerance is None:
            return evaluated == self.grid.size
        return bool(self.state.estimate and self.state.estimate["tolerance"] <= tolerance)

    @cached_property
    def counts(self) -> Integers:
        """For each chunk, how many points were measured when this was first read. Damage has 0."""
        marked = (int(np.count_nonzero(self.mask(chunk))) for chunk in self.grid.chunks)
        metrics = self.header.metrics
        return np.array([n and n * self.is_sound(metrics, chunk) for chunk, n in enumerate(marked)])

    @property
    def public_name(self) -> str:
        """Its URL, or its name and that of any matrix around it. It shows no folder of a user's."""
        if self.location.remote:
            return self.location.address
        path = PurePath(self.location.address)
        return f"{path.parent.name}/{path.name}" if find_matrix(path.parent) else path.name

    def sound_count(self) -> int:
        """The points that are marked as measured, and whose values are not damaged."""
        return int(self.counts.sum())

    def _only_point(self) -> dict[str, float | None] | None:
        """The metrics of a job with no grid, once measured. One that is not finite is None."""
        stored = None if self.grid.axes else self.measured(0)
        if stored is None:
            return None
        mask, arrays = stored
        if not mask[0]:
            return None
        values = (float(array[0]) if np.isfinite(array[0]) else None for array in arrays)
        return dict(zip(self.header.metrics, values, strict=True))

    @property
    def has_curvature(self) -> bool:
        return "curvature" in self.header.fingerprints

    def passes(self, evaluated: int) -> float:
        """What this many measured points and the subsets have cost, in passes over all the data."""
        taken = sum(
            min(each["points"], evaluated) * each["share_saved"] for each in self.state.reused
        )
        on_subsets = passes_on_subsets(self.location, len(self.header.metrics))
        return round(float(max(evaluated - taken, 0)) + on_subsets, 2)

    def status(self) -> Status:
        holder = lease.holder(self.location)
        writer = str(holder) if holder and holder.is_active else None
        evaluated = sum(int(np.count_nonzero(self.mask(chunk))) for chunk in self.grid.chunks)
        unfinished: Literal["running", "interrupted"] = "running" if writer else "interrupted"
        runs = runs_of(self.location)
        last = runs[-1] if runs else Run("", "", ended="")
        current = last if writer and last.ended is None else None
        was_killed = not writer and last.ended is None and not self.is_finished(evaluated)
        return Status(
            points=self.grid.size,
            evaluated=evaluated,
            passes=None if self.has_curvature else self.passes(evaluated),
            state="complete" if self.is_finished(evaluated) else unfinished,
            shape=[axis.points for axis in self.grid.axes],
            metrics=self.header.metrics,
            writer=writer,
            plans=self.state.plans,
            tf32_errors=self.state.tf32_errors or {},
            estimate=self.state.estimate,
            facts=self.header.space.facts,
            values=self._only_point(),
            rate=current.rate if current else None,
            seconds_left=current.seconds_left if current else None,
            workers=current.workers if current else None,
            job_id=last.job_id,
            error=_KILLED if was_killed else last.error,
            worker_seconds=round(sum(run.worker_seconds for run in runs), 3),
            runs=runs,
            versions=self.header.versions,
            revisions=self.header.revisions,
            reused=self.state.reused,
        )


def stores_of(matrix: MatrixRecord, location: Location) -> Iterator[tuple[Labels, Store | None]]:
    """Each member's labels and store, even if it is outdated. One that has not begun has None."""
    absent = set(matrix.absent)
    for labels in matrix.members():
        is_absent = member_name(labels) in absent
        yield labels, None if is_absent else Store.find(member_location(location, labels))
