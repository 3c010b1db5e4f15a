"""Chooses a plan by timing: starts from a guess, and climbs while the run can pay for it."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from landscape_service.console.units import duration
from landscape_service.core.subspace import stack_bytes
from landscape_service.evaluate.candidates import Candidates
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.padding import padding_share
from landscape_service.evaluate.path import EvaluationPath, Refusal
from landscape_service.evaluate.plan import Choice, Plan
from landscape_service.evaluate.survey import survey

SHARE_OF_RUN = 0.04
_LEAST_RUN_SECONDS = 0.5
_LEAST_POINTS = 6
_LEAST_TRIALS = 40  # One plan takes half as many to try. A large model gains less from it.
_SECONDS_TO_TRACE = 2e-4  # One operation.
_MOST_ONEDNN_FORMS = 128  # oneDNN compiles a kernel for each shape, and keeps only so many.
_MOST_TRANSFORMED_BYTES = 1 << 28  # Winograd's filters take four times as much.
_VECTOR_WIDTH = 16
_LEAST_COMPILED_RUN_SECONDS = 900
_MUCH_PADDING = 0.2
_NOISE = 0.97
_FEW_POINTS = 16
_MOST_POINTS = 1 << 16
_SECONDS_OF_WORK = 1.5e-3  # For each operation, so that calling it costs little beside that.
_SLICES_IN_A_RUN = 80  # At least, since tracing and timing one costs as much as several.
_WORKING_BYTES = {"cpu": 1 << 21, "cuda": 1 << 28}


def choose(
    candidates: Candidates, points: int, verified: Callable[[Plan], EvaluationPath]
) -> tuple[Choice, EvaluationPath]:
    """The best plan for evaluating `points` points of those that `verified` lets pass."""
    started, candidates.points = time.perf_counter(), points
    reference = candidates.cost(Plan())
    run = reference * points
    if (
        run < _LEAST_RUN_SECONDS
        or points < _LEAST_POINTS
        or run < _LEAST_TRIALS * (1 + 2 * candidates.subspace.is_streamed) * candidates.baseline[1]
    ):
        return Choice(
            Plan(), "the job is too small to repay planning", reference
        ), candidates.reference
    search = _Search(candidates, points, started, run)
    start = next(filter(search.attempt, search.guesses()), None)
    if start and not candidates.replica.objective.half_weights:
        search.climb(start)
    return search.winner(reference, verified)


def reason(error: Exception) -> str:
    """Why a path was dropped. A fault of the device is no reason, and is raised again."""
    if is_device_fault(error):
        raise error
    if isinstance(error, Refusal):
        return str(error)
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


class _Search:
    def __init__(self, candidates: Candidates, points: int, started: float, run: float) -> None:
        self._candidates, self._points, self._started = candidates, points, started
        self._device = candidates.replica.device.type
        self._survey = survey(candidates.replica, next(iter(candidates.head().values()))[0])
        tracing = candidates.forms * self._survey.operations * _SECONDS_TO_TRACE
        self._repays_tracing = tracing < run / 3
        objective, subspace = candidates.replica.objective, candidates.subspace
        self._may_regroup = self._survey.is_by_sample and not (
            objective.inferred.random or objective.state == "carry"
        )
        self._weight_bytes = stack_bytes(subspace.stacks) // (subspace.directions + 1)
        self._may_trim = (
            self._may_regroup
            and not objective.half_weights
            and padding_share(objective, *next(iter(candidates.splits.values()))[0]) > _MUCH_PADDING
        )
        self._may_transform = (
            self._survey.suits_winograd
            and self._device == "cpu"
            and objective.working_bytes
            < min(_MOST_TRANSFORMED_BYTES, candidates.replica.budget() / 4)
        )
        self._costs: dict[Plan, float] = {}
        self._refused: dict[Plan, str] = {}
        self._trial_seconds = math.inf

    def guesses(self) -> Iterator[Plan]:
        for plan in self._untrimmed_guesses():
            if self._may_trim:
                yield replace(plan, trimmed=True)
            yield plan

    def _untrimmed_guesses(self) -> Iterator[Plan]:
        """A plan whose activations fit the cache, then plainer ones for models that defeat it."""
        if self._candidates.replica.objective.half_weights:  # Any other would round differently.
            yield Plan(standing=True)
            return
        found, is_cpu = self._survey, self._device == "cpu"
        # Each slice reads all the weights, so large weights call for large slices.
        fitting = max(_WORKING_BYTES[self._device], self._weight_bytes) / found.bytes_per_sample
        if found.convolutional:
            points = self._allowed(8) if found.channels < _VECTOR_WIDTH and not is_cpu else 1
        else:
            samples = self._candidates.total if self._may_regroup else self._candidates.batch_size
            per_point = samples + self._weight_bytes / found.bytes_per_sample
            points = 1 if found.is_recurrent else self._allowed(_power_of_two(fitting / per_point))
            points = 1 if is_cpu and points < _FEW_POINTS else points
        wanted = self._native_samples(fitting) if is_cpu and points == 1 else fitting / points
        plan = Plan(
            traced=True,
            points=points,
            samples=self._samples(wanted),
            channels_last=found.convolutional,
            linear=True,
            native=is_cpu,
            onednn=is_cpu and self._candidates.forms <= _MOST_ONEDNN_FORMS,
            winograd=self._may_transform and points == 1,
            cuda_graph=not (is_cpu or self._candidates.subspace.is_streamed),
        )
        simpler = replace(plan, points=1, samples=self._samples(fitting), cuda_graph=False)
        if self._repays_tracing:
            yield plan
            yield simpler
            yield (simpler := replace(simpler, winograd=False))
            yield replace(simpler, samples=None)
            yield replace(simpler, native=False, onednn=False, linear=False)
        yield (
            plan := Plan(standing=True, samples=simpler.samples, channels_last=found.convolutional)
        )
        yield replace(plan, channels_last=False)
        yield replace(plan, samples=None)
        yield Plan(standing=True)
        yield replace(plan, standing=False)

    def _native_samples(self, fitting: float) -> float:
        """Our kernels keep to the cache themselves, so slices may grow until calls cost little."""
        total = self._candidates.total
        repaying = (
            self._survey.operations * _SECONDS_OF_WORK * total / self._candidates.cost(Plan())
        )
        growth = 1 if self._may_trim else 2 if self._survey.convolutional else 4
        wanted = min(max(fitting, repaying), growth * fitting)
        return min(wanted, total * self._points / _SLICES_IN_A_RUN)

    def _samples(self, limit: float) -> int | None:
        """None where the batches would stay as they are."""
        size, total = self._candidates.batch_size, self._candidates.total
        samples = min(_power_of_two(limit), _power_of_two(2 * total - 1))
        is_the_same = size <= samples and min(samples, total) < 2 * size
        return samples if self._may_regroup and not is_the_same else None

    def _allowed(self, points: int) -> int:
        if (
            self._candidates.replica.objective.batchnorm_split
            or self._candidates.subspace.is_streamed
        ):
            return 1
        room = _power_of_two(64 * _WORKING_BYTES[self._device] / self._weight_bytes)
        return max(1, min(points, room, _MOST_POINTS, _power_of_two(self._points)))

    def _neighbours(self, plan: Plan) -> Iterator[Plan]:
        samples = plan.samples or _power_of_two(2 * self._candidates.batch_size - 1)

        def sized(samples: int, points: int) -> Plan:
            points = self._allowed(points) if plan.traced and not self._survey.is_recurrent else 1
            winograd = plan.winograd and points == 1
            return replace(plan, samples=self._samples(samples), points=points, winograd=winograd)

        if self._may_transform and plan.native and plan.points == 1 and not plan.winograd:
            yield replace(plan, winograd=True)
        if plan.trimmed:  # Fewer samples have more padding in common.
            yield sized(samples // 2, plan.points)
        yield sized(samples * 2, plan.points)
        if plan.points < _FEW_POINTS:  # With more, fewer points shrink a call at no cost.
            yield sized(samples // 2, plan.points)
            yield sized(samples // 4, plan.points * 4)
        if plan.points > 1:
            yield sized(samples * plan.points, 1)
            yield sized(samples, plan.points * 2)
            yield sized(samples, plan.points // 2)
        if plan.points >= _FEW_POINTS or self._device == "cuda":
            yield sized(samples, plan.points * 8)
        if plan.traced and self._device == "cpu":
            yield replace(plan, native=not plan.native, winograd=False)
            yield replace(
                plan, onednn=not plan.onednn and self._candidates.forms <= _MOST_ONEDNN_FORMS
            )
        if self._survey.convolutional:
            yield replace(plan, onednn=False, winograd=False, channels_last=not plan.channels_last)
        if plan.traced:
            yield replace(plan, winograd=False)
            yield replace(plan, linear=not plan.linear)
            yield replace(plan, cuda_graph=self._device == "cuda" and not plan.cuda_graph)

    def attempt(self, plan: Plan) -> bool:
        """Time a plan that has not been tried. False if it cannot run."""
        if plan == Plan() or plan in self._costs or plan in self._refused:
            return False
        started = time.perf_counter()
        try:
            cost = self._candidates.cost(plan)
            # A plan's first runs may wait for memory, and much hangs on the first plan.
            if not self._costs and 0.9 < cost / self._candidates.cost(Plan()) < 2:
                cost = min(cost, self._candidates.cost(plan))
        except Exception as error:  # Whatever stops a fast path, the reference remains.
            self._refused[plan] = reason(error)
            return False
        # Verifying it takes one more pass.
        self._costs[plan] = cost + (cost + self._candidates.setup_seconds(plan)) / self._points
        # The least, since the first use of a path may pay for imports.
        self._trial_seconds = min(self._trial_seconds, time.perf_counter() - started)
        return True

    def _can_afford_trial(self) -> bool:
        # One trial, and as much again for checking the winner.
        spent = time.perf_counter() - self._started + 2 * self._trial_seconds
        return spent < SHARE_OF_RUN * min(self._costs.values()) * self._points

    def climb(self, best: Plan) -> None:
        if best.traced and self._costs[best] > _NOISE * self._candidates.cost(Plan()):
            any(self.attempt(plan) for plan in self.guesses() if not plan.traced)
        pending = self._neighbours(best)
        while self._can_afford_trial() and (plan := next(pending, None)):
            if self.attempt(plan) and self._costs[plan] < _NOISE * self._costs[best]:
                best, pending = plan, self._neighbours(plan)
        has_compiler = shutil.which("c++") is not None
        repays = self._costs[best] * self._points > _LEAST_COMPILED_RUN_SECONDS
        if best.traced and best.points == 1 and has_compiler and repays:
            self.attempt(replace(best, compiled=True, native=False, onednn=False, winograd=False))

    def winner(
        self, reference: float, verified: Callable[[Plan], EvaluationPath]
    ) -> tuple[Choice, EvaluationPath]:
        guesses, failures = self.guesses(), 0
        while self._costs:
            plan = min(self._costs, key=self._costs.__getitem__)
            cost = self._costs[plan]
            if cost > _NOISE * reference:
                break
            try:
                path = verified(plan)
            except Exception as error:
                self._refused[plan] = reason(error)
                del self._costs[plan]
                failures += 1
                if failures == 2:  # Its neighbours are likely to share its fault.
                    self._costs.clear()
                if not self._costs:
                    next(filter(self.attempt, guesses), None)
                continue
            why = (
                f"the fastest of {len(self._costs)} plans timed, at about {duration(cost)} a point "
                f"against the reference's {duration(reference)}"
            )
            return Choice(plan, why + self._first_refusal(), cost), path
        why = "no other plan was both right and faster" + self._first_refusal()
        return Choice(Plan(), why, reference), self._candidates.reference

    def _first_refusal(self) -> str:
        return next((f"; dropped ({plan}): {why}" for plan, why in self._refused.items()), "")


def _power_of_two(limit: float) -> int:
    return 1 << max(0, math.floor(math.log2(max(limit, 1))))
