"""The ladder of fast paths. Each rung is tried once, on top of those that were kept."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

from landscape_service.console.units import duration
from landscape_service.evaluate.path import why_dropped
from landscape_service.evaluate.plan import Plan, PlanChoice
from landscape_service.evaluate.tracer.onednn import HAS_AVX512
from landscape_service.evaluate.trials import PathTrials
from landscape_service.evaluate.workload import Workload, power_of_two

_LEAST_RUN_SECONDS = 0.5
LEAST_POINTS = 6
_NEARLY_ALL = 0.9
_DEAR_TRIAL = 0.01  # Of the run.
_MUCH_PADDING = 0.15
_POINTS_IN_A_CALL = 16, 1 << 16  # With fewer, `vmap` costs more than it saves.
_NOISE = 0.08  # Between two timings of one path.

# Measured on one CPU thread, on the models of the everyday benchmark.
_SECONDS_TO_TRACE = 2e-4  # For each operation.
_SECONDS_TO_START_A_TRACE = 0.008
_SECONDS_TO_COMPILE = 0.05  # For each operation.
_SECONDS_TO_START_THE_COMPILER = 8.0
# Assumed, since no GPU has been timed.
_SECONDS_TO_BENCHMARK = 0.5  # For each shape of input.


@dataclass(frozen=True)
class Rung:
    add: Callable[[Workload, Plan], Plan]
    """Puts the rung on a plan. Where it does not apply, the plan comes back as it is."""
    stake: float
    """The share of the run that trying it may cost: about half of what it usually saves."""
    setup_seconds: Callable[[Workload, Plan], float] = lambda workload, plan: 0.0
    setup_passes: int = 0
    """Over all the data, before its first value."""
    least_gain: float = -_NOISE
    """By default it is kept unless it is slower, since a short trial may hide what it saves."""
    is_safe: bool = False
    """Whether it never slows a large model, which may then take it without a trial."""


def _in_place(workload: Workload, plan: Plan) -> Plan:
    return replace(plan, in_place=True)


def _cudnn_benchmark(workload: Workload, plan: Plan) -> Plan:
    """It comes early, because cuDNN keeps the algorithm that it first chose for a shape."""
    return replace(plan, cudnn_benchmark=workload.is_on_gpu and workload.profile.is_convolutional)


def _labelled_only(workload: Workload, plan: Plan) -> Plan:
    if (layer := workload.output_layer) is None:
        return plan
    if layer.tensor_names.issuperset(workload.moving) and workload.products_fit:
        return plan  # Its cached products save more.
    return replace(plan, in_place=True, labelled_only=True)


def _regrouped(workload: Workload, plan: Plan) -> Plan:
    samples, batch_size = workload.slice_size(plan), workload.size.batch_size
    is_the_same = batch_size <= samples and min(samples, workload.size.samples) < 2 * batch_size
    return plan if is_the_same or not workload.may_regroup else replace(plan, samples=samples)


def _trimmed(workload: Workload, plan: Plan) -> Plan:
    if workload.padding_share < _MUCH_PADDING or not workload.may_regroup:
        return plan
    # The fewer samples a slice has, the more padding they have in common.
    samples = power_of_two(min(workload.slice_size(plan) / 2, workload.size.samples / 4))
    return replace(plan, samples=samples, trimmed=True)


def _channels_last(workload: Workload, plan: Plan) -> Plan:
    return replace(plan, channels_last=workload.profile.is_convolutional)


def _traced(workload: Workload, plan: Plan) -> Plan:
    if not workload.is_repeatable:
        return plan
    # A large language model is all matrix products, which only caching or oneDNN makes quicker.
    is_all_products = (
        workload.is_large and plan.labelled_only and workload.share_that_moves > _NEARLY_ALL
    )
    if is_all_products and (workload.is_on_gpu or not HAS_AVX512):
        return plan
    return replace(plan, in_place=True, traced=True, cached_products=workload.products_fit)


def _several_points(workload: Workload, plan: Plan) -> Plan:
    fewest, most = _POINTS_IN_A_CALL
    points = power_of_two(min(workload.points_that_fit, workload.points, most))
    objective = workload.objective
    is_barred = objective.batchnorm_split or objective.half_weights or workload.is_large
    is_possible = plan.traced and not (is_barred or plan.labelled_only)
    return replace(plan, points=points) if is_possible and points >= fewest else plan


def _cuda_graph(workload: Workload, plan: Plan) -> Plan:
    """It comes before the costly rungs, so that their timings leave out the cost of launches."""
    is_possible = workload.is_on_gpu and not workload.objective.inferred.random
    return replace(plan, in_place=True, cuda_graph=True) if is_possible else plan


def _tf32(workload: Workload, plan: Plan) -> Plan:
    return replace(plan, tf32=workload.is_on_gpu)


def _compiled(workload: Workload, plan: Plan) -> Plan:
    has_compiler = shutil.which("cc" if workload.is_on_gpu else "c++") is not None
    is_possible = has_compiler and plan.points == 1 and not workload.objective.inferred.random
    return replace(plan, compiled=is_possible)


def _seconds_to_benchmark(workload: Workload, plan: Plan) -> float:
    return workload.size.forms * _SECONDS_TO_BENCHMARK


def _seconds_to_trace(workload: Workload, plan: Plan) -> float:
    traces = workload.size.forms
    if plan.samples and (plan.trimmed or workload.has_graphs):  # Their forms are joined too.
        traces = min(traces, math.ceil(workload.size.samples / plan.samples))
    return traces * (_SECONDS_TO_START_A_TRACE + workload.profile.operations * _SECONDS_TO_TRACE)


def _seconds_to_compile(workload: Workload, plan: Plan) -> float:
    """Torch compiles for the first shape, and then once more for all the others."""
    once = workload.profile.operations * _SECONDS_TO_COMPILE
    return _SECONDS_TO_START_THE_COMPILER + min(workload.size.forms, 2) * once


RUNGS = [
    Rung(_labelled_only, stake=0.25, is_safe=True),  # It brings the next, and saves its trial.
    Rung(_in_place, stake=0.15, is_safe=True),
    Rung(_cudnn_benchmark, stake=0.1, setup_seconds=_seconds_to_benchmark),
    Rung(_regrouped, stake=0.2, is_safe=True),
    Rung(_trimmed, stake=0.2, is_safe=True),
    Rung(_channels_last, stake=0.1),
    Rung(_traced, stake=0.25, setup_seconds=_seconds_to_trace),
    Rung(_several_points, stake=0.4, least_gain=_NOISE),
    Rung(_cuda_graph, stake=0.5, setup_passes=3),
    Rung(_tf32, stake=0.25, least_gain=0.25),
    Rung(_compiled, stake=0.12, setup_seconds=_seconds_to_compile, least_gain=0.03),
]


def climb(trials: PathTrials, points: int, points_in_all: int = 0) -> PlanChoice:
    """Chooses the plan for a run of `points` points. It has yet to be verified on all the data.

    With other workers the run has `points_in_all`, and they share the cost of verifying.
    """
    trials.time_a_typical_batch()
    reference = trials.reference_cost
    enough = max(points, points_in_all if trials.is_large else 0)
    if enough < LEAST_POINTS or reference * points < _LEAST_RUN_SECONDS:
        return PlanChoice(Plan(), "the job is too small to repay planning", reference)
    ascent = _Ascent(trials, trials.begin(points))
    for rung in RUNGS:
        ascent.consider(rung)
    return ascent.choice()


class _Ascent:
    """The best plan so far, while the rungs are considered one by one."""

    def __init__(self, trials: PathTrials, workload: Workload) -> None:
        self._trials, self._workload = trials, workload
        self._reference = self._least_cost = trials.reference_cost
        self._best = PlanChoice(Plan(), "", self._reference)
        self._untried: Plan | None = None
        """The best with some safe rungs on top, which have not been timed."""
        self._setup_seconds, self._dropped = 0.0, ""

    def consider(self, rung: Rung) -> None:
        workload, below = self._workload, self._untried or self._best.plan
        plan = rung.add(workload, below)
        if plan == below or not self._trials.arithmetic.allows(plan):
            return
        run = self._least_cost * workload.points
        trial = self._trials.seconds_to_try(plan, self._least_cost)
        if rung.is_safe and workload.is_large and trial > _DEAR_TRIAL * run:
            self._untried = plan
            return
        setup = rung.setup_seconds(workload, plan) + rung.setup_passes * self._least_cost
        if setup + trial * (2 if self._untried else 1) > rung.stake * run:
            return
        if self._untried:  # The rung must be compared with what lies below it.
            self._untried = None
            self._try(below, -_NOISE)
            self.consider(rung)
        elif self._try(plan, rung.least_gain):
            self._setup_seconds += setup

    def _try(self, plan: Plan, least_gain: float) -> bool:
        """Keeps the plan if it is right and gains that much. Says whether it did."""
        try:
            cost = self._trials.cost(plan)
            if cost < self._least_cost * (1 - least_gain):
                self._best = PlanChoice(plan, "", cost, self._trials.tf32_errors(plan))
                self._least_cost = min(cost, self._least_cost)
        except Exception as error:  # Whatever stops a rung, those below it remain.
            self._dropped += f"; dropped ({plan.beyond(self._best.plan)}): {why_dropped(error)}"
        return self._best.plan == plan

    def choice(self) -> PlanChoice:
        points, reference, dropped = self._workload.points, self._reference, self._dropped
        if self._untried:
            reason = "timing it would cost too much of the run"
            return replace(self._best, plan=self._untried, reason=reason + dropped)
        # Verifying takes one more pass. On a GPU, the waits and launches that are saved repay that.
        total = self._setup_seconds + self._least_cost * (points + 1)
        if self._best.plan == Plan() or not (
            self._workload.is_on_gpu or total < reference * points
        ):
            return PlanChoice(
                Plan(), f"no other path was both right and faster{dropped}", reference
            )
        ours, theirs = duration(self._least_cost), duration(reference)
        gain = f"about {ours} a point, against the reference's {theirs}"
        return replace(self._best, reason=gain + dropped)
