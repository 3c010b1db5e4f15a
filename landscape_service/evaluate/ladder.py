"""The ladder of fast paths. Each rung is tried once, on top of those that were kept.

To add a rung:

1. Give `Plan` a field for it, with its description and any rung that it needs. The fields' order
   matters: when a plan fails, the last is the first to be dropped. If the rung holds memory,
   name it in `Plan.lighter` too.
2. Make the field take effect. A setting of torch's needs only an entry in `numerics.SWITCHES`.
   Anything else goes in `PathTrials._build`, or in a path that is built there. Raise
   `PathRefused` for a model that it cannot serve.
3. Write a function here that puts it on a plan where it applies. Facts that it needs about the
   job belong in `Workload`.
4. Put a `Rung` with that function into `RUNGS`, at the place where it is to be tried. Its
   stake is about half of the share of time that it usually saves.
5. List it in the table of rungs in docs/speed.md or docs/gpus.md, and in the two tests of
   tests/evaluate/test_ladder.py that name every rung.

Timing it, verifying it against the reference and dropping it need no more code.
"""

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

# A shorter run, or one with fewer points, does not repay planning.
_LEAST_RUN_SECONDS = 0.5
LEAST_POINTS = 6

_NEARLY_ALL_WEIGHTS = 0.9  # If more of them move, a trace finds little to cache.
_DEAR_TRIAL = 0.01  # The share of the run above which a large model takes a safe rung untried.
_MUCH_PADDING = 0.15  # The share of positions from which trimming is tried.
_FEWEST_POINTS_IN_A_CALL = 16  # With fewer, `vmap` costs more than it saves.
_MOST_POINTS_IN_A_CALL = 1 << 16
_NOISE = 0.08  # The share by which two timings of one path may differ.

# Measured on one CPU thread, on the models of the everyday benchmark.
_SECONDS_TO_TRACE = 2e-4  # For each operation.
_SECONDS_TO_START_A_TRACE = 0.008
_SECONDS_TO_COMPILE = 0.05  # For each operation.
_SECONDS_TO_START_THE_COMPILER = 8.0
# Assumed, since no GPU has been timed.
_SECONDS_TO_BENCHMARK = 0.5  # For each shape of input.


@dataclass(frozen=True)
class Rung:
    """One way to be quicker than the reference: when it applies, and what trying it may cost."""

    add: Callable[[Workload, Plan], Plan]
    """Puts the rung on a plan. Where it does not apply, the plan comes back as it is."""
    stake: float
    """The share of the run that trying it may cost: about half of what it usually saves."""
    setup_seconds: Callable[[Workload, Plan], float] = lambda workload, plan: 0.0
    """Estimates the time that it takes once, before its first value."""
    setup_passes: int = 0
    """The passes over all the data that it makes before its first value."""
    least_gain: float = -_NOISE
    """The share of a point's time that it must save.

    By default it is kept unless it is slower, since a short trial may hide what it saves.
    """
    is_safe: bool = False
    """Whether it never slows a large model, which may then take it without a trial."""


def _in_place(workload: Workload, plan: Plan) -> Plan:
    """Writes only the weights that move, without restoring the whole model."""
    return replace(plan, in_place=True)


def _cudnn_benchmark(workload: Workload, plan: Plan) -> Plan:
    """Lets cuDNN time its algorithms. It comes early: cuDNN keeps its first choice for a shape."""
    return replace(plan, cudnn_benchmark=workload.is_on_gpu and workload.profile.is_convolutional)


def _labelled_only(workload: Workload, plan: Plan) -> Plan:
    """Computes a language model's output layer only where there is a label."""
    layer = workload.output_layer
    if layer is None:
        return plan
    if layer.tensor_names.issuperset(workload.moving) and workload.products_fit:
        return plan  # Only that layer moves, and caching its products saves more.
    return replace(plan, in_place=True, labelled_only=True)


def _regrouped(workload: Workload, plan: Plan) -> Plan:
    """Joins small batches and cuts large ones."""
    samples = workload.slice_size(plan)
    batch_size = workload.size.batch_size
    would_cut = samples < batch_size
    would_join = min(samples, workload.size.samples) >= 2 * batch_size
    if workload.may_regroup and (would_cut or would_join):
        return replace(plan, samples=samples)
    return plan


def _trimmed(workload: Workload, plan: Plan) -> Plan:
    """Sorts padded sequences by length, and cuts off the padding that a slice has in common."""
    if workload.padding_share < _MUCH_PADDING or not workload.may_regroup:
        return plan
    # The fewer samples a slice has, the more padding they have in common.
    samples = power_of_two(min(workload.slice_size(plan) / 2, workload.size.samples / 4))
    return replace(plan, samples=samples, trimmed=True)


def _channels_last(workload: Workload, plan: Plan) -> Plan:
    """Gives a convolutional model its images in the channels-last layout."""
    return replace(plan, channels_last=workload.profile.is_convolutional)


def _traced(workload: Workload, plan: Plan) -> Plan:
    """Runs a rewritten trace in place of the model, with what does not move computed once."""
    if not workload.is_repeatable:
        return plan
    # A large language model is all matrix products, which only caching or oneDNN makes quicker.
    is_large_language_model = workload.is_large and plan.labelled_only
    has_onednn = HAS_AVX512 and not workload.is_on_gpu
    if (
        is_large_language_model
        and workload.share_that_moves > _NEARLY_ALL_WEIGHTS
        and not has_onednn
    ):
        return plan
    return replace(plan, in_place=True, traced=True, cached_products=workload.products_fit)


def _several_points(workload: Workload, plan: Plan) -> Plan:
    """Evaluates several points in one call of a trace, with `vmap`."""
    objective = workload.objective
    if not plan.traced or plan.labelled_only:
        return plan
    if objective.batchnorm_split or objective.half_weights or workload.is_large:
        return plan
    points = power_of_two(min(workload.points_that_fit, workload.points, _MOST_POINTS_IN_A_CALL))
    return replace(plan, points=points) if points >= _FEWEST_POINTS_IN_A_CALL else plan


def _cuda_graph(workload: Workload, plan: Plan) -> Plan:
    """Replays a whole call with one launch.

    It comes before the costly rungs, so that their timings leave out the cost of launches.
    """
    is_possible = workload.is_on_gpu and not workload.objective.inferred.random
    return replace(plan, in_place=True, cuda_graph=True) if is_possible else plan


def _tf32(workload: Workload, plan: Plan) -> Plan:
    """Lets a GPU multiply in TF32. `TF32Check` decides whether that is exact enough."""
    return replace(plan, tf32=workload.is_on_gpu)


def _compiled(workload: Workload, plan: Plan) -> Plan:
    """Wraps the model, or its trace, in `torch.compile`."""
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
    # Torch compiles for the first shape, and then once more for all the others.
    compilations = min(workload.size.forms, 2)
    seconds_each = workload.profile.operations * _SECONDS_TO_COMPILE
    return _SECONDS_TO_START_THE_COMPILER + compilations * seconds_each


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
    reference_cost = trials.reference_cost
    points_that_gain = max(points, points_in_all) if trials.is_large else points
    if points_that_gain < LEAST_POINTS or reference_cost * points < _LEAST_RUN_SECONDS:
        return PlanChoice(Plan(), "the job is too small to repay planning", reference_cost)
    ascent = _Ascent(trials, trials.begin(points))
    for rung in RUNGS:
        ascent.consider(rung)
    return ascent.choice()


class _Ascent:
    """The best plan so far, while the rungs are considered. A cost is the seconds for a point."""

    def __init__(self, trials: PathTrials, workload: Workload) -> None:
        self._trials = trials
        self._workload = workload
        self._reference_cost = trials.reference_cost
        self._least_cost = self._reference_cost
        self._best = PlanChoice(Plan(), "", self._reference_cost)
        self._untried: Plan | None = None
        """The best plan with some safe rungs on top, which have not been timed."""
        self._setup_seconds = 0.0
        self._notes_on_dropped = ""

    def consider(self, rung: Rung) -> None:
        """Tries a rung, if it applies and its setup and trial cost no more than its stake."""
        workload = self._workload
        below = self._untried or self._best.plan
        plan = rung.add(workload, below)
        if plan == below or not self._trials.arithmetic.allows(plan):
            return
        run_seconds = self._least_cost * workload.points
        trial_seconds = self._trials.seconds_to_try(plan, self._least_cost)
        if rung.is_safe and workload.is_large and trial_seconds > _DEAR_TRIAL * run_seconds:
            self._untried = plan
            return
        setup_seconds = rung.setup_seconds(workload, plan) + rung.setup_passes * self._least_cost
        trials_needed = 2 if self._untried else 1
        if setup_seconds + trials_needed * trial_seconds > rung.stake * run_seconds:
            return
        if self._untried:  # The rung must be compared with what lies below it.
            self._untried = None
            self._try(below, -_NOISE)
            self.consider(rung)
        elif self._try(plan, rung.least_gain):
            self._setup_seconds += setup_seconds

    def _try(self, plan: Plan, least_gain: float) -> bool:
        """Keeps the plan if it is right and gains that much. Says whether it did."""
        try:
            cost = self._trials.cost(plan)
            if cost < self._least_cost * (1 - least_gain):
                self._best = PlanChoice(plan, "", cost, self._trials.tf32_errors(plan))
                self._least_cost = min(cost, self._least_cost)
        except Exception as error:  # Whatever stops a rung, those below it remain.
            dropped = plan.beyond(self._best.plan)
            self._notes_on_dropped += f"; dropped ({dropped}): {why_dropped(error)}"
        return self._best.plan == plan

    def choice(self) -> PlanChoice:
        """The best plan with its reason, or the reference if that would finish the run sooner."""
        notes = self._notes_on_dropped
        if self._untried:
            reason = f"timing it would cost too much of the run{notes}"
            return replace(self._best, plan=self._untried, reason=reason)
        # Verifying takes one more pass. On a GPU, the waits and launches that are saved repay that.
        points = self._workload.points
        run_seconds = self._setup_seconds + self._least_cost * (points + 1)
        pays = self._workload.is_on_gpu or run_seconds < self._reference_cost * points
        if self._best.plan == Plan() or not pays:
            reason = f"no other path was both right and faster{notes}"
            return PlanChoice(Plan(), reason, self._reference_cost)
        reason = (
            f"about {duration(self._least_cost)} a point, "
            f"against the reference's {duration(self._reference_cost)}{notes}"
        )
        return replace(self._best, reason=reason)
