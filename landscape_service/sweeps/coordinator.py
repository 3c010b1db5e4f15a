"""Gets the workers onto one plan, and verifies it on all the data at the verification point."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from landscape_service.console.progress import announced
from landscape_service.core.grid import Floats, Grid, Integers, nodes_with
from landscape_service.core.tally import Tally
from landscape_service.evaluate.feed import batch_count
from landscape_service.evaluate.plan import Plan, PlanChoice
from landscape_service.evaluate.tf32 import SHARE_OF_LOSS
from landscape_service.evaluate.verify import OFF_CENTRE
from landscape_service.objective.subsets import Subsets
from landscape_service.sweeps import task as on_worker
from landscape_service.sweeps.task import ANY_HARDWARE, SweepTask, WorkerSetup
from landscape_service.workers.client import Client
from landscape_service.workers.scheduler import Computation, WorkersDied
from landscape_service.workers.tiling import Speed

_VERIFICATION_NODES = 17
_VERIFICATION_ATTEMPTS = 3


class SweepCoordinator:
    def __init__(
        self,
        client: Client,
        task: SweepTask,
        points: int,
        earlier: Mapping[str, Any],
        workers: int | None = None,
        is_dry: bool = False,
    ) -> None:
        """One worker plans for a share of `points`. `earlier` are a store's plans, by hardware.

        A dry run asks no autoscaler for the nodes that those points would need.
        """
        self.client, self.task, self.points = client, task, 0 if is_dry else points
        self._prepare = client.bound(on_worker.prepare, task)
        self._share = math.ceil(points / (workers or client.scheduler.workers))
        self._fatal: dict[int, str] = {}
        self.verified: dict[str, PlanChoice] = {}
        """The plans that agreed with the reference on all the data, by hardware."""
        self.tf32_errors: dict[str, float] = {}
        """The largest relative error of TF32 in each column, if any value is made with it."""
        why = "chosen earlier on like hardware, and checked again"
        known = {
            name: PlanChoice(plan, why, math.nan)
            for name, record in earlier.items()
            # A release with other fast paths chooses afresh.
            if points
            and record["plan"].keys() == vars(Plan()).keys()
            and (plan := Plan(**record["plan"])) != Plan()
            and task.arithmetic.allows(plan)
        }
        try:
            self.first = self._plan(known)
        except WorkersDied:  # Planning visits the corners, and one of them may be fatal.
            self._share = 0
            self.first = self._plan({})

    def _plan(self, known: Mapping[str, PlanChoice]) -> WorkerSetup:
        call = self._prepare, None, known, self._share, False
        with announced("Choosing the fastest path"):
            prepared: WorkerSetup = self.client.once(Computation(lambda _: call))
        return prepared

    def _computation(
        self, function: Callable[..., Any], known: Mapping[str, PlanChoice], points: int
    ) -> Computation:
        objective = self.client.objective
        return Computation(
            lambda tile: (function, tile.cells, tile.batches),
            lambda: (self._prepare, self.first, dict(known), points, True),
            lambda ready: ready.speed,
            batch_count(objective.splits) if objective.is_divisible else 1,
            fatal=self._fatal,
            describe=self.task.grid.describe,
        )

    def check(self, cell: int | None = None) -> tuple[int, Tally]:
        """The reference's tally at `cell`, or else at the first check cell that workers survive."""
        cells = (
            verification_cells(self.task.grid, self.task.subspace.space.centre)
            if cell is None
            else [cell]
        )
        choice = self.first.choice
        computation = self._computation(on_worker.check, {ANY_HARDWARE: choice}, 0)
        computation.points_to_follow = self.points
        for each in itertools.islice(cells, _VERIFICATION_ATTEMPTS):
            with announced("Verifying the path on all the data"):
                results = list(self.client.scheduler.run(computation, [np.array([each])], 1))
            for _, found in results:
                agreed, *others = found.choices.values()
                if not others:
                    self._take_note(
                        self.first.hardware, choice if agreed.plan == choice.plan else agreed
                    )
                self.checked = each, found.tally
                return self.checked
        raise computation.give_up()

    def _take_note(self, hardware: str, choice: PlanChoice) -> None:
        self.verified.setdefault(hardware, choice)
        self.allow_for(choice.tf32_errors)

    def allow_for(self, tf32_errors: Mapping[str, float]) -> None:
        for column, error in tf32_errors.items():
            self.tf32_errors[column] = max(error, self.tf32_errors.get(column, 0.0))

    @property
    def rounding(self) -> Floats:
        """How far two right evaluations may differ, in each column."""
        least = SHARE_OF_LOSS if self.tf32_errors else 0.0
        errors = [self.tf32_errors.get(column, 0.0) for column in self.client.objective.columns]
        return np.maximum(errors, max(least, self.first.tolerance))

    def computation(self, function: Callable[..., Any] = on_worker.evaluate) -> Computation:
        """A worker on other hardware, or after a failed check, plans and verifies by itself."""
        computation = self._computation(function, self.verified, self._share)
        speed = computation.on_setup

        def on_setup(ready: WorkerSetup) -> Speed:
            self._take_note(ready.hardware, ready.choice)
            return speed(ready)

        computation.on_setup = on_setup
        return computation

    def at(self, point: Floats, where: str) -> Tally:
        """For a point that need not be on the grid."""
        function = self.client.bound(on_worker.evaluate_at, point, where)
        found: Tally = self.client.once(self.computation(function))
        return found

    def on_parts(self, subsets: Subsets, function: Callable[..., Any]) -> list[Computation]:
        """A computation for what each subset adds."""
        bound = self.client.bound(function, subsets)

        def on_part(index: int) -> Computation:
            computation = self.computation()
            whole, cost = computation.on_setup, subsets.costs[index]
            computation.on_setup = lambda ready: whole(ready).on_share_of_data(cost)
            computation.call = lambda tile: (bound, index, tile.cells, tile.batches)
            computation.batches = batch_count(subsets.parts[index]) if subsets.is_additive else 1
            return computation

        return list(map(on_part, range(len(subsets))))

    def once(self, function: Callable[..., Any]) -> Any:
        """`function(worker)`, on one that holds the task."""
        computation = self._computation(function, {}, 0)
        computation.call, computation.batches = lambda _: (function,), 1
        return self.client.once(computation)

    def records(self) -> dict[str, Any]:
        """The plans as a store keeps them."""
        return {
            name: {"path": str(choice.plan), "reason": choice.reason, "plan": asdict(choice.plan)}
            for name, choice in self.verified.items()
        }


def verification_cells(grid: Grid, centre: list[float]) -> Iterator[int]:
    """Cells of a coarse level, which any run measures, best first for a verification point."""
    cells = grid.cells(*np.ix_(*nodes_with(grid.shape, _VERIFICATION_NODES))).ravel()
    ranks = unfitness_for_verifying(grid, centre, cells)
    yield from cells[np.argsort(ranks, kind="stable")].tolist()


def unfitness_for_verifying(grid: Grid, centre: list[float], cells: Integers) -> Any:
    """A verification point lies a little off the middle, and where every direction counts."""
    spans = np.maximum(np.array(grid.shape) - 1, 1)
    distance = np.abs(np.stack(grid.indices(cells), axis=1) / spans - OFF_CENTRE).sum(1)
    steps = np.array([axis.step for axis in grid.axes])
    return distance + 2 * (np.abs(grid.coordinates(cells) - centre) <= steps / 4).sum(1)
