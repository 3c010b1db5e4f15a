"""How far a store or a matrix has come."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from landscape_service.core.aliases import Json
from landscape_service.store.location import Location
from landscape_service.store.matrix import Labels, find_matrix, member_name
from landscape_service.store.store import Status, Store, stores_of


@dataclass(frozen=True)
class MatrixStatus:
    """The status of each member of a matrix, and which are outdated or have failed."""

    members: list[tuple[Labels, Status | None]]
    """A member that has not begun has no status."""
    outdated: frozenset[str]
    errors: Mapping[str, str]
    """Why each failed member's last run failed, by its name."""

    def _member(self, labels: Labels, status: Status | None) -> dict[str, Json]:
        """One member as JSON, whose state also tells whether it is outdated or has failed."""
        member: dict[str, Json] = {"labels": labels}
        member |= asdict(status) if status else {"state": "not begun"}
        name = member_name(labels)
        if name in self.outdated:
            member["state"] = "outdated"
        elif name in self.errors and member["state"] in ("not begun", "interrupted"):
            member["state"] = "failed"
        if member["state"] in ("outdated", "failed"):
            member["error"] = self.errors.get(name) or member.get("error")
        return member

    @property
    def _current(self) -> list[Status]:
        """The members that have begun, and are not outdated."""
        return [s for labels, s in self.members if s and member_name(labels) not in self.outdated]

    @property
    def complete(self) -> int:
        """The number of members that are complete."""
        return sum(status.state == "complete" for status in self._current)

    def as_json(self) -> dict[str, Json]:
        """The totals and every member, as `status --json` prints them."""
        begun = self._current
        costs = [status.passes for status in begun if status.passes is not None]
        unfinished = "running" if any(status.writer for status in begun) else "interrupted"
        points = len(self.members) * (begun[0].points if begun else 0)
        evaluated = sum(status.evaluated for status in begun)
        rate = sum(status.rate or 0 for status in begun)
        is_exact = not any(
            status.estimate or (status.runs and status.runs[-1].stage) for status in begun
        )
        by_time = sorted(
            (run for status in begun for run in status.runs), key=lambda run: run.updated
        )
        return {
            "state": "complete" if self.complete == len(self.members) else unfinished,
            "points": points,
            "evaluated": evaluated,
            "rate": rate or None,
            "seconds_left": round((points - evaluated) / rate) if rate and is_exact else None,
            "workers": sum(status.workers or 0 for status in begun) or None,
            "job_id": by_time[-1].job_id if by_time else None,
            "worker_seconds": round(sum(status.worker_seconds for status in begun), 3),
            "passes": sum(costs) if len(costs) == len(begun) else None,
            "members": [self._member(labels, status) for labels, status in self.members],
        }


def status_of(path: str | os.PathLike[str]) -> Status | MatrixStatus:
    if not (matrix := find_matrix(path)):
        return Store.open(path).status()
    stores = stores_of(matrix, Location(path))
    absent = set(matrix.absent)
    members = [
        (labels, store.status() if store else None)
        for labels, store in stores
        if member_name(labels) not in absent
    ]
    errors = dict.fromkeys(matrix.failed, "") | dict(matrix.errors)
    return MatrixStatus(members, frozenset(matrix.outdated), errors)
