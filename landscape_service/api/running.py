"""Running and resuming job files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from landscape_service.console.signals import interruptible
from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.job.fetching import inputs_of
from landscape_service.job.file import JobFile, Kind, job_file, read_job, with_changes
from landscape_service.job.matrix import Matrix, matrix_of
from landscape_service.job.schema import SweepJob
from landscape_service.store.location import Location
from landscape_service.store.matrix import find_matrix, require_matrix_place
from landscape_service.store.older import older_stores
from landscape_service.store.ownership import require_ours
from landscape_service.store.store import Store
from landscape_service.workers.launch import Launcher, launcher

if TYPE_CHECKING:
    import xarray as xr

    from landscape_service.job.loading import LoadedJob, UserObjects
    from landscape_service.sweeps.matrix import Live

Place = str | os.PathLike[str]


def run(
    job: Place,
    *,
    output: Place | None = None,
    workers: int | None = None,
    address: str | None = None,
    inline: bool = False,
    settings: Mapping[str, Json] | None = None,
    overwrite: bool = False,
    reuse: Place | None = None,
) -> "xr.Dataset":
    """Run a job file, or continue it if its store exists, and return the result.

    `settings` changes keys of the file, as in `{"grid.x.points": 101}`. Workers run on the Ray
    cluster at `address`, else on the one this process has joined, else on an embedded one.
    `reuse` names an older store, from which a new one takes all that it can.
    """
    from landscape_service.store.reading import open_landscape

    file = read_job(job, SweepJob, changes(settings or {}, output, workers))
    return open_landscape(run_file(file, address, inline, overwrite, reuse=reuse).address)


def changes(
    settings: Mapping[str, Json], output: Place | None, workers: int | None
) -> dict[str, Json]:
    """The changes to a job's keys: `settings`, and `output` and `workers` where they are given."""
    flags = {"output": output, "execution.workers": workers}
    return {**settings, **{key: value for key, value in flags.items() if value is not None}}


@contextmanager
def _workers(
    file: JobFile[Kind], address: str | None, inline: bool, is_live: bool
) -> Iterator[Launcher]:
    """Start what runs the job's workers, and enter the job's workspace."""
    folder = None if is_live else file.folder
    with launcher(file.job.execution.plain(), address, inline, folder) as workers:
        # Imported here, so that torch loads while the cluster starts.
        from landscape_service.job.loading import workspace

        with workspace(folder):
            yield workers


@contextmanager
def loaded_with_workers(
    file: JobFile[Kind],
    address: str | None,
    inline: bool,
    live: "UserObjects | None" = None,
    needs_values: bool = True,
) -> Iterator[tuple["LoadedJob[Kind]", Launcher]]:
    """Load a job and start its launcher. Faults in the job's files are found before Ray starts."""
    with (
        interruptible(),
        inputs_of(file) as inputs,
        _workers(file, address, inline, bool(live)) as workers,
    ):
        from landscape_service.job.loading import load

        with load(file, inputs, live, needs_values) as loaded:
            yield loaded, workers


def run_matrix(
    matrix: Matrix,
    address: str | None,
    inline: bool,
    overwrite: bool,
    live: "Live | None" = None,
    has_output: bool = True,
    reuse: Place | None = None,
) -> Location:
    """Run or continue every member of a matrix, and return where it is stored."""
    location = Location(matrix.file.output())
    older = older_stores(reuse, location)
    require_matrix_place(location)
    location.require_writable()
    matrix.require_inputs()
    with interruptible(), _workers(matrix.file, address, inline, bool(live)) as workers:
        from landscape_service.sweeps.matrix import MatrixRun

        MatrixRun(matrix, workers, overwrite, live, has_output, older).run()
    return location


def run_file(
    file: JobFile[SweepJob],
    address: str | None,
    inline: bool,
    overwrite: bool,
    live: "UserObjects | None" = None,
    has_output: bool = True,
    reuse: Place | None = None,
) -> Location:
    """Run or continue a sweep or a matrix, and return where it is stored."""
    if file.matrix:
        return run_matrix(matrix_of(file), address, inline, overwrite, reuse=reuse)
    location = Location(file.output())
    older = older_stores(reuse, location)
    require_ours(location)
    location.require_writable()
    store = None if overwrite else Store.find(location)
    is_finished = False
    if store and not address and store.satisfies(file.job.grid.tolerance):
        # One point is measured again, which takes less than starting Ray.
        is_finished = inline = True
    with loaded_with_workers(file, address, inline, live) as (loaded, workers):
        from landscape_service.sweeps.run import run_sweep
        from landscape_service.sweeps.sweep import Precedents, Sweep

        if is_finished and workers.execution.gpus_per_worker:  # It may have moved to a laptop.
            workers = replace(workers, execution=replace(workers.execution, gpus_per_worker=None))
        sweep = Sweep.reusing(loaded, store, older, has_output)
        run_sweep(sweep, location, sweep.client(workers), overwrite, Precedents())
    return location


def recorded_job(
    path: Place, folder: Place | None, settings: Mapping[str, Json]
) -> JobFile[SweepJob]:
    """The job that last ran on a store, with that store as its output."""
    location = Location(path)
    if matrix := find_matrix(path):
        document = matrix.job
        recorded_folder = matrix.job_folder
    else:
        store = Store.open(path)
        document = store.state.job or store.header.job
        recorded_folder = store.state.job_folder
    if document is None:
        raise JobError(
            f"{location} was made by sweep(), from live objects. Call sweep() again to resume it."
        )
    home = Path(folder or recorded_folder or "").expanduser()
    if not (folder or home.is_absolute()) or not home.is_dir():
        raise JobError(
            f"The job's folder {home} is not there. Name it with --job-dir, or, for a submitted "
            "job, submit it again."
        )
    document = with_changes(document, {**settings, "output": location.address})
    return job_file(document, SweepJob, f"the job in {location}", home.resolve(), "job")
