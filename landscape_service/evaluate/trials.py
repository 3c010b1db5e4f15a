"""Builds the path for a plan, and tries it on the start of the job's own data."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.core.stacks import dense_bytes
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.cuda_graph import CudaGraphPath
from landscape_service.evaluate.device import is_device_fault, timed
from landscape_service.evaluate.eager import EagerPath
from landscape_service.evaluate.feed import Splits, first_samples, sample_count, start_of
from landscape_service.evaluate.geometric import graphs_in
from landscape_service.evaluate.in_place import InPlaceWeights
from landscape_service.evaluate.model_profile import profile_of
from landscape_service.evaluate.numerics import gpu_switches, rounding
from landscape_service.evaluate.output_layer import OutputLayer, find_output_layer
from landscape_service.evaluate.padding import padding_share
from landscape_service.evaluate.path import EvaluationPath, PathRefused, ReferencePath
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.tf32 import Arithmetic, TF32Check
from landscape_service.evaluate.tracer.compiler import Compiler
from landscape_service.evaluate.tracer.traced import TracedPath
from landscape_service.evaluate.verify import ReferenceOutputs, require_same
from landscape_service.evaluate.workload import DataSize, Workload, power_of_two

FEW_SAMPLES = 4
_TRIAL_SHARE = 0.006  # Of the run, for one rung.
_ON_ALL_DATA = 4  # Among many more samples, the worst rounding is that much worse.


class PathTrials:
    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        probes: Floats,
        arithmetic: Arithmetic,
        part: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        """`probes` are an off-centre point and the corners. `part` stands in for the data."""
        self._replica, self._subspace, self.arithmetic = replica, subspace, arithmetic
        # Forming a large model's weights may take longer than the trial, so one corner must do.
        self._probes = subspace.rows(probes[:2] if subspace.is_formed_in_blocks else probes)
        self._budget = replica.budget()
        self.size = DataSize.of(replica.objective, part or replica.objective.splits)
        self.splits = replica.fed(part) if part else replica.splits
        self.reference = ReferencePath(replica, subspace, self.splits)
        self.tf32 = TF32Check(self.reference, probes, arithmetic.steps)
        self._timings: list[tuple[float, float]] = []
        self._samples, self._seconds_per_call = FEW_SAMPLES, math.inf
        self._expected: dict[int, ReferenceOutputs] = {}
        self._paths: dict[Plan, EvaluationPath] = {}

    @property
    def is_large(self) -> bool:
        return self._subspace.is_formed_in_blocks

    def tolerance(self, plan: Plan) -> float:
        """How far the outputs of this plan may lie from the reference's."""
        objective, dtype = self._replica.objective, next(iter(self._subspace.dtypes))
        precision = "tf32" if plan.tf32 else objective.half_weights or objective.precision
        return rounding(precision, dtype)

    def saw_reference(self, data: Splits, seconds: float) -> None:
        """Takes note of how long the reference took on some of the job's batches."""
        self._timings.append((self.size.share_of(data), self._for_all_data(Plan(), data, seconds)))

    @property
    def reference_cost(self) -> float:
        """The reference's seconds for a point, from the largest passes that it has made."""
        most = max((share for share, _ in self._timings), default=0)
        return min((cost for share, cost in self._timings if share == most), default=math.nan)

    def time_a_typical_batch(self) -> None:
        """The first batches say little about the cost of data that is sorted by length."""
        first, middle = (
            {name: [batches[int(place * len(batches))]] for name, batches in self.splits.items()}
            for place in (0, 0.5)
        )
        if self.size.share_of(middle) > 2 * self.size.share_of(first):
            path = ReferencePath(self._replica, self._subspace, middle)
            self.saw_reference(
                middle, timed(self._replica.device, partial(path, self._probes[:1]))[1]
            )

    def begin(self, points: int) -> Workload:
        """Describes a run of `points` points, and sizes the trials so that it can pay for them."""
        replica, size, subspace = self._replica, self.size, self._subspace
        first = next(iter(self.splits.values()))[0]
        # A model whose output layer was found has run on one sample.
        few = (
            start_of(first, 1)
            if self._output_layer
            else next(iter(self._head(FEW_SAMPLES).values()))[0]
        )
        workload = Workload(
            replica.objective,
            profile_of(replica, few),
            self._output_layer,
            list(subspace.stacks),
            replica.device.type,
            points,
            size,
            padding_share(replica.objective, *first),
            graphs_in(first.inputs) is not None,
            dense_bytes(subspace.stacks) // (subspace.directions + 1),
            self.is_large,
            self._budget,
        )
        affordable = _TRIAL_SHARE * points * size.samples / len(self._probes) / len(self.splits)
        samples = min(2 * workload.slice_size(Plan(labelled_only=True)), power_of_two(affordable))
        self._samples = max(samples, FEW_SAMPLES)
        return workload

    def seconds_to_try(self, plan: Plan, cost: float) -> float:
        """About what a trial of `plan` takes, if a point takes `cost` seconds without it."""
        share = self.size.share_of(self._head(self._samples))
        # The first trial also runs the reference.
        call = min(self._seconds_per_call, 2 * (self._replica.seconds_to_load + share * cost))
        return len(self._probes) * call + (self.tf32.passes * cost if plan.tf32 else 0)

    def cost(self, plan: Plan) -> float:
        """Estimates the seconds for a point. Raises unless the plan is right on a few samples."""
        # Each shape is compiled, so those of the trial must be those of the run.
        whole_call = plan.joined_samples or self.size.batch_size
        data = self._head(max(self._samples, whole_call if plan.compiled else 0))
        if (samples := sample_count(data)) not in self._expected:
            reference = ReferencePath(self._replica, self._subspace, data)
            self._expected = {samples: ReferenceOutputs(reference, self._probes)}
        self.release()
        path, expected = self._build(plan, data), self._expected[samples]
        seconds = expected.verify(path, plan.points, self.tolerance(plan))
        self._seconds_per_call = min(self._seconds_per_call, seconds)
        if plan.points > 1:
            full_call = partial(path, self._probes[:1].repeat(plan.points, 1))
            seconds = min(timed(self._replica.device, full_call)[1] for _ in range(2)) / plan.points
        # On any path, few samples take longer each than whole batches do.
        correction = self.reference_cost / self._for_all_data(Plan(), data, expected.seconds)
        return min(1.0, correction) * self._for_all_data(plan, data, seconds)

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
        expected.verify(self.path(plan), plan.points, _ON_ALL_DATA * self.tolerance(plan))
        if plan.in_place or plan.traced:
            self._weights.require_no_hidden_writes()

    def tf32_errors(self, plan: Plan) -> dict[str, float]:
        """Measures TF32's error in each column, if the plan has it. Raises if that is too large."""
        return self.tf32.errors(self.path(plan), plan.points) if plan.tf32 else {}

    def _build(self, plan: Plan, data: Splits) -> EvaluationPath:
        given = self._replica, self._subspace, data
        if plan == Plan():
            return ReferencePath(*given)
        share = 1 if data is self.splits else self.size.share_of(data)
        path: EvaluationPath
        layer = self._output_layer if plan.labelled_only else None
        if plan.labelled_only and not layer:
            raise PathRefused("the model has no output layer that can be computed apart")
        if plan.traced:
            path = TracedPath(*given, plan, self._compiler, layer, share * self._budget)
        else:
            weights = self._weights if plan.in_place else None
            path = EagerPath(*given, plan, weights, layer, self._budget)
        if plan.cudnn_benchmark or plan.tf32:
            path = partial(_with_gpu_switches, plan, path)
        if plan.cuda_graph:
            rows = self._probes[:2, None].repeat(1, plan.points, 1)
            verify = partial(require_same, self._replica.objective, self.tolerance(plan))
            path = CudaGraphPath(path, self._weights, rows, verify)
        return path

    @cached_property
    def _weights(self) -> InPlaceWeights:
        return InPlaceWeights(self._replica, self._subspace, self._probes[0])

    @cached_property
    def _output_layer(self) -> OutputLayer | None:
        first = next(iter(self.splits.values()))[0]
        return find_output_layer(self._replica, start_of(first, 1))

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self._replica, self._subspace, self._weights)

    def _head(self, samples: int) -> Splits:
        """The first samples of each split, or at least its first batch if that cannot be cut."""
        is_cut = samples < self.size.batch_size
        if is_cut and not self._output_layer and not self._takes_part_of_a_batch:
            return {name: [batches[0]] for name, batches in self.splits.items()}
        return first_samples(self.splits, samples)

    @cached_property
    def _takes_part_of_a_batch(self) -> bool:
        few = first_samples(self.splits, FEW_SAMPLES)
        try:
            ReferencePath(self._replica, self._subspace, few)(self._probes[:1])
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
        fixed = min(len(data) * self.seconds_on_weights(plan), 0.9 * seconds)
        return fixed + (seconds - fixed) / share

    def seconds_on_weights(self, plan: Plan) -> float:
        """The time that forming one point's weights takes, where it can be told apart."""
        if plan.cuda_graph or plan.points > 1:
            return 0.0
        is_in_place = (plan.in_place or plan.traced) and not self.is_large
        return self._weights.seconds_to_move if is_in_place else self._replica.seconds_to_load


def _with_gpu_switches(
    plan: Plan,
    path: EvaluationPath,
    rows: Tensor,
    span: range | None = None,
    excerpts: bool = False,
) -> list[Tensor]:
    with gpu_switches(plan.cudnn_benchmark, plan.tf32):
        return path(rows, span, excerpts)
