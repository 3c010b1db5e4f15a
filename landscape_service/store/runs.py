"""A record of each run on a store: when, on what, at what cost, and how it ended."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from landscape_service.store.location import Guard, Location
from landscape_service.store.metadata import SUBGROUP

_FOLDER = f"{SUBGROUP}/runs"


@dataclass(frozen=True)
class Run:
    """One run. Its driver rewrites the record every few seconds, so a kill leaves a recent one."""

    started: str
    """In ISO 8601, as are the other times."""
    updated: str
    ended: str | None = None
    error: str | None = None
    """Why it failed or stopped."""
    worker_seconds: float = 0.0
    """The time that all its workers spent on its requests."""
    hardware: list[str] = field(default_factory=list)
    workers: int = 0
    rate: float | None = None
    """Points a second, lately."""
    seconds_left: float | None = None
    """At that rate. With a tolerance, it is for the current `stage` alone."""
    stage: str = ""
    job_id: str | None = None
    """The id of a submitted job, for `ray job`."""
    commit: str | None = None
    """Of the job's folder."""

    def write(self, location: Location, number: int, guard: Guard) -> None:
        location.write(f"{_FOLDER}/{number:06d}", json.dumps(asdict(self)).encode(), guard)


def next_number(location: Location) -> int:
    """The number of the run that comes after the recorded ones."""
    return 1 + max((int(name) for name in location.names(_FOLDER) if name.isdigit()), default=0)


def runs_of(location: Location) -> list[Run]:
    """The recorded runs, in order. A damaged record is left out."""
    runs = []
    for name in filter(str.isdigit, location.names(_FOLDER)):
        with suppress(ValueError, TypeError):
            facts = json.loads(location.read(f"{_FOLDER}/{name}") or b"")
            runs.append(
                Run(**{key: facts[key] for key in facts if key in Run.__dataclass_fields__})
            )
    return runs
