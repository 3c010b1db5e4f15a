"""Builds the path for each plan, times it on the start of the job's own data, and verifies it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.cuda_graph import CudaGraphPath
from landscape_service.evaluate.eager import EagerPath
from landscape_service.evaluate.feed import Splits, first_samples
from landscape_service.evaluate.numerics import rounding
from landscape_service.evaluate.path import EvaluationPath, ReferencePath
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.standing import StandingWeights
from landscape_service.evaluate.tracer.compiler import Compiler
from landscape_service.evaluate.tracer.traced import TracedPath
from landscape_service.evaluate.verify import Expectation
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch

_TRIAL_SECONDS = 0.03
_TRIAL_SHARE = 0.0004  # Of the run, where that is less.
_CALL_SHARE = 0.02
_CORNER_SHARE = 0.01
_CORNER_SECONDS = 0.05, 2.0
_FEWEST_SAMPLES = 2
_FORMS_SAMPLED = 256
_SIZES_SAMPLED = 4096
_ON_ALL_DATA = 4  # Among many more samples, the worst rounding is that much worse.


def sample_count(splits: Splits) -> int:
    return sum(tree.rows(batch) for batches in splits.values() for batch in batches)


class Candidates:
    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        probes: Tensor,
        part: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        """`probes` are an off-centre point and the corners. `part` stands in for the data."""
        self.replica, self.subspace = replica, subspace
        self._batches = part or replica.objective.splits
        self.splits = replica.fed(part) if part else replica.splits
        self._probes, self._budget = probes, replica.budget()
        self.reference = ReferencePath(replica, subspace, self.splits)
        self.batch_size = max(tree.rows(batches[0]) for batches in self.splits.values())
        self.tolerance = rounding(
            replica.objective.half_weights or replica.objective.precision,
            next(iter(subspace.stacks.values()))[-1].dtype,
        )
        self.points: float = math.inf
        """Of the run, which has to repay the trials."""
        self._trial_seconds = 0.0
        self._seen: list[tuple[Splits, float]] = []
        self._expectations: dict[int, Expectation] = {}
        self._last_built: dict[tuple[Plan, int], EvaluationPath] = {}

    def _on_host(self, most: int) -> Iterator[tuple[float, Batch]]:
        """Batches from all over each split, each with the number that it stands for."""
        formats = self.replica.objective.inferred.formats
        for name, batches in self._batches.items():  # Unlike `splits`, these are not moved.
            some = range(0, len(batches), math.ceil(len(batches) / most))
            for number in some:
                yield len(batches) / len(some), formats[name](batches[number])

    @cached_property
    def total(self) -> int:
        """The number of samples, estimated where there are very many batches."""
        return round(sum(share * tree.rows(b) for share, b in self._on_host(_SIZES_SAMPLED)))

    @cached_property
    def _unevenness(self) -> float:
        """An average sample's size over the first ones'. Sequences are often sorted by length."""

        def per_sample(batches: list[tuple[float, Batch]]) -> float:
            size = sum(share * tree.byte_count(batch.inputs) for share, batch in batches)
            return max(size / max(sum(share * tree.rows(b) for share, b in batches), 1), 1)

        return per_sample(list(self._on_host(_FORMS_SAMPLED))) / per_sample(list(self._on_host(1)))

    @cached_property
    def forms(self) -> float:
        """About how many traces the data takes."""
        seen = [(share, tree.form(batch.inputs)) for share, batch in self._on_host(_FORMS_SAMPLED)]
        counts = Counter(form for _, form in seen)
        return sum(share if counts[form] == 1 else 1 / counts[form] for share, form in seen)

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self.replica, self.subspace, self.standing)

    @cached_property
    def standing(self) -> StandingWeights:
        return StandingWeights(self.replica, self.subspace, self._probes[0])

    @cached_property
    def _loading_seconds(self) -> float:
        return self._time(lambda: self.replica.load(self.subspace.weights(self._probes[0])))

    @cached_property
    def baseline(self) -> tuple[int, float]:
        """How many samples of each split make a trial, and the reference's time on them."""
        seen_per_sample = self.seen_cost() / self.total
        wanted = min(_TRIAL_SECONDS, _TRIAL_SHARE * self.points * seen_per_sample * self.total)
        count = 1 << int(math.log2(max(1, wanted / seen_per_sample))) if self._seen else 1
        while True:
            data = first_samples(self.splits, count)
            seen = [s for each, s in self._seen if sample_count(each) == sample_count(data)]
            try:
                seconds = min(seen) if seen[1:] else self._time_call(self._build(data, Plan()), 1)
            except Exception:
                # Not every model or loss takes part of a batch.
                if count >= self.batch_size:
                    raise
                count = min(count * 8, self.batch_size)
                continue
            running = max(seconds - len(data) * self._loading_seconds, 0.1 * seconds)
            share = sample_count(data) / self.total
            self._trial_seconds = min(_TRIAL_SECONDS, _TRIAL_SHARE * self.points * running / share)
            if share >= 1 or running >= self._trial_seconds:
                return count, seconds
            count *= 8 if running < self._trial_seconds / 8 else 2

    def head(self, samples: int = 0) -> Splits:
        return first_samples(self.splits, max(self.baseline[0], samples))

    def cost(self, plan: Plan) -> float:
        """The estimated seconds per point on all the data."""
        if plan == Plan():
            timings = [(self.head(), self.baseline[1]), *self._seen]
            return min(self._extrapolated(d, s, len(d) * self._loading_seconds) for d, s in timings)
        # A whole call's worth, unless that is too much of the run.
        affordable = _CALL_SHARE * self.total * self.points / plan.points
        wanted = max(plan.joined_samples or self.batch_size, self.batch_size * plan.trimmed)
        data = self.head(int(min(wanted, affordable)))
        path = self._build(data, plan)
        seconds = self._time_call(path, plan.points)
        return self._extrapolated(data, seconds, path.seconds_on_weights / plan.points)

    def saw_reference(self, data: Splits, seconds: float) -> None:
        """On whole batches it can be quicker for each sample than a short trial suggests."""
        self._seen.append((data, seconds))

    def seen_cost(self) -> float:
        return min((self._extrapolated(*each, 0.0) for each in self._seen), default=math.nan)

    def _extrapolated(self, data: Splits, seconds: float, on_weights: float) -> float:
        once = min(on_weights, 0.9 * seconds)
        share = sample_count(data) / self.total
        return once + (seconds - once) * (self._unevenness / share if share < 1 else 1)

    def setup_seconds(self, plan: Plan) -> float:
        """What is still to be paid for tracing batches of other forms than the first."""
        if not plan.traced:
            return 0.0
        traces = max(self.forms, self.total / max(self._compiler.rows_per_trace, 1))
        return (traces - 1) * self._compiler.trace_seconds

    def path(self, plan: Plan) -> EvaluationPath:
        """The plan's path over all the data. Raises unless it is right on the start of it."""
        if plan != Plan():
            data, tried = self._for_the_corners(plan)
            if (count := sample_count(data)) not in self._expectations:
                reference = ReferencePath(self.replica, self.subspace, data)
                self._expectations[count] = Expectation(reference, self._probes)
            self._expectations[count].verify(self._build(data, tried), plan.points, self.tolerance)
        return self._build(self.splits, plan)

    def _for_the_corners(self, plan: Plan) -> tuple[Splits, Plan]:
        """Enough for the plan to cut a batch or to join two, or else the plan in miniature."""
        wanted, point = 2 * min(plan.samples or 0, self.batch_size), self.cost(Plan())
        seconds = np.clip(_CORNER_SHARE * point * self.points, *_CORNER_SECONDS)
        half = max(_FEWEST_SAMPLES, int(seconds / point * self.total / (4 * len(self._probes))))
        if wanted <= 4 * half:
            return self.head(wanted), plan
        return first_samples(self.splits, 2 * half), replace(plan, samples=half)

    def verify(self, plan: Plan, path: EvaluationPath, expected: Expectation) -> None:
        """On the job's own batches. The path comes from another point, as it will in the sweep."""
        expected.verify(path, plan.points, _ON_ALL_DATA * self.tolerance)
        if plan.standing or plan.traced:
            self.standing.require_no_hidden_writes()

    def _build(self, data: Splits, plan: Plan) -> EvaluationPath:
        key = plan, (count := self.total if data is self.splits else sample_count(data))
        if key not in self._last_built:
            self._last_built.clear()
            self._last_built[key] = self._new_path(data, plan, self._budget * count / self.total)
        return self._last_built[key]

    def _new_path(self, data: Splits, plan: Plan, budget: float) -> EvaluationPath:
        given = self.replica, self.subspace, data
        if plan == Plan():
            return ReferencePath(*given)
        if not plan.traced:
            return EagerPath(*given, plan, self.standing if plan.standing else None)
        path = TracedPath(*given, plan, self._compiler, budget)
        if plan.cuda_graph:
            return CudaGraphPath(path, self._probes[:1].repeat(plan.points, 1))
        return path

    def _time_call(self, path: EvaluationPath, points: int) -> float:
        rows = self._probes[:1].repeat(points, 1)
        return self._time(lambda: path(rows)) / points

    def _time(self, call: Callable[[], object]) -> float:
        """The best of two to five runs, since the first pays for warming up."""
        times: list[float] = []
        while len(times) < 2 or (len(times) < 5 and sum(times[1:]) < self._trial_seconds):
            start = time.perf_counter()
            call()
            if self.replica.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)
