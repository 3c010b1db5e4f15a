"""An elastic pool of Ray actors. One that waits for a place is how an autoscaler is asked."""

import itertools
import logging
import math
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakKeyDictionary

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from landscape_service.console.units import duration
from landscape_service.core.errors import JobError, RunError
from landscape_service.workers import resources
from landscape_service.workers.actor import Actor, ActorSettings, Failure
from landscape_service.workers.liveness import is_running
from landscape_service.workers.pool import Done, Event, Lost, Ready, Request
from landscape_service.workers.shared_actors import ActorHandle, ObjectRef, SharedActors
from landscape_service.workers.transfer import SentObjective, pack, put

PATIENCE_SECONDS = 30.0
_SURVEY_SECONDS = 1.0
_REPORT_SECONDS = 20.0
_USUAL_NODE_START_SECONDS = 120.0
_MOST_WAITING = 32
_MOST_FAILED_STARTS = 6

log = logging.getLogger(__name__)
_RemoteActor: ActorHandle = ray.remote(max_restarts=0)(Actor)
_is_running = ray.remote(num_cpus=0, max_retries=0)(is_running)

Stage = Literal["greet", "load", "run", "barred"]


@dataclass
class _ActorRecord:
    """What the driver knows of one actor."""

    handle: ActorHandle
    needs_a_node: bool
    stage: Stage = "greet"
    created: float = field(default_factory=time.monotonic)
    calls: deque[ObjectRef] = field(default_factory=deque)
    place: tuple[str, int] = ("", 0)
    """Its node and its process."""
    silence: float = 0.0
    """Seconds at work since its last sign of life."""
    inquiry: ObjectRef | None = None
    """The pending answer to whether its process still runs."""

    def call(self, stage: Stage, *args: object) -> None:
        """Queues the actor's method for this stage."""
        self.stage = stage
        self.calls.append(self.handle.call.remote(stage, *args))


class RayPool:
    """A pool of Ray actors that follows the cluster as nodes come and go."""

    def __init__(
        self,
        objective: SentObjective,
        shape: resources.WorkerShape,
        settings: ActorSettings,
        workers: int | None,
        node_timeout: float,
        shared_actors: SharedActors,
    ) -> None:
        """With no number of `workers`, there are as many as there is room and work for."""
        self._objective, self._shape, self._settings = objective, shape, settings
        self._asked, self._node_timeout, self._shared_actors = workers, node_timeout, shared_actors
        self._actors: dict[int, _ActorRecord] = {}
        self._numbers = itertools.count()
        self._sent: WeakKeyDictionary[object, ObjectRef] = WeakKeyDictionary()
        self._useful, self._work, self._room = 1, 0.0, 0
        self._surveyed = self._reported = -math.inf
        self._has_worked = False
        self._node_start = _USUAL_NODE_START_SECONDS
        self._failed_starts = 0

    @property
    def starting(self) -> int:
        stages = Counter(actor.stage for actor in self._actors.values())
        free = max(0, self._room - (stages.total() - stages["greet"]))
        return stages["load"] + min(stages["greet"], free)

    def submit(self, worker: int, work: Request[object]) -> None:
        if work.function not in self._sent:
            self._sent[work.function] = put(pack(work.function))
        self._actors[worker].call("run", self._sent[work.function], *work.arguments)

    def expect(self, most_workers: int, seconds_of_work: float) -> None:
        self._useful, self._work = most_workers, seconds_of_work

    def dismiss(self, worker: int, keep_place: bool = False) -> None:
        if keep_place:
            self._actors[worker].stage = "barred"
            return
        actor, shared_actors = self._actors.pop(worker), self._shared_actors
        if (
            actor.stage == "run"
            and not actor.calls
            and (shared_actors.waiting or shared_actors.running > 1)
        ):
            shared_actors.spare.append((actor.handle, actor.place))
        else:
            ray.kill(actor.handle)

    def close(self) -> None:
        for worker in list(self._actors):
            self.dismiss(worker)

    def poll(self, timeout: float) -> list[Event]:
        if self._shared_actors.stop.is_set():
            raise KeyboardInterrupt
        lost = self._survey() if time.monotonic() - self._surveyed > _SURVEY_SECONDS else []
        self._staff()
        owners = {m.calls[0]: number for number, m in self._actors.items() if m.calls}
        if not owners:
            time.sleep(timeout)
        finished, _ = ray.wait(list(owners), timeout=timeout)
        if finished and len(owners) > 1:
            finished, _ = ray.wait(list(owners), num_returns=len(owners), timeout=0)
        events = [*lost, *(self._receive(owners[call]) for call in finished)]
        return [event for event in events if event]

    def _survey(self) -> list[Lost | None]:
        """Counts the places on the cluster, and gives up any actor that is frozen."""
        self._surveyed = time.monotonic()
        self._room = resources.room(self._shape)
        self._shared_actors.places = max(1, min(self._asked or self._room, self._room))
        self._wait_for_nodes()
        frozen = [number for number, actor in self._actors.items() if _is_frozen(actor)]
        return [self._lose(number, "it stopped answering") for number in frozen]

    def _staff(self) -> None:
        """Starts or dismisses actors, until there are as many as the work is worth."""
        # A node is worth asking for if it would work for twice as long as it takes to start.
        shared_actors = self._shared_actors
        work = self._work * (shared_actors.running + shared_actors.waiting)
        worth_having = min(int(work / (2 * self._node_start)), self._room + _MOST_WAITING)
        wanted = min(
            (self._asked or max(self._room, worth_having)) // shared_actors.running, self._useful
        )
        barred = sum(actor.stage == "barred" for actor in self._actors.values())
        wanted = max(wanted, barred + 1)
        waiting = [number for number, actor in self._actors.items() if actor.stage == "greet"]
        for number in waiting[::-1][
            : max(0, len(self._actors) - wanted) + len(shared_actors.spare)
        ]:
            self.dismiss(number)
        for _ in range(wanted - len(self._actors)):
            self._actors[next(self._numbers)] = self._recruit()

    def _recruit(self) -> _ActorRecord:
        """Takes an actor that another job has left, or else asks Ray for a new one."""
        try:
            handle, place = self._shared_actors.spare.pop()
        except IndexError:
            options = _RemoteActor.options(num_cpus=self._shape.cpus, num_gpus=self._shape.gpus)
            actor = _ActorRecord(options.remote(), len(self._actors) >= self._room)
            actor.call("greet")
        else:
            actor = _ActorRecord(handle, False, place=place)
            actor.call("load", self._objective, self._settings)
        return actor

    def _wait_for_nodes(self) -> None:
        """Logs what is being waited for, and raises after `node_timeout` with no fitting node.

        Ray does not tell whether an autoscaler will ever add one.
        """
        now, stages = time.monotonic(), Counter(m.stage for m in self._actors.values())
        has_room = bool(stages["run"]) or self._room > stages["barred"]
        left = self._node_timeout - self._shared_actors.seconds_without_room(has_room)
        if left <= 0:
            raise (RunError if self._has_worked else JobError)(
                f"Each worker needs {self._shape}, and no such node came within "
                f"{duration(self._node_timeout)}. The most on any node is "
                f"{resources.largest('GPU'):g} GPU and {resources.largest('CPU'):g} CPU. Add a "
                "node, or check the autoscaler. Or change execution.gpus_per_worker, "
                "cpus_per_worker or node_timeout."
            )
        if stages["run"] or now - self._reported < _REPORT_SECONDS:
            return
        if not has_room:
            log.info("Waiting up to %s for a node with %s.", duration(math.ceil(left)), self._shape)
        elif stages["load"] and self._reported > 0:
            log.info("Waiting for %d worker(s) to load the model.", stages["load"])
        elif self._reported > 0:
            log.info("Waiting for the cluster to free %s for a worker.", self._shape)
        self._reported = now

    def _receive(self, number: int) -> Event | None:
        """Takes an actor's oldest result, and moves a starting actor on to its next stage."""
        actor = self._actors[number]
        actor.silence = 0.0
        try:
            result = ray.get(actor.calls.popleft())
        except RayError as error:
            return self._lose(number, _cause(error))
        if isinstance(result, Failure):
            if result.is_device_fault:
                return self._lose(number, str(result.error))
            raise result.error
        if actor.stage == "greet":
            node, process = result
            actor.place = node, process
            actor.call("load", self._objective, self._settings)
            return None
        if actor.stage == "load":
            if actor.needs_a_node and not self._has_worked:
                self._node_start = time.monotonic() - actor.created
            actor.stage = "run"
            self._failed_starts = 0
            self._has_worked = True
            return Ready(number)
        value, seconds, warnings = result
        for warning in warnings:
            log.warning("%s", warning)
        return Done(number, value, seconds)

    def _lose(self, number: int, cause: str) -> Lost | None:
        """Kills an actor that has failed. Returns an event if the scheduler was using it."""
        actor = self._actors.pop(number)
        ray.kill(actor.handle)
        if actor.stage == "run":
            return Lost(number, cause)
        log.warning("A worker died while it started (%s). Starting another.", cause)
        self._failed_starts += 1
        if self._failed_starts >= _MOST_FAILED_STARTS + 2 * min(len(self._actors), self._room):
            raise RunError(
                f"Workers keep dying as they start: {cause}\nCheck that every node has this "
                "package installed and enough memory."
            )
        return None


def _is_frozen(actor: _ActorRecord) -> bool:
    """Whether an actor has long shown no sign of life. A quiet one's node is asked about it."""
    if not actor.calls or actor.stage == "greet":
        return False
    actor.silence += _SURVEY_SECONDS  # Not by the clock: the driver itself may have been paused.
    if actor.inquiry and ray.wait([actor.inquiry], timeout=0)[0]:
        inquiry, actor.inquiry = actor.inquiry, None
        with suppress(RayError):
            if ray.get(inquiry):
                actor.silence = 0.0
    if not actor.inquiry and actor.silence > PATIENCE_SECONDS / 4:
        node, process = actor.place
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        actor.inquiry = _is_running.options(scheduling_strategy=there).remote(process)
    return actor.silence > PATIENCE_SECONDS


def _cause(error: RayError) -> str:
    """Shortens one of Ray's errors to a line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1][:200] if lines else ''}"
