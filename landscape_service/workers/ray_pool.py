"""An elastic pool of Ray actors."""

import itertools
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import ray
from ray.exceptions import RayError

from landscape_service.core.errors import LandscapeError, RunError
from landscape_service.core.grid import Integers
from landscape_service.sweeps.pool import Done, Event, Lost
from landscape_service.sweeps.worker import WrongWorker
from landscape_service.workers import resources
from landscape_service.workers.actor import Actor, Settings
from landscape_service.workers.transfer import Shipment

_SURVEY_SECONDS = 1.0
_REPORT_SECONDS = 20.0
_STARTUP_SECONDS = 1800.0
_WORK_PER_NEW_NODE_SECONDS = 600.0
_MOST_FAILED_STARTS = 6

log = logging.getLogger(__name__)
_RemoteActor: Any = ray.remote(max_restarts=0)(Actor)

Stage = Literal["greet", "load", "tune", "evaluate", "barred"]


@dataclass
class _Member:
    handle: Any
    stage: Stage = "greet"
    since: float = field(default_factory=time.monotonic)
    calls: deque[Any] = field(default_factory=deque)

    def call(self, stage: Stage, *args: Any) -> None:
        self.stage, self.since = stage, time.monotonic()
        self.calls.append(self.handle.call.remote(stage, *args))


class RayPool:
    def __init__(
        self,
        shipment: Shipment,
        shape: resources.Shape,
        settings: Settings,
        workers: int | None,
        points: int,
        plans: Mapping[str, Any],
    ) -> None:
        """With no number of `workers`, there are as many as the cluster has room for."""
        self._shipment, self._shape, self._settings = shipment, shape, settings
        self._asked, self._points, self._plans = workers, points, plans
        self._members: dict[int, _Member] = {}
        self._numbers = itertools.count()
        self._useful, self._work = points, 0.0
        self._surveyed, self._room, self._most_room = -math.inf, 0, 0
        self._reported = time.monotonic()
        self._failed_starts = self._deaths_in_planning = 0

    def submit(self, worker: int, tile: Integers) -> None:
        self._members[worker].call("evaluate", tile)

    def expect(self, most_workers: int, seconds_of_work: float) -> None:
        self._useful, self._work = most_workers, seconds_of_work

    def dismiss(self, worker: int) -> None:
        ray.kill(self._members.pop(worker).handle)

    def close(self) -> None:
        for worker in list(self._members):
            self.dismiss(worker)

    def poll(self, timeout: float) -> list[Event]:
        self._staff()
        self._report_waiting()
        owners = {m.calls[0]: number for number, m in self._members.items() if m.calls}
        if not owners:
            time.sleep(timeout)
            return []
        finished, _ = ray.wait(list(owners), timeout=timeout)
        if finished and len(owners) > 1:
            finished, _ = ray.wait(list(owners), num_returns=len(owners), timeout=0)
        events = (self._receive(owners[call]) for call in finished)
        return [event for event in events if event]

    def _staff(self) -> None:
        now = time.monotonic()
        if now - self._surveyed > _SURVEY_SECONDS:
            self._surveyed = now
            self._room, self._most_room = (
                resources.room(self._shape),
                resources.most_room(self._shape),
            )
            for number, member in list(self._members.items()):
                if member.stage in ("load", "tune") and now - member.since > _STARTUP_SECONDS:
                    self._lose(number, "it stopped answering")
        # An actor that waits for a place is how the autoscaler is asked for a node.
        worth_adding = min(self._most_room, int(self._work / _WORK_PER_NEW_NODE_SECONDS))
        wanted = min(self._asked or max(self._room, worth_adding, 1), self._useful)
        waiting = [number for number, member in self._members.items() if member.stage == "greet"]
        for number in waiting[::-1][: max(0, len(self._members) - wanted)]:
            self.dismiss(number)
        barred = sum(member.stage == "barred" for member in self._members.values())
        for _ in range(max(wanted, barred + 1) - len(self._members)):
            handle = _RemoteActor.options(
                num_cpus=self._shape.cpus, num_gpus=self._shape.gpus
            ).remote()
            member = self._members[next(self._numbers)] = _Member(handle)
            member.call("greet")

    def _report_waiting(self) -> None:
        if time.monotonic() - self._reported < _REPORT_SECONDS:
            return
        self._reported = time.monotonic()
        stages = Counter(member.stage for member in self._members.values())
        if stages["greet"]:
            log.info(
                "Waiting for the cluster to place %d worker(s) of %s each.",
                stages["greet"],
                self._shape,
            )
        elif not stages["evaluate"]:
            log.info(
                "Waiting for %d worker(s) to load the model and choose a plan.", stages.total()
            )

    def _receive(self, number: int) -> Event | None:
        member = self._members[number]
        try:
            result = ray.get(member.calls.popleft())
        except RayError as error:
            return self._lose(number, _cause(error))
        if isinstance(result, WrongWorker):
            self._bar(member, result)
        elif isinstance(result, LandscapeError):
            raise result
        elif member.stage == "greet":
            member.call("load", self._shipment, self._settings)
        elif member.stage == "load":
            if self._settings.wants_gpu and result != "cuda":
                log.warning(
                    "A worker was given a GPU that its torch cannot use. It runs on the CPU."
                )
            # Planning visits the corners, so a fatal point there would let no worker start.
            share = (
                math.ceil(self._points / len(self._members)) if self._deaths_in_planning < 3 else 0
            )
            member.call("tune", number, share, self._plans)
        elif member.stage == "tune":
            member.stage, self._failed_starts = "evaluate", 0
            return result  # type: ignore[no-any-return]
        else:
            return Done(number, *result)
        return None

    def _bar(self, member: _Member, error: WrongWorker) -> None:
        """It stays, idle, so that no other actor is put in its place."""
        member.stage = "barred"
        barred = sum(other.stage == "barred" for other in self._members.values())
        in_use = any(other.stage == "evaluate" for other in self._members.values())
        if not in_use and barred >= min(max(self._room, 1), _MOST_FAILED_STARTS):
            raise error
        log.warning("%s Its results will not be used.", error)

    def _lose(self, number: int, cause: str) -> Lost | None:
        stage = self._members[number].stage
        self.dismiss(number)
        if stage == "evaluate":
            return Lost(number, cause)
        log.warning("A worker died while it started (%s). Starting another.", cause)
        self._deaths_in_planning += stage == "tune"
        self._failed_starts += 1
        if self._failed_starts >= _MOST_FAILED_STARTS + 2 * len(self._members):
            raise RunError(
                f"Workers keep dying as they start: {cause}\nCheck that every node has this "
                "package installed and enough memory."
            )
        return None


def _cause(error: RayError) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1][:200] if lines else ''}"
