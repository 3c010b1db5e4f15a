"""coefficients[N, K] -> values[N, columns], on the fastest path that is right."""

import math
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.autotune import choose, reason
from landscape_service.evaluate.feed import placed
from landscape_service.evaluate.path import EagerPath, Path
from landscape_service.evaluate.plan import Choice, Plan
from landscape_service.evaluate.replica import Replica, replica_of
from landscape_service.evaluate.timing import Trials
from landscape_service.objective.memory import free_memory
from landscape_service.objective.objective import Objective


class PointError(Exception):
    """The reference failed at the point with this index. The cause is the user's exception."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.index = index


class Evaluator:
    """Build one with `evaluator_of`. It runs the reference until it is tuned."""

    def __init__(self, replica: Replica, probes: Floats, memory_share: float) -> None:
        # A third each for the data, for cached values, and for activations.
        budget = int(free_memory(replica.device) * memory_share / 3)
        self._replica = replica
        self._objective = placed(replica.objective, replica.device, budget)
        self._trials = Trials(replica, self._objective, replica.rows(probes), budget)
        self._reference = EagerPath(replica, self._objective, Plan())
        self._path: Path = self._reference
        self.choice = Choice(Plan(), "planning was skipped", math.nan)

    def tune(self, points: int, known: Plan | None = None) -> None:
        """Prepare for `points` points, with a plan known from like hardware if it still holds."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about paths that may not be used.
            if known and known != Plan():
                with suppress(Exception):
                    return self.adopt(known, "chosen earlier on like hardware, and checked again")
            try:
                self.choice, self._path = choose(self._trials, points)
            except Exception as error:
                # A fault of the user's code comes up again in the sweep, with its point.
                self.choice = Choice(Plan(), f"planning stopped at {reason(error)}", math.nan)

    def adopt(self, plan: Plan, why: str = "asked for", whole_batch: bool = True) -> None:
        """Use this plan, or raise if it does not agree with the reference."""
        cost = self._trials.cost(plan)
        self._path = self._trials.confirmed(plan, whole_batch)
        self.choice = Choice(plan, why, cost)

    def _shrink(self) -> bool:
        plan: Plan | None = self.choice.plan
        self._path, self.choice = self._reference, replace(self.choice, plan=Plan())
        while plan and (plan := plan.halved(self._trials.batch_size)):
            with suppress(Exception):
                # The whole batch may be what does not fit, so part of it must do as proof.
                self.adopt(plan, "a larger plan ran out of memory", whole_batch=False)
                return True
        return False

    def __call__(self, coefficients: Floats) -> Floats:
        rows = self._replica.rows(coefficients)
        values = torch.empty(
            (len(rows), len(self._objective.columns)), dtype=torch.float64, device=rows.device
        )
        done = 0
        while done < len(rows):
            span = slice(done, done + self.choice.plan.points)
            try:
                values[span] = self._path(rows[span])[0]
            except torch.OutOfMemoryError as error:
                traceback.clear_frames(error.__traceback__)  # They hold the activations.
                if self._shrink():
                    continue
                raise PointError(done) from error
            except Exception as error:
                if self.choice.plan == Plan():
                    raise PointError(done) from error
                self._by_reference(rows, values, span)
            done = span.stop
        return values.cpu().numpy()

    def _by_reference(self, rows: Tensor, values: Tensor, span: slice) -> None:
        for index in range(len(rows))[span]:
            try:
                values[index] = self._reference(rows[index : index + 1])[0][0]
            except Exception as error:
                raise PointError(index) from error


@contextmanager
def evaluator_of(
    objective: Objective,
    subspace: Subspace,
    device: torch.device,
    probes: Floats | None = None,
    memory_share: float = 1.0,
) -> Iterator[Evaluator]:
    """`probes` are the points at which fast paths are checked: see `probe_points`."""
    points = np.array([subspace.space.centre]) if probes is None else probes
    with replica_of(objective, subspace, device) as replica:
        yield Evaluator(replica, subspace.coefficients(points), memory_share)
