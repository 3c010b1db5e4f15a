"""How far a store or a matrix has come."""

import os
from dataclasses import asdict, dataclass

from landscape_service.core.aliases import Json
from landscape_service.store.location import Location
from landscape_service.store.matrix import Labels, find_matrix, member_name
from landscape_service.store.store import Status, Store, stores_of


@dataclass(frozen=True)
class MatrixStatus:
    """The status of each member of a matrix, and the names of the outdated and failed ones."""

    members: list[tuple[Labels, Status | None]]
    """A member that has not begun, or is outdated, has no status."""
    outdated: frozenset[str]
    failed: frozenset[str]

    def _member(self, labels: Labels, status: Status | None) -> dict[str, Json]:
        """One member as JSON, whose state also tells whether it is outdated or has failed."""
        member: dict[str, Json] = {"labels": labels}
        member |= asdict(status) if status else {"state": "not begun"}
        name = member_name(labels)
        if name in self.outdated:
            member["state"] = "outdated"
        elif name in self.failed and member["state"] in ("not begun", "interrupted"):
            member["state"] = "failed"
        return member

    @property
    def complete(self) -> int:
        """The number of members that are complete."""
        return sum(1 for _, status in self.members if status and status.state == "complete")

    def as_json(self) -> dict[str, Json]:
        """The totals and every member, as `status --json` prints them."""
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
