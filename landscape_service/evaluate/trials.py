"""Builds the path for a plan, and tries it on the start of the job's own data."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.core.stacks import dense_bytes
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.cuda_graph import CudaGraphPath
from landscape_service.evaluate.device import is_device_fault, timed
from landscape_service.evaluate.eager import EagerPath
from landscape_service.evaluate.feed import (
    Splits,
    UserSplits,
    first_batches,
    first_samples,
    sample_count,
    start_of,
)
from landscape_service.evaluate.geometric import graphs_in
from landscape_service.evaluate.in_place import InPlaceWeights
from landscape_service.evaluate.model_profile import profile_of
from landscape_service.evaluate.numerics import SWITCHES, rounding, switched_on
from landscape_service.evaluate.output_layer import OutputLayer, find_output_layer
from landscape_service.evaluate.padding import padding_share
from landscape_service.evaluate.path import EvaluationPath, PathRefused, PathResults, ReferencePath
from landscape_service.evaluate.plan import ColumnErrors, Plan
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.tf32 import Arithmetic, TF32Check
from landscape_service.evaluate.tracer.compiler import Compiler
from landscape_service.evaluate.tracer.traced import TracedPath
from landscape_service.evaluate.verify import ON_ALL_DATA, ReferenceOutputs, require_same
from landscape_service.evaluate.workload import DataSize, Workload, power_of_two
from landscape_service.objective.objective import Batch

FEW_SAMPLES = 4
"""The size of the smallest trial, in samples of each split."""
_TRIAL_SHARE = 0.006  # The share of the run that trying one rung should take.
_MOST_SHARE_ON_WEIGHTS = 0.9  # Of a trial's time. The two are timed apart.


class _ReferenceTiming(NamedTuple):
    """The share of the data that a pass covered, and its estimate for all of the data."""

    share: float
    seconds_per_point: float


class PathTrials:
    """Builds, times and verifies the paths of one subspace on one worker.

    A path may hold much memory, so only the last that was built is kept.
    """

    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        probes: Floats,
        arithmetic: Arithmetic,
        part: UserSplits | None = None,
    ) -> None:
        """`probes` are an off-centre point and the corners. `part` stands in for the data."""
        self._replica = replica
        self._subspace = subspace
        self.arithmetic = arithmetic
        # Forming a large model's weights may take longer than the trial, so one corner must do.
        self._probes = subspace.rows(probes[:2] if self.is_large else probes)
        self._budget = replica.budget()
        self.size = DataSize.of(replica.objective, part or replica.objective.splits)
        self.splits = replica.fed(part) if part else replica.splits
        self.reference = ReferencePath(replica, subspace, self.splits)
        self.tf32 = TF32Check(self.reference, probes, arithmetic.steps)
        self._timings: list[_ReferenceTiming] = []
        self._trial_samples = FEW_SAMPLES
        self._quickest_call = math.inf
        self._expected_by_samples: dict[int, ReferenceOutputs] = {}
        self._paths: dict[Plan, EvaluationPath] = {}

    @property
    def is_large(self) -> bool:
        """Whether a point's weights are formed block by block."""
        return self._subspace.is_formed_in_blocks

    def tolerance(self, plan: Plan) -> float:
        """How far the outputs of this plan may lie from the reference's."""
        dtype = next(iter(self._subspace.dtypes))
        if plan.tf32:
            return rounding("tf32", dtype)
        objective = self._replica.objective
        return rounding(objective.half_weights or objective.precision, dtype)

    # What the reference costs

    def saw_reference(self, data: Splits, seconds: float) -> None:
        """Takes note of how long the reference took on some of the job's batches."""
        seconds_per_point = self._for_all_data(Plan(), data, seconds)
        self._timings.append(_ReferenceTiming(self.size.share_of(data), seconds_per_point))

    @property
    def reference_cost(self) -> float:
        """The reference's seconds for a point, from the largest passes that it has made."""
        if not self._timings:
            return math.nan
        largest = max(timing.share for timing in self._timings)
        return min(timing.seconds_per_point for timing in self._timings if timing.share == largest)

    def time_a_typical_batch(self) -> None:
        """Times the reference on the middle batches too, if they are far larger than the first.

        The first say little about the cost of data that is sorted by length.
        """
        first = first_batches(self.splits)
        middle = {name: [batches[len(batches) // 2]] for name, batches in self.splits.items()}
        if self.size.share_of(middle) > 2 * self.size.share_of(first):
            call = partial(self._reference_on(middle), self._probes[:1])
            _, seconds = timed(self._replica.device, call)
            self.saw_reference(middle, seconds)

    # Trying a plan on the start of the data

    def begin(self, points: int) -> Workload:
        """Describes a run of `points` points, and sizes the trials so that it can pay for them."""
        workload = self._workload(points)
        affordable = (
            _TRIAL_SHARE * points * self.size.samples / len(self._probes) / len(self.splits)
        )
        two_slices = 2 * workload.slice_size(Plan(labelled_only=True))
        self._trial_samples = max(min(two_slices, power_of_two(affordable)), FEW_SAMPLES)
        return workload

    def _workload(self, points: int) -> Workload:
        objective = self._replica.objective
        subspace = self._subspace
        first = _first_batch(self.splits)
        # A model whose output layer was found has run on one sample.
        few = start_of(first, 1) if self._output_layer else _first_batch(self._head(FEW_SAMPLES))
        return Workload(
            objective=objective,
            profile=profile_of(self._replica, few),
            output_layer=self._output_layer,
            moving=list(subspace.stacks),
            device=self._replica.device.type,
            points=points,
            size=self.size,
            padding_share=padding_share(objective, first.inputs, first.targets),
            has_graphs=graphs_in(first.inputs) is not None,
            weight_bytes=dense_bytes(subspace.stacks) // (subspace.directions + 1),
            is_large=self.is_large,
            cache_bytes=self._budget,
        )

    def seconds_to_try(self, plan: Plan, cost: float) -> float:
        """About what a trial of `plan` takes, if a point takes `cost` seconds without it."""
        share = self.size.share_of(self._head(self._trial_samples))
        # The first trial also runs the reference.
        first_call = 2 * (self._replica.seconds_to_load + share * cost)
        seconds = len(self._probes) * min(self._quickest_call, first_call)
        if plan.tf32:
            seconds += self.tf32.passes * cost
        return seconds

    def cost(self, plan: Plan) -> float:
        """Estimates the seconds for a point. Raises unless the plan is right on a few samples."""
        data = self._trial_data(plan)
        expected = self._expected_on(data)
        self.release()
        path = self._build(plan, data)
        seconds = expected.verify(path, plan.points, self.tolerance(plan))
        self._quickest_call = min(self._quickest_call, seconds)
        if plan.points > 1:  # The probes need not have filled a call.
            full_call = partial(path, self._probes[:1].repeat(plan.points, 1))
            quickest = min(timed(self._replica.device, full_call)[1] for _ in range(2))
            seconds = quickest / plan.points
        # On any path, few samples take longer each than whole batches do.
        correction = self.reference_cost / self._for_all_data(Plan(), data, expected.seconds)
        return min(1.0, correction) * self._for_all_data(plan, data, seconds)

    def _trial_data(self, plan: Plan) -> Splits:
        samples = self._trial_samples
        if plan.compiled:  # Each shape is compiled, so those of the trial must be those of the run.
            samples = max(samples, plan.joined_samples or self.size.batch_size)
        return self._head(samples)

    def _expected_on(self, data: Splits) -> ReferenceOutputs:
        """The reference's results at the probes. They are kept until a trial has other data."""
        samples = sample_count(data)
        if samples not in self._expected_by_samples:
            expected = ReferenceOutputs(self._reference_on(data), self._probes)
            self._expected_by_samples = {samples: expected}
        return self._expected_by_samples[samples]

    def _head(self, samples: int) -> Splits:
        """The first samples of each split, or at least its first batch if that cannot be cut."""
        is_cut = samples < self.size.batch_size
        if is_cut and not self._output_layer and not self._takes_part_of_a_batch:
            return first_batches(self.splits)
        return first_samples(self.splits, samples)

    @cached_property
    def _takes_part_of_a_batch(self) -> bool:
        few = first_samples(self.splits, FEW_SAMPLES)
        try:
            self._reference_on(few)(self._probes[:1])
        except Exception as error:
            if is_device_fault(error):
                raise
            return False
        return True

    def _for_all_data(self, plan: Plan, data: Splits, seconds: float) -> float:
        """Scales a point's time on `data` up. Forming the weights does not grow with the data."""
        share = self.size.share_of(data)
        if share >= 1:
            return seconds
        fixed = min(len(data) * self.seconds_on_weights(plan), _MOST_SHARE_ON_WEIGHTS * seconds)
        return fixed + (seconds - fixed) / share

    def seconds_on_weights(self, plan: Plan) -> float:
        """The time that forming one point's weights takes, where it can be told apart."""
        if plan.cuda_graph or plan.points > 1:
            return 0.0
        is_in_place = (plan.in_place or plan.traced) and not self.is_large
        return self._weights.seconds_to_move if is_in_place else self._replica.seconds_to_load

    # A plan's path over all the data

    def path(self, plan: Plan) -> EvaluationPath:
        """The plan's path over all the data. It stays the same object until another is built."""
        if plan not in self._paths:
            self.release()
            self._paths[plan] = self._build(plan, self.splits)
        return self._paths[plan]

    def release(self) -> None:
        """Frees what the last path has cached."""
        self._paths.clear()

    def verify(self, plan: Plan, expected: ReferenceOutputs) -> None:
        """Raises unless the plan's path reproduces `expected`, on the job's own batches."""
        expected.verify(self.path(plan), plan.points, ON_ALL_DATA * self.tolerance(plan))
        if plan.in_place or plan.traced:
            self._weights.require_no_hidden_writes()

    def tf32_errors(self, plan: Plan) -> ColumnErrors:
        """Measures TF32's error in each column, if the plan has it. Raises if that is too large."""
        return self.tf32.errors(self.path(plan), plan.points) if plan.tf32 else {}

    # Building paths

    def _build(self, plan: Plan, data: Splits) -> EvaluationPath:
        """A new path over `data`: the model or its trace, inside the plan's rungs for a GPU."""
        if plan == Plan():
            return self._reference_on(data)
        path = self._traced_or_eager(plan, data)
        if switches := [name for name in SWITCHES if name in plan.rungs]:
            path = partial(_with_switches, switches, path)
        if plan.cuda_graph:
            two_full_calls = self._probes[:2, None].repeat(1, plan.points, 1)
            verify = partial(require_same, self._replica.objective, self.tolerance(plan))
            path = CudaGraphPath(path, self._weights, two_full_calls, verify)
        return path

    def _traced_or_eager(self, plan: Plan, data: Splits) -> EvaluationPath:
        layer = self._output_layer if plan.labelled_only else None
        if plan.labelled_only and not layer:
            raise PathRefused("the model has no output layer that can be computed apart")
        if not plan.traced:
            weights = self._weights if plan.in_place else None
            return EagerPath(
                self._replica, self._subspace, data, plan, weights, layer, self._budget
            )
        # With its share of the budget, a trial shows whether all the data's cached values will fit.
        share = 1 if data is self.splits else self.size.share_of(data)
        budget = share * self._budget
        return TracedPath(self._replica, self._subspace, data, plan, self._compiler, layer, budget)

    def _reference_on(self, data: Splits) -> ReferencePath:
        return ReferencePath(self._replica, self._subspace, data)

    @cached_property
    def _weights(self) -> InPlaceWeights:
        return InPlaceWeights(self._replica, self._subspace, self._probes[0])

    @cached_property
    def _output_layer(self) -> OutputLayer | None:
        return find_output_layer(self._replica, start_of(_first_batch(self.splits), 1))

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self._replica, self._subspace, self._weights)


def _first_batch(splits: Splits) -> Batch:
    """The first batch of the first split."""
    return next(iter(splits.values()))[0]


def _with_switches(
    switches: Sequence[str],
    path: EvaluationPath,
    rows: Tensor,
    span: range | None = None,
    excerpts: bool = False,
) -> PathResults:
    """Calls `path` with these switches on."""
    with switched_on(switches):
        return path(rows, span, excerpts)
