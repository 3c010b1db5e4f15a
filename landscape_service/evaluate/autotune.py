"""Chooses a plan by timing: starts from a guess, and climbs while the run can pay for it."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from landscape_service.console.units import duration
from landscape_service.evaluate.candidates import Candidates
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.path import EvaluationPath, Refusal
from landscape_service.evaluate.plan import Choice, Plan
from landscape_service.evaluate.survey import survey
from landscape_service.objective import tree

SHARE_OF_RUN = 0.05
_LEAST_RUN_SECONDS = 0.5
_LEAST_COMPILED_RUN_SECONDS = 900
_NOISE = 0.97
_FEW_POINTS = 16
_MOST_POINTS = 1 << 16
_WORKING_BYTES = {"cpu": 1 << 21, "cuda": 1 << 28}


def choose(
    candidates: Candidates, points: int, verified: Callable[[Plan], EvaluationPath]
) -> tuple[Choice, EvaluationPath]:
    """The best plan for evaluating `points` points of those that `verified` lets pass."""
    started = time.perf_counter()
    reference = candidates.cost(Plan())
    run = reference * points
    if run < _LEAST_RUN_SECONDS or run * SHARE_OF_RUN < 8 * candidates.baseline[1]:
        return Choice(
            Plan(), "the job is too small to repay planning", reference
        ), candidates.reference
    search = _Search(candidates, points, started)
    if start := next(filter(search.attempt, search.guesses()), None):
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
    def __init__(self, candidates: Candidates, points: int, started: float) -> None:
        self._candidates, self._points, self._started = candidates, points, started
        self._device = candidates.replica.device.type
        self._survey = survey(candidates.replica, next(iter(candidates.data().values()))[0])
        self._weight_bytes = tree.byte_count(candidates.subspace.stacks) // (
            candidates.subspace.directions + 1
        )
        self._costs: dict[Plan, float] = {}
        self._refused: dict[Plan, str] = {}
        self._trial_seconds = math.inf

    def guesses(self) -> Iterator[Plan]:
        """A plan whose activations fit the cache, then plainer ones for models that defeat it."""
        found, batch_size = self._survey, self._candidates.batch_size
        # Each slice reads all the weights, so large weights call for large slices.
        working = max(_WORKING_BYTES[self._device], self._weight_bytes)
        fitting = _power_of_two(working / found.bytes_per_sample)
        # Proving a batch's samples independent takes some passes over it.
        passes = self._points * max(map(len, self._candidates.splits.values()))
        samples = fitting if fitting < batch_size and passes >= 24 else None
        per_point = found.bytes_per_sample * batch_size + self._weight_bytes
        points = 1 if found.convolutional else self._allowed(_power_of_two(working / per_point))
        plan = Plan(
            traced=True,
            points=points,
            samples=samples,
            channels_last=found.convolutional,
            linear=True,
            fused=points == 1 and self._device == "cpu",
            cuda_graph=self._device == "cuda",
        )
        yield plan
        yield (plan := replace(plan, points=1, fused=False, cuda_graph=False))
        yield (plan := replace(plan, linear=False))
        yield replace(plan, samples=None)
        yield (plan := replace(plan, traced=False, standing=True))
        yield replace(plan, channels_last=False)
        yield replace(plan, samples=None)
        yield Plan(standing=True)
        yield replace(plan, standing=False)

    def _allowed(self, points: int) -> int:
        room = _power_of_two(64 * _WORKING_BYTES[self._device] / self._weight_bytes)
        return max(1, min(points, room, _MOST_POINTS, _power_of_two(self._points)))

    def _neighbours(self, plan: Plan) -> Iterator[Plan]:
        batch_size = self._candidates.batch_size
        samples = plan.samples or _power_of_two(2 * batch_size - 1)

        def sized(samples: int, points: int) -> Plan:
            points = self._allowed(points) if plan.traced else 1
            slices = max(samples, 1) if samples < batch_size else None
            return replace(plan, samples=slices, points=points, fused=plan.fused and points == 1)

        if not self._survey.convolutional and plan.points < _FEW_POINTS:
            yield sized(samples // 4, plan.points * 4)
        yield sized(samples * 2, plan.points)
        yield sized(samples, plan.points * 2)
        yield sized(samples, plan.points // 2)
        if plan.points < _FEW_POINTS:  # With more, fewer points shrink a call at no cost.
            yield sized(samples // 2, plan.points)
        if plan.points > 1 or self._device == "cuda":
            yield sized(samples, plan.points * 8)
        if plan.traced and plan.points == 1 and self._device == "cpu":
            yield replace(plan, fused=not plan.fused)
        if self._survey.convolutional:
            yield replace(plan, fused=False, channels_last=not plan.channels_last)
        if plan.traced:
            yield replace(plan, linear=not plan.linear)
            yield replace(plan, cuda_graph=self._device == "cuda" and not plan.cuda_graph)

    def attempt(self, plan: Plan) -> bool:
        """Time a plan that has not been tried. False if it cannot run."""
        if plan == Plan() or plan in self._costs or plan in self._refused:
            return False
        started = time.perf_counter()
        try:
            self._costs[plan] = self._candidates.cost(plan)
        except Exception as error:  # Whatever stops a fast path, the reference remains.
            self._refused[plan] = reason(error)
            return False
        # The least, since the first use of a path may pay for imports.
        self._trial_seconds = min(self._trial_seconds, time.perf_counter() - started)
        return True

    def _can_afford_trial(self) -> bool:
        # One trial, and as much again twice over for checking the winner.
        spent = time.perf_counter() - self._started + 3 * self._trial_seconds
        return spent < SHARE_OF_RUN * min(self._costs.values()) * self._points

    def climb(self, best: Plan) -> None:
        pending = self._neighbours(best)
        while self._can_afford_trial() and (plan := next(pending, None)):
            if self.attempt(plan) and self._costs[plan] < _NOISE * self._costs[best]:
                best, pending = plan, self._neighbours(plan)
        has_compiler = shutil.which("c++") is not None
        repays = self._costs[best] * self._points > _LEAST_COMPILED_RUN_SECONDS
        if best.traced and best.points == 1 and has_compiler and repays:
            self.attempt(replace(best, compiled=True, fused=False))

    def winner(
        self, reference: float, verified: Callable[[Plan], EvaluationPath]
    ) -> tuple[Choice, EvaluationPath]:
        guesses, failures = self.guesses(), 0
        while self._costs:
            plan = min(self._costs, key=self._costs.__getitem__)
            cost = self._costs[plan]
            if cost > 0.95 * reference:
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
