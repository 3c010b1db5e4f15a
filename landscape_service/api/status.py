"""How far a store or a matrix has come."""

import os
from dataclasses import asdict, dataclass
from typing import Any

from landscape_service.store.location import Location
from landscape_service.store.matrix import Labels, find_matrix, member_name
from landscape_service.store.store import Status, Store, stores_of


@dataclass(frozen=True)
class MatrixStatus:
    members: list[tuple[Labels, Status | None]]
    """One that has not begun, or is outdated, has no status."""
    outdated: frozenset[str]
    failed: frozenset[str]

    def _member(self, labels: Labels, status: Status | None) -> dict[str, Any]:
        found = {"labels": labels, **(asdict(status) if status else {"state": "not begun"})}
        if member_name(labels) in self.outdated:
            return found | {"state": "outdated"}
        is_stopped = found["state"] in ("not begun", "interrupted")
        return (
            found | {"state": "failed"}
            if is_stopped and member_name(labels) in self.failed
            else found
        )

    @property
    def complete(self) -> int:
        return sum(bool(status and status.state == "complete") for _, status in self.members)

    def as_json(self) -> dict[str, Any]:
        begun = [status for _, status in self.members if status]
        costs = [status.passes for status in begun if status.passes is not None]
        unfinished = "running" if any(status.writer for status in begun) else "interrupted"
        return {
            "state": "complete" if self.complete == len(self.members) else unfinished,
            "points": len(self.members) * (begun[0].points if begun else 0),
            "evaluated": sum(status.evaluated for status in begun),
            "passes": sum(costs) if len(costs) == len(begun) else None,
            "members": [self._member(labels, status) for labels, status in self.members],
        }


def status_of(path: str | os.PathLike[str]) -> Status | MatrixStatus:
    if not (matrix := find_matrix(path)):
        return Store.open(path).status()
    stores = stores_of(matrix, Location(path))
    members = [(labels, store.status() if store else None) for labels, store in stores]
    return MatrixStatus(members, frozenset(matrix.outdated), frozenset(matrix.failed))
