"""Times and checks plans on the start of a job's own data."""

import time
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from landscape_service.evaluate.build import build
from landscape_service.evaluate.path import Path
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.verify import Witness
from landscape_service.objective import tree
from landscape_service.objective.objective import Objective

_TRIAL_SECONDS = 0.03


def sample_count(objective: Objective) -> int:
    return sum(tree.rows(batch) for batches in objective.splits.values() for batch in batches)


class Trials:
    def __init__(self, replica: Replica, objective: Objective, probes: Tensor, budget: int) -> None:
        """`probes` are an off-centre point and the corners; `budget` is for cached values."""
        self.replica, self.objective = replica, objective
        self._probes, self._budget = probes, budget
        self.batch_size = max(tree.rows(batches[0]) for batches in objective.splits.values())
        self._total = sample_count(objective)
        self._witnesses: dict[tuple[int, int], Witness] = {}
        self._last_built: dict[tuple[Plan, int], Path] = {}

    @cached_property
    def _moving_seconds(self) -> float:
        return self._time(lambda: self.replica.move_to(self._probes[0]))

    @cached_property
    def baseline(self) -> tuple[int, float]:
        """How many samples of each split make a trial, and the reference's time on them."""
        count = 1
        while True:
            data = self.objective.first_samples(count)
            complete = sample_count(data) == self._total
            try:
                seconds = self._time_call(build(self.replica, data, Plan(), 0), 1)
            except Exception:
                # Not every model or loss takes part of a batch.
                if count >= self.batch_size:
                    raise
                count = min(count * 8, self.batch_size)
                continue
            if complete or seconds - self._moving_seconds >= _TRIAL_SECONDS:
                return count, seconds
            count *= 8 if seconds < _TRIAL_SECONDS / 4 else 2

    def data(self, plan: Plan | None = None) -> Objective:
        """Enough for a fair timing, and for the plan to split a batch at least once."""
        samples = plan.samples if plan and plan.samples else 0
        return self.objective.first_samples(max(self.baseline[0], 2 * samples))

    def reference_cost(self) -> float:
        return self._extrapolated(self.baseline[1], self.data(), Plan())

    def cost(self, plan: Plan) -> float:
        """The estimated seconds per point on all the data."""
        data = self.data(plan)
        return self._extrapolated(self._time_call(self._build(data, plan), plan.points), data, plan)

    def confirmed(self, plan: Plan, whole_batch: bool = True) -> Path:
        """The plan's path over all the data. Raises unless it agrees with the reference."""
        if plan != Plan():
            data = self.data(plan)
            self._witness(data, len(self._probes)).confirm(self._build(data, plan), plan.points)
            # Part of a batch may lack the sample through which the others are coupled.
            batches = self.objective.first_batches()
            if whole_batch and plan.samples and sample_count(batches) > sample_count(data):
                self._witness(batches, 1).confirm(self._build(batches, plan), plan.points)
        return self._build(self.objective, plan)

    def _witness(self, data: Objective, probes: int) -> Witness:
        key = sample_count(data), probes
        if key not in self._witnesses:
            self._witnesses[key] = Witness(self.replica, data, self._probes[:probes])
        return self._witnesses[key]

    def _build(self, data: Objective, plan: Plan) -> Path:
        key = plan, (count := sample_count(data))
        if key not in self._last_built:
            self._last_built.clear()
            budget = self._budget * count / self._total
            self._last_built[key] = build(self.replica, data, plan, budget)
        return self._last_built[key]

    def _extrapolated(self, seconds: float, data: Objective, plan: Plan) -> float:
        once = min(self._moving_seconds / plan.points, seconds / 2)
        return once + (seconds - once) * self._total / sample_count(data)

    def _time_call(self, path: Path, points: int) -> float:
        rows = self._probes[:1].repeat(points, 1)
        return self._time(lambda: path(rows)) / points

    def _time(self, call: Callable[[], object]) -> float:
        """The best of two to five runs, since the first pays for warming up."""
        times: list[float] = []
        while len(times) < 2 or (len(times) < 5 and sum(times[1:]) < _TRIAL_SECONDS):
            start = time.perf_counter()
            call()
            if self.replica.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)
