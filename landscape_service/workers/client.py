"""The driver's hold on its workers. Whatever runs the model goes through here."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from landscape_service.alignment.alignment import Alignment, align
from landscape_service.console.progress import announced
from landscape_service.core.errors import as_job_error
from landscape_service.core.space import describe_alignment
from landscape_service.evaluate.reference import measure
from landscape_service.objective.objective import ModelConventions, Objective
from landscape_service.workers.backlog import Tile
from landscape_service.workers.pool import Pool
from landscape_service.workers.scheduler import Call, Computation, Scheduler
from landscape_service.workers.worker import Worker

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Client:
    """Workers start when they are first needed, so that a bad input is reported before."""

    def __init__(
        self,
        objective: Objective,
        start: Callable[[Objective], Pool],
        retries: int,
        most_workers: int,
        may_grow: bool,
    ) -> None:
        self._given, self._start, self.retries = objective, start, retries
        self._most_workers, self._may_grow = most_workers, may_grow
        self._pool: Pool | None = None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        # Its last computation leads back here, and that cycle would keep the model in memory.
        vars(self).pop("scheduler", None)
        if self._pool:
            self._pool.close()

    def start(self) -> Pool:
        self._pool = self._pool or self._start(self._given)
        return self._pool

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.start(), self.retries, self._most_workers)

    @cached_property
    def objective(self) -> Objective:
        """With all that trying the model shows."""
        with announced("Starting the workers and trying the model"):
            inferred: ModelConventions = self.once(Computation(lambda _: (_infer,)))
        for note in inferred.notes:
            log.info("%s", note)
        return replace(self._given, tried=inferred)

    @property
    def has_one_worker(self) -> bool:
        """And no autoscaler to ask for more."""
        return self.scheduler.workers == 1 and not self._may_grow

    def try_the_model(self) -> ModelConventions:
        return self.objective.inferred

    def bound(self, function: Callable[..., Result], *args: Any) -> Callable[..., Result]:
        """`function(worker, *args, ...)`, for any worker, also one that has not tried the model."""
        return partial(_knowing, self.objective.inferred, function, args)

    def once(self, computation: Computation) -> Any:
        """The result for a single point."""
        found = list(self.scheduler.run(computation, [np.zeros(1, dtype=np.int64)], 1))
        if not found:
            raise computation.give_up()
        return found[0][1]

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        bound = self.bound(function, *args)
        result: Result = self.once(Computation(lambda _: (bound,)))
        return result

    def map(
        self, function: Callable[..., Result], arguments: Callable[[int], Call], count: int
    ) -> Iterator[Result]:
        """In order. Each item's arguments are made only when a worker is free for them."""

        inferred = self.objective.inferred

        def call(tile: Tile) -> Call:
            return (partial(_knowing, inferred, function, arguments(int(tile.cells[0]))),)

        computation, following = Computation(call, largest_tile=1), 0
        early: dict[int, Result] = {}
        for cells, result in self.scheduler.run(computation, [np.arange(count)], count):
            early[int(cells[0])] = result
            while following in early:
                yield early.pop(following)
                following += 1
        if computation.fatal:
            raise computation.give_up()

    def measure(
        self, state: Callable[[int], Mapping[str, Tensor]], count: int
    ) -> Iterable[dict[str, float]]:
        """Every metric for each of some checkpoints."""
        return self.map(_measure, lambda index: (state(index),), count)

    def recomputed_statistics(self) -> list[str]:
        return self.call(_recomputed_statistics)

    def align(self, state: Mapping[str, Tensor], moving: Sequence[str], name: str) -> Alignment:
        """To the model's own weights."""
        found = self.call(_align, state, moving)
        log.info("%s", describe_alignment(found.facts(name)))
        return found


def _align(worker: Worker, state: Mapping[str, Tensor], moving: Sequence[str]) -> Alignment:
    return align(worker.replica, state, moving)


def _recomputed_statistics(worker: Worker) -> list[str]:
    worker.replica.load()
    return worker.replica.recomputed_statistics


def _infer(worker: Worker) -> ModelConventions:
    return worker.replica.infer()


def _knowing(
    inferred: ModelConventions,
    function: Callable[..., Any],
    bound: Call,
    worker: Worker,
    *args: Any,
) -> Any:
    worker.replica.use(inferred)
    return function(worker, *bound, *args)


def _measure(worker: Worker, state: Mapping[str, Tensor]) -> dict[str, float]:
    with as_job_error("Evaluating a checkpoint"):
        return measure(worker.replica, worker.replica.known(state))
