"""`check`, for a job file or a matrix."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from landscape_service.api.running import loaded_with_workers
from landscape_service.job.file import JobFile
from landscape_service.job.matrix import matrix_of
from landscape_service.job.schema import SweepJob
from landscape_service.store.location import Location
from landscape_service.store.matrix import described, require_matrix_place
from landscape_service.store.ownership import require_ours
from landscape_service.store.store import Store
from landscape_service.sweeps.footprint import Footprint
from landscape_service.sweeps.forecast import Forecast, forecast


@dataclass(frozen=True)
class MatrixSummary:
    """How many members a matrix has, how many are left to do, and which one is checked."""

    size: int
    left: int
    first: str


def first_member(file: JobFile[SweepJob]) -> tuple[JobFile[SweepJob], MatrixSummary | None]:
    """The job to check, and a summary if it is a matrix.

    Of a matrix, the first member that is not complete stands for the others.
    """
    if not file.matrix:
        return file, None
    require_matrix_place(Location(file.output()))
    matrix = matrix_of(file)
    matrix.require_inputs()

    def is_left(member: JobFile[SweepJob]) -> bool:
        store = Store.find(Location(member.output()))
        return not (store and store.satisfies(member.job.grid.tolerance))

    left = [(labels, member) for labels, member in matrix.members() if is_left(member)]
    labels, first = left[0] if left else next(matrix.members())
    return first, MatrixSummary(matrix.size, len(left), described(labels))


def check_file(
    file: JobFile[SweepJob], address: str | None, older: Sequence[Store] = ()
) -> Forecast | Footprint:
    """Forecast a job's time and memory, or only its memory if the model is on the meta device."""
    started = time.perf_counter()
    location = Location(file.output())
    require_ours(location)
    store = Store.find(location)
    inline = not address
    with loaded_with_workers(file, address, inline, needs_values=False) as (loaded, launcher):
        return forecast(loaded, launcher, store, older, inline, started)
