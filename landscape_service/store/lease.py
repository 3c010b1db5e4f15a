"""One writer at a time.

Whoever creates the highest-numbered file holds the lease, and rewrites that file as a heartbeat. A
paused driver cannot be stopped from outside, so the holder checks before every write.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass

import psutil

from landscape_service.core.aliases import Json
from landscape_service.core.errors import LandscapeError, RunError
from landscape_service.store.location import Location

FOLDER = "sweep/lease"
HEARTBEAT_SECONDS = 3.0
EXPIRY_SECONDS = 30.0

log = logging.getLogger(__name__)
# The leases that this process has released. An outage may have kept it from removing their files.
_given_up: list[dict[str, Json]] = []


def _machine() -> str:
    """A name shared by processes that can see each other's ids, which containers cannot."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}"


@dataclass(frozen=True)
class LeaseHolder:
    """The process that holds a lease, as the lease's file describes it."""

    number: int
    facts: dict[str, Json]
    heartbeat: float
    """When the file was last written."""

    def __str__(self) -> str:
        return (
            f"process {self.facts.get('pid', '?')} on {self.facts.get('host', 'an unknown host')}"
        )

    @property
    def is_local(self) -> bool:
        return self.facts.get("machine") == _machine()

    @property
    def has_exited(self) -> bool:
        """Whether the holder is known to be gone, which only its own machine can tell."""
        if not self.is_local:
            return False
        if self.facts in _given_up:
            return True
        try:
            process = psutil.Process(self.facts["pid"])
            is_another = abs(process.create_time() - self.facts["started"]) > 2
            return bool(is_another or process.status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True

    @property
    def is_active(self) -> bool:
        """Whether the holder has not exited, and its heartbeat is recent."""
        return not self.has_exited and time.time() - self.heartbeat < EXPIRY_SECONDS


def _key(folder: str, number: int) -> str:
    """The key of the lease file with this number."""
    return f"{folder}/{number:08d}"


def _numbers(location: Location, folder: str) -> list[int]:
    """The numbers of the lease files that exist."""
    return [int(name) for name in location.names(folder) if name.isdigit()]


def holder(location: Location, folder: str = FOLDER) -> LeaseHolder | None:
    """The latest holder of the lease, active or not, or None if there is no lease file."""
    if not (numbers := _numbers(location, folder)):
        return None
    key = _key(folder, max(numbers))
    facts = {}
    with suppress(ValueError):  # The holder may have died between creating and filling it.
        facts = json.loads(location.read(key) or b"")
    return LeaseHolder(max(numbers), facts, location.modified(key) or 0.0)


class Lease:
    """The right to write to a store. Creating one acquires it, or raises RunError."""

    def __init__(self, location: Location, folder: str = FOLDER) -> None:
        self._location = location
        self._folder = folder
        self._released = threading.Event()
        facts = {
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "id": uuid.uuid4().hex,
        }
        self._content = json.dumps(facts).encode()
        while True:
            previous = self._vacated()
            self._number = previous.number + 1 if previous else 1
            self._file = _key(folder, self._number)
            with suppress(FileExistsError):
                location.create(self._file, self._content)
            # Not by the reply: a request that S3 stored, and that was repeated, meets its own file.
            if location.read(self._file) == self._content:
                break
        self._beating = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._beating.start()

    def _vacated(self) -> LeaseHolder | None:
        """Wait until the last holder is known to be gone, and return it. Raise if it is active."""
        first = holder(self._location, self._folder)
        if first is None or first.has_exited:
            return first
        if first.is_local and first.is_active:
            raise self._refusal(first)
        # Clocks differ, so a heartbeat that looks old must also be seen to stand still.
        left = EXPIRY_SECONDS - max(time.time() - first.heartbeat, 0)
        wait = max(left, 2 * HEARTBEAT_SECONDS)
        log.info("Waiting up to %.0f s to see whether %s is still writing.", wait, first)
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 6)
            if (now := holder(self._location, self._folder)) is None:
                return None
            if now != first:
                raise self._refusal(now)
        return first

    def _refusal(self, other: LeaseHolder) -> RunError:
        return RunError(
            f"{self._location} is being written by {other}, which holds its lease. Wait for that "
            "run to end, stop it, or choose another output."
        )

    def check(self) -> None:
        """Raise if another driver has taken the lease."""
        is_newest = max(_numbers(self._location, self._folder), default=0) == self._number
        if not is_newest or self._location.read(self._file) != self._content:
            raise RunError(f"Another driver has taken over {self._location}, so this one stops.")

    def _beat(self) -> None:
        """Rewrite the lease's file at intervals, until the lease is released."""
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(LandscapeError, OSError):  # The next write reports it.
                self._location.write(self._file, self._content, self.check)

    def release(self) -> None:
        """Stop the heartbeat, and remove the lease's files unless it has been taken over."""
        self._released.set()
        self._beating.join()
        _given_up.append(json.loads(self._content))
        with suppress(LandscapeError):  # It then expires.
            self.check()
            for number in _numbers(self._location, self._folder):
                self._location.remove(_key(self._folder, number))
