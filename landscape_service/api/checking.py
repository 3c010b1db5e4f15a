"""`check`, for a job file or a matrix."""

import time
from dataclasses import dataclass

from landscape_service.api.running import loaded_with_workers
from landscape_service.job.file import JobFile
from landscape_service.job.matrix import matrix_of
from landscape_service.job.schema import SweepJob
from landscape_service.store.location import Location
from landscape_service.store.matrix import described, require_matrix_place
from landscape_service.store.store import Store
from landscape_service.store.writable import require_ours
from landscape_service.sweeps.footprint import (
    Footprint,
)
from landscape_service.sweeps.forecast import Forecast, forecast


@dataclass(frozen=True)
class Members:
    size: int
    left: int
    first: str


def first_member(file: JobFile[SweepJob]) -> tuple[JobFile[SweepJob], Members | None]:
    """Of a matrix, the first that is not complete stands for the others."""
    if not file.matrix:
        return file, None
    require_matrix_place(Location(file.output()))
    (matrix := matrix_of(file)).require_inputs()

    def is_left(member: JobFile[SweepJob]) -> bool:
        store = Store.find(Location(member.output()))
        return not (store and store.satisfies(member.job.grid.tolerance))

    left = [member for member in matrix.members() if is_left(member[1])]
    labels, first = left[0] if left else next(matrix.members())
    return first, Members(matrix.size, len(left), described(labels))


def check_file(file: JobFile[SweepJob], address: str | None) -> Forecast | Footprint:
    started = time.perf_counter()
    require_ours(location := Location(file.output()))
    store = Store.find(location)
    with loaded_with_workers(file, address, not address, needs_values=False) as (loaded, launcher):
        return forecast(loaded, launcher, store, not address, started)
