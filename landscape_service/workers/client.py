"""The driver's hold on its workers. Whatever runs the model goes through here."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Concatenate, TypeVar

import numpy as np
from torch import Tensor

from landscape_service.console.progress import announced
from landscape_service.core.errors import as_job_error
from landscape_service.evaluate.reference import measure
from landscape_service.objective.objective import ModelConventions, Objective
from landscape_service.workers.backlog import Tile
from landscape_service.workers.pool import Parameters, Pool, Request, request
from landscape_service.workers.scheduler import Computation, Scheduler
from landscape_service.workers.worker import Worker

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Large = TypeVar("Large")


class Client:
    """Runs functions on workers. They start only when needed, so a bad input is reported first."""

    def __init__(
        self,
        objective: Objective,
        start_pool: Callable[[Objective], Pool],
        retries: int,
        most_workers: int,
        may_grow: bool,
    ) -> None:
        self._objective, self._start_pool = objective, start_pool
        self.retries = retries
        self._most_workers, self._may_grow = most_workers, may_grow
        self._pool: Pool | None = None
        self._scheduler: Scheduler | None = None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        # Its last computation leads back here, and that cycle would keep the model in memory.
        self._scheduler = None
        if self._pool:
            self._pool.close()

    def start(self) -> None:
        """Starts the workers, unless they have been started."""
        if self._pool is None:
            self._pool = self._start_pool(self._objective)
            self._scheduler = Scheduler(self._pool, self.retries, self._most_workers)

    def try_the_model(self) -> ModelConventions:
        """Lets a worker find how the model is called and its metrics combine. It does so once."""
        if self._objective.tried is None:
            with announced("Starting the workers and trying the model"):
                self.start()
                conventions = self.once(Computation(lambda _: request(_infer)))
            for note in conventions.notes:
                log.info("%s", note)
            self._objective = replace(self._objective, tried=conventions)
        return self._objective.inferred

    @property
    def objective(self) -> Objective:
        """The job's objective. Its metrics are known once `try_the_model` has run."""
        return self._objective

    @property
    def scheduler(self) -> Scheduler:
        assert self._scheduler, "the workers have not been started"
        return self._scheduler

    @property
    def worker_seconds(self) -> float:
        """The time that the workers have spent on this client's requests."""
        return self._scheduler.worker_seconds if self._scheduler else 0.0

    @property
    def has_one_worker(self) -> bool:
        """Whether there is one worker, and no autoscaler to ask for more."""
        return self.scheduler.workers == 1 and not self._may_grow

    def bound(
        self, function: Callable[Concatenate[Worker, Large, Parameters], Result], large: Large
    ) -> Callable[Concatenate[Worker, Parameters], Result]:
        """Binds a function's first argument, so that many requests send it only once.

        The result also tells each worker the model's conventions, which it may not have tried.
        """
        return partial(_run_informed, self.try_the_model(), function, large)

    def once(self, computation: Computation[Result]) -> Result:
        """Runs a computation for a single point, and returns its result."""
        results = list(self.scheduler.run(computation, [np.zeros(1, dtype=np.int64)], 1))
        if not results:
            raise computation.give_up()
        ((_, result),) = results
        return result

    def call(
        self,
        function: Callable[Concatenate[Worker, Parameters], Result],
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> Result:
        """Runs `function(worker, *arguments)` on any one worker."""
        work = self.for_any_worker(request(function, *arguments, **keywords))
        return self.once(Computation(lambda _: work))

    def for_any_worker(self, work: Request[Result]) -> Request[Result]:
        """The same request, for a worker that has had no setup. Its arguments may be large."""
        return Request(self.bound(_run_request, work), ())

    def map(self, request_for: Callable[[int], Request[Result]], count: int) -> Iterator[Result]:
        """Runs `count` requests, and yields their results in order.

        Each request is made only when a worker is free for it.
        """

        def for_tile(tile: Tile) -> Request[Result]:
            return self.for_any_worker(request_for(int(tile.cells[0])))

        self.try_the_model()
        computation = Computation(for_tile, largest_tile=1)
        early: dict[int, Result] = {}
        next_index = 0
        for cells, result in self.scheduler.run(computation, [np.arange(count)], count):
            early[int(cells[0])] = result
            while next_index in early:
                yield early.pop(next_index)
                next_index += 1
        if computation.fatal:
            raise computation.give_up()

    def measure(
        self, state: Callable[[int], Mapping[str, Tensor]], count: int
    ) -> Iterator[dict[str, float]]:
        """Yields every metric for each of `count` checkpoints."""
        return self.map(lambda index: request(_measure, state(index)), count)


def _infer(worker: Worker) -> ModelConventions:
    return worker.replica.infer()


def _run_informed(
    conventions: ModelConventions,
    function: Callable[..., Result],
    large: object,
    worker: Worker,
    *arguments: object,
) -> Result:
    """Gives the worker the model's conventions, and then runs a bound function."""
    worker.replica.use(conventions)
    return function(worker, large, *arguments)


def _run_request(worker: Worker, work: Request[Result]) -> Result:
    return work(worker)


def _measure(worker: Worker, state: Mapping[str, Tensor]) -> dict[str, float]:
    with as_job_error("Evaluating a checkpoint"):
        return measure(worker.replica, worker.replica.known(state))
