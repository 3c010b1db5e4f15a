"""Keeps a matrix's record true while it runs, so that no reader sees members of two jobs."""

import threading
import time
from dataclasses import replace

from landscape_service.store.location import Location
from landscape_service.store.matrix import Labels, MatrixRecord, find_matrix, member_name

_SECONDS_BETWEEN_WRITES = 10


class MatrixManifest:
    """Tracks which members are outdated or have failed, and writes the matrix's record.

    A job that no member can run does not replace the recorded one.
    """

    def __init__(self, record: MatrixRecord, root: Location, overwrite: bool) -> None:
        self._record, self._root, self._lock = record, root, threading.RLock()
        if not (earlier := find_matrix(root.address)):
            record.write(root)
        self.begun = set(root.names()).intersection(record.current())
        current = earlier.current() if earlier and not overwrite else ()
        self._outdated = self.begun.difference(current)
        if overwrite:
            self._superseded = set(self._outdated)
        else:
            self._superseded = self._outdated.intersection(earlier.superseded if earlier else ())
        self._errors = dict.fromkeys(earlier.failed, "") | dict(earlier.errors) if earlier else {}
        self._has_member, self._written = False, 0.0

    def may_replace(self, labels: Labels) -> bool:
        """Whether an interrupted `--overwrite` had yet to replace this member."""
        return member_name(labels) in self._superseded

    def admit(self, labels: Labels) -> None:
        """Records that a member's store belongs to this job."""
        with self._lock:
            is_news = (name := member_name(labels)) in self._outdated
            self._outdated.discard(name)
            self._superseded.discard(name)
            self._errors.pop(name, None)
            is_first, self._has_member = not self._has_member, True
            if is_first or (is_news and time.monotonic() > self._written + _SECONDS_BETWEEN_WRITES):
                self.write()

    def note_failure(self, labels: Labels, reason: str) -> None:
        with self._lock:
            self._errors[member_name(labels)] = reason

    def exclude(self, labels: Labels) -> None:
        """Records that a member's store belongs to another job."""
        with self._lock:
            self._outdated.add(member_name(labels))
            self.write()

    def write(self, with_members: bool = False) -> None:
        """Writes the record, once some member has been admitted."""
        with self._lock:
            if self._has_member:
                record = replace(
                    self._record,
                    outdated=sorted(self._outdated),
                    superseded=sorted(self._superseded),
                    failed=sorted(self._errors),
                    errors=dict(self._errors),
                )
                record.write(self._root, with_members)
                self._written = time.monotonic()
