"""Gets the workers onto one plan, and verifies it on all the data at the verification point."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import NamedTuple, TypeVar

import numpy as np

from landscape_service.console.progress import announced
from landscape_service.core.aliases import Json
from landscape_service.core.grid import Floats, Grid, Integers, nodes_with
from landscape_service.core.tally import Tally
from landscape_service.evaluate.feed import batch_count
from landscape_service.evaluate.plan import Plan, PlanChoice
from landscape_service.evaluate.tf32 import SHARE_OF_LOSS
from landscape_service.evaluate.verify import OFF_CENTRE
from landscape_service.job.secrets import shareable
from landscape_service.objective.subsets import Subsets
from landscape_service.sweeps import on_worker
from landscape_service.sweeps.task import ANY_HARDWARE, SweepTask, WorkerSetup
from landscape_service.sweeps.worker_setup import prepare
from landscape_service.workers.backlog import Tile
from landscape_service.workers.client import Client
from landscape_service.workers.pool import Request, request
from landscape_service.workers.scheduler import Computation, Setup, WorkersDied
from landscape_service.workers.tiling import Speed
from landscape_service.workers.worker import Worker

_VERIFICATION_NODES = 17  # Along an axis. Any run measures a level this coarse.
_VERIFICATION_ATTEMPTS = 3

Result = TypeVar("Result")
PlanRecords = dict[str, Json]
"""For each kind of hardware, its plan as a store keeps it."""
TileFunction = Callable[[Worker, Integers, range | None], Result]
"""What a worker runs for a tile's cells and its range of batches."""
PartFunction = Callable[[Worker, Subsets, int, Integers, range | None], Tally]
"""The same on one part of the data, given by its subsets and its number."""


class VerificationPoint(NamedTuple):
    cell: int
    tally: Tally
    """By the reference."""


class SweepCoordinator:
    """Makes the computations of one sweep, so that every worker joins it on a verified plan.

    Get one from `planned`.
    """

    first_worker: WorkerSetup
    """What the worker that planned found. The others must agree with it."""
    verification_point: VerificationPoint
    """Set by `verify`."""

    def __init__(self, client: Client, task: SweepTask, points: int, points_each: int) -> None:
        self.client, self.task = client, task
        self.points = points
        """Those that are still to be measured."""
        self._points_each = points_each
        self._prepare = client.bound(prepare, task)
        self._fatal: dict[int, str] = {}
        self.verified: dict[str, PlanChoice] = {}
        """The plans that agreed with the reference on all the data, by hardware."""
        self.tf32_errors: dict[str, float] = {}
        """The largest relative error of TF32 in each column, if any value is made with it."""

    @classmethod
    def planned(
        cls,
        client: Client,
        task: SweepTask,
        points: int,
        earlier: PlanRecords,
        workers: int | None = None,
        is_dry: bool = False,
    ) -> "SweepCoordinator":
        """Lets one worker choose a plan for its share of `points`, or adopt an `earlier` one.

        A dry run asks no autoscaler for the nodes that those points would need.
        """
        points_each = math.ceil(points / (workers or client.scheduler.workers))
        coordinator = cls(client, task, 0 if is_dry else points, points_each)
        try:
            coordinator._plan(_usable_plans(earlier, task) if points else {})
        except WorkersDied:  # Planning visits the corners, and one of them may be fatal.
            coordinator._points_each = 0
            coordinator._plan({})
        return coordinator

    def _plan(self, known: Mapping[str, PlanChoice]) -> None:
        """Sets up the first worker."""
        work = request(self._prepare, None, known, self._points_each, False)
        with announced("Choosing the fastest path"):
            setup = self.client.once(Computation(lambda _: work))
        assert isinstance(setup, WorkerSetup), "the first worker has none to disagree with"
        self.first_worker = setup

    def _computation(
        self,
        request_for: Callable[[Tile], Request[Result]],
        known: Mapping[str, PlanChoice],
        points: int,
        speed_of: Callable[[WorkerSetup], Speed] = lambda setup: setup.speed,
    ) -> Computation[Result]:
        """A computation whose workers first take a `known` plan, or else plan for `points`."""
        objective = self.client.objective
        setup = Setup(
            lambda: request(self._prepare, self.first_worker, dict(known), points, True), speed_of
        )
        return Computation(
            request_for,
            setup,
            batch_count(objective.splits) if objective.is_divisible else 1,
            fatal=self._fatal,
            describe=self.task.grid.describe,
        )

    def verify(self, cell: int | None = None) -> Tally:
        """Compares the plan with the reference on all the data, and returns the reference's tally.

        That happens at `cell`, or else at the first verification cell that workers survive.
        """
        grid, centre = self.task.grid, self.task.subspace.space.centre
        candidates = verification_cells(grid, centre) if cell is None else [cell]
        choice = self.first_worker.choice
        computation = self._computation(_for_tiles(on_worker.verify), {ANY_HARDWARE: choice}, 0)
        computation.points_to_follow = self.points
        for candidate in itertools.islice(candidates, _VERIFICATION_ATTEMPTS):
            with announced("Verifying the path on all the data"):
                results = list(self.client.scheduler.run(computation, [np.array([candidate])], 1))
            if not results:
                continue
            ((_, verification),) = results
            agreed, *others = verification.choices.values()
            if not others:  # Otherwise workers dropped different rungs, and each plans for itself.
                is_unchanged = agreed.plan == choice.plan
                self._take_note(self.first_worker.hardware, choice if is_unchanged else agreed)
            self.verification_point = VerificationPoint(candidate, verification.tally)
            return verification.tally
        raise computation.give_up()

    def _take_note(self, hardware: str, choice: PlanChoice) -> None:
        """Records a verified plan, unless this hardware has one."""
        self.verified.setdefault(hardware, choice)
        self.allow_for(choice.tf32_errors)

    @property
    def hardware(self) -> list[str]:
        """The kinds of hardware that have taken part."""
        return sorted({self.first_worker.hardware, *self.verified})

    def allow_for(self, tf32_errors: Mapping[str, float]) -> None:
        """Raises each column's known error of TF32 to at least these."""
        for column, error in tf32_errors.items():
            self.tf32_errors[column] = max(error, self.tf32_errors.get(column, 0.0))

    @property
    def rounding(self) -> Floats:
        """How far two right evaluations may differ, in each column."""
        least = SHARE_OF_LOSS if self.tf32_errors else 0.0
        errors = [self.tf32_errors.get(column, 0.0) for column in self.client.objective.columns]
        return np.maximum(errors, max(least, self.first_worker.tolerance))

    def computation(
        self,
        request_for: Callable[[Tile], Request[Result]],
        adjusted: Callable[[Speed], Speed] = lambda speed: speed,
    ) -> Computation[Result]:
        """A computation on the verified plan. `adjusted` gives its speed from a plain point's.

        A worker on other hardware, or after a failed verification, plans and verifies by itself.
        """

        def speed_of(setup: WorkerSetup) -> Speed:
            self._take_note(setup.hardware, setup.choice)
            return adjusted(setup.speed)

        return self._computation(request_for, self.verified, self._points_each, speed_of)

    def measuring(self) -> Computation[Tally]:
        """The computation of every metric at points of the grid."""
        return self.computation(_for_tiles(on_worker.evaluate))

    def measure_at(self, point: Floats, where: str) -> Tally:
        """Measures a point that need not be on the grid. `where` names it for an error."""
        return self.client.once(
            self.computation(
                lambda tile: request(on_worker.evaluate_at, point, where, tile.batches)
            )
        )

    def on_parts(self, subsets: Subsets, function: PartFunction) -> list[Computation[Tally]]:
        """A computation for each part of the data, which is what one subset adds to the last."""
        bound = self.client.bound(function, subsets)

        def on_part(index: int) -> Computation[Tally]:
            computation = self.computation(
                lambda tile: request(bound, index, tile.cells, tile.batches),
                lambda speed: speed.on_share_of_data(subsets.costs[index]),
            )
            computation.batches = batch_count(subsets.parts[index]) if subsets.is_additive else 1
            return computation

        return list(map(on_part, range(len(subsets))))

    def once(self, work: Request[Result]) -> Result:
        """Runs a request, whose arguments may be large, on a worker that holds the task."""
        packed = self.client.for_any_worker(work)
        computation = self._computation(lambda _: packed, {}, 0)
        computation.batches = 1
        return self.client.once(computation)

    def plan_records(self) -> PlanRecords:
        """The verified plans, as a store keeps them."""
        return {
            name: {
                "path": str(choice.plan),
                "reason": shareable(choice.reason),  # It may quote an exception.
                "plan": asdict(choice.plan),
            }
            for name, choice in self.verified.items()
        }


def _for_tiles(function: TileFunction[Result]) -> Callable[[Tile], Request[Result]]:
    return lambda tile: request(function, tile.cells, tile.batches)


def _usable_plans(records: PlanRecords, task: SweepTask) -> dict[str, PlanChoice]:
    """The recorded plans that this release understands, and that this task's arithmetic allows."""
    usable = {}
    for hardware, record in records.items():
        if record["plan"].keys() != vars(Plan()).keys():  # A release with other rungs wrote it.
            continue
        plan = Plan(**record["plan"])
        if plan != Plan() and task.arithmetic.allows(plan):
            reason = "chosen earlier on like hardware, and checked again"
            usable[hardware] = PlanChoice(plan, reason, math.nan)
    return usable


def verification_cells(grid: Grid, centre: list[float]) -> Iterator[int]:
    """Yields the cells of a coarse level, with the best verification point first."""
    cells = grid.cells(*np.ix_(*nodes_with(grid.shape, _VERIFICATION_NODES))).ravel()
    ranks = unfitness_for_verifying(grid, centre, cells)
    yield from cells[np.argsort(ranks, kind="stable")].tolist()


def unfitness_for_verifying(grid: Grid, centre: list[float], cells: Integers) -> Floats:
    """Scores cells as verification points. The best lie a little off the middle, and on no axis."""
    spans = np.maximum(np.array(grid.shape) - 1, 1)
    places = np.stack(grid.indices(cells), axis=1) / spans
    distances = np.abs(places - OFF_CENTRE).sum(1)
    steps = np.array([axis.step for axis in grid.axes])
    axes_met = (np.abs(grid.coordinates(cells) - centre) <= steps / 4).sum(1)
    return np.asarray(distances + 2 * axes_met)
