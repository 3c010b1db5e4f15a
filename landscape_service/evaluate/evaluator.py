"""Turns points into tallies on the fastest path that is right, and steps down if that fails."""

import logging
import math
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from landscape_service.core.aliases import UserBatch
from landscape_service.core.grid import Floats
from landscape_service.core.scratch import LARGE_BYTES
from landscape_service.core.stacks import dense_bytes
from landscape_service.core.subspace import Subspace
from landscape_service.core.tally import Tally
from landscape_service.evaluate.assumptions import AssumptionChecker, require_no_state
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.early_checks import EarlyChecks
from landscape_service.evaluate.feed import ByteBudget, DeviceBatches, UserSplits
from landscape_service.evaluate.ladder import LEAST_POINTS, climb
from landscape_service.evaluate.path import (
    PathResults,
    PointError,
    ReferencePath,
    at_point,
    tally_of,
    why_dropped,
)
from landscape_service.evaluate.plan import ColumnErrors, Plan, PlanChoice
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.residency import on_worker
from landscape_service.evaluate.tf32 import Arithmetic
from landscape_service.evaluate.trials import FEW_SAMPLES, PathTrials
from landscape_service.evaluate.verify import ReferenceOutputs
from landscape_service.objective.objective import Batch

__all__ = ["Evaluator", "PointError"]

log = logging.getLogger(__name__)


class Evaluator(EarlyChecks):
    """Evaluates points of one subspace. It runs the reference until it is tuned, or adopts a plan.

    A plan that later fails, or disagrees with the reference, loses rungs until it is right.
    """

    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        probes: Floats,
        arithmetic: Arithmetic | None = None,
        part: UserSplits | None = None,
    ) -> None:
        """`probes` are the points at which fast paths are tried: see `probe_points`.

        `part` stands in for the job's own batches.
        """
        placed = on_worker(subspace, replica)
        self._probes = probes
        self._probe_row = placed.rows(probes[:1])
        trials = PathTrials(replica, placed, probes, arithmetic or Arithmetic(), part)
        super().__init__(replica, placed, trials, dense_bytes(subspace.stacks) > LARGE_BYTES)
        self.choice = PlanChoice(Plan(), "planning was skipped", math.nan)
        self._verified_plan = Plan()

    def on_part(self, part: UserSplits) -> "Evaluator":
        """Makes an evaluator for other batches than the job's own. It does not try TF32."""
        arithmetic = replace(self._trials.arithmetic, steps=())
        return Evaluator(self._replica, self.subspace, self._probes, arithmetic, part)

    @property
    def seconds_on_weights(self) -> float:
        """Seconds to form a point's weights for a range of batches, which uses no CUDA graph."""
        return self._trials.seconds_on_weights(self.choice.plan.without("cuda_graph"))

    # Choosing a plan

    def tune(self, points: int, on_all_data: bool = True, points_in_all: int = 0) -> None:
        """Chooses a path for `points` points. Without `on_all_data`, `check` must follow."""
        with warnings.catch_warnings(action="ignore"):  # They are about paths that may not be used.
            try:
                if math.isnan(self.rough_cost) and points >= LEAST_POINTS:
                    seconds = self._expected_on_all_data.seconds
                    self._trials.saw_reference(self._trials.splits, seconds)
                self._choose(climb(self._trials, points, points_in_all))
                if on_all_data and self.choice.plan != Plan():
                    self._verify(self._expected_on_all_data)
            except Exception as error:
                # A fault of the user's code comes up again in the sweep, with its point.
                self._choose_reference(f"planning stopped at {why_dropped(error)}")

    def adopt(self, plan: Plan, why: str = "asked for", errors: ColumnErrors | None = None) -> None:
        """Uses this plan, or raises if it is not right on the start of the data.

        `errors` are those of its TF32, if they have been measured for this job.
        """
        with warnings.catch_warnings(action="ignore"):
            cost = self._trials.cost(plan)
            errors = errors or self._trials.tf32_errors(plan)
            self._choose(PlanChoice(plan, why, cost, errors))

    def try_to_adopt(self, plan: Plan, why: str, errors: ColumnErrors | None = None) -> bool:
        """Uses a plan that was chosen elsewhere. Says whether it is right here too."""
        if self._trials.is_large and not plan.tf32:  # It is verified before its first value.
            self._choose(PlanChoice(plan, why, math.nan))
            return True
        try:
            self.adopt(plan, why, errors)
        except Exception as error:
            self._choose_reference(f"dropped ({plan}): {why_dropped(error)}")
        return self.choice.plan == plan

    def _choose(self, choice: PlanChoice) -> None:
        """Changes to a plan that has yet to be verified on the job's own batches."""
        self.choice = choice
        self._verified_plan = Plan()

    def _choose_reference(self, reason: str) -> None:
        self._choose(PlanChoice(Plan(), reason, math.nan))

    # Evaluating

    def __call__(self, points: Floats, span: range | None = None) -> Tally:
        """Tallies these points, on all the batches or on those in `span`."""
        if self._verified_plan != self.choice.plan:
            # Other workers have verified it on all the data.
            with at_point(0), suppress(torch.OutOfMemoryError):
                self._verify(self._expected_on_first_batch())
            self._verified_plan = self.choice.plan
        tally = self._tally(self.subspace.rows(points), span)
        plan = self.choice.plan
        is_watched = plan.tf32 and span is None and self._trials.arithmetic.steps
        if is_watched and (why := _failure(self._trials.tf32.watch, points, tally.values)):
            log.warning("A worker dropped (TF32): %s.", why)
            self._choose(replace(self.choice, plan=plan.without("tf32"), tf32_errors={}))
            return self(points)
        return tally

    def _tally(self, rows: Tensor, span: range | None) -> Tally:
        """Calls the path on one block of points after another, changing the plan where it fails."""
        results: list[PathResults] = []
        done = 0
        while done < len(rows):
            block = rows[done : done + self.choice.plan.points]
            try:
                results.append(self._trials.path(self.choice.plan)(block, span))
                done += len(block)
            except Exception as error:
                with at_point(done):
                    self._recover(error, block, span)
        return tally_of(results, self._replica.objective)

    def on_other_data(self, point: Floats, split: str, batches: Sequence[UserBatch]) -> Tally:
        """Tallies `batches` in place of one split, by the reference. Other splits get no values."""
        replica = self._replica
        objective = replica.objective
        no_room = ByteBudget(0)
        splits: dict[str, Sequence[Batch]] = {
            split: DeviceBatches(
                batches, split, objective.inferred, replica.device, no_room, no_room
            )
        }
        source = objective.batchnorm_split
        if source and source != split:
            splits[source] = replica.splits[source]
        with at_point(0):
            path = ReferencePath(replica, self.subspace, splits)
            results = path(self.subspace.rows(point[None]), range(len(batches)))
        return tally_of([results], objective)

    # Verifying

    def allows_tf32_errors(self, errors: Mapping[str, float]) -> bool:
        """Whether values with these relative errors would meet TF32's rule on this grid."""
        return self._trials.tf32.allows(errors)

    def check(self, point: Floats, span: range | None = None) -> Tally:
        """Tallies the verification point by the reference.

        The same pass verifies what was inferred, and drops a rung that disagrees.
        """
        rows = self.subspace.rows(point[None])
        is_fast = self.choice.plan != Plan()
        try:
            with at_point(0), AssumptionChecker(self._replica, self.tolerance) as checker:
                observed = replace(self._reference, observe=partial(checker.observe, span))
                expected = ReferenceOutputs(observed, rows, span, with_excerpts=is_fast)
        except PointError as error:
            if not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            # Only smaller slices fit, so the start of the data must do as their proof.
            return self(point[None], span)
        if checker.has_seen_state and self._replica.objective.state is None:
            require_no_state(self._reference, rows, span, self.tolerance)
        if is_fast:
            self._verify(expected)
        return tally_of(expected.results[:1], self._replica.objective)

    @cached_property
    def _expected_on_all_data(self) -> ReferenceOutputs:
        return ReferenceOutputs(self._reference, self._probe_row)

    def _expected_on_first_batch(self) -> ReferenceOutputs:
        return ReferenceOutputs(self._reference, self._probe_row, range(1))

    def _verify(self, expected: ReferenceOutputs) -> None:
        """Verifies the very path that is to make the values, and drops a rung that spoils it."""
        test = partial(self._trials.verify, expected=expected)
        if why := _failure(test, self.choice.plan):
            self._step_down(why, test)
        self._verified_plan = self.choice.plan

    # Recovering from a plan that failed

    def _step_down(self, why: str, test: Callable[[Plan], object]) -> str:
        """Drops the highest rung without which the plan passes `test`, or else all of them.

        Returns a note of what was dropped, and `why`.
        """
        failed = self.choice
        errors: ColumnErrors = {}

        def test_with_tf32(plan: Plan) -> None:
            test(plan)
            errors.update(self._trials.tf32_errors(plan))

        def passes(plan: Plan) -> bool:
            return plan == Plan() or not _failure(test_with_tf32, plan)

        lower = next(filter(passes, failed.plan.fallbacks()), Plan())
        note = f"dropped ({failed.plan.beyond(lower)}): {why}"
        reason = f"{failed.reason}; {note}"
        self._choose(PlanChoice(lower, reason, failed.seconds_per_point, errors))
        return note

    def _recover(self, error: Exception, block: Tensor, span: range | None) -> None:
        """Changes to a plan that can evaluate `block`. Raises if the fault is not the plan's."""
        traceback.clear_frames(error.__traceback__)  # They hold the activations.
        self._trials.release()
        if isinstance(error, torch.OutOfMemoryError) and self._shrink(block, span):
            return
        if self.choice.plan == Plan() or is_device_fault(error):
            raise error
        expected = self._expected_on_first_batch()
        self._reference(block[:1], span)  # If the user's code fails here, this says so.

        def test(plan: Plan) -> None:
            self._trials.path(plan)(block[: plan.points], span)
            self._trials.verify(plan, expected)

        note = self._step_down(why_dropped(error), test)
        log.warning("A worker %s.", note)
        self._verified_plan = self.choice.plan

    def _shrink(self, block: Tensor, span: range | None) -> bool:
        """Changes to the fastest plan that needs less memory and is right. Says whether one is."""
        choice = self.choice
        can_cut_batches = not _failure(self._trials.cost, Plan(samples=FEW_SAMPLES // 2))

        def test(plan: Plan) -> None:
            self._trials.cost(plan)
            self._trials.path(plan)(block[: plan.points], span)

        for plan in choice.plan.lighter(self._trials.size.batch_size):
            if plan.samples != choice.plan.samples and not can_cut_batches:
                continue
            if not _failure(test, plan):
                log.warning("A worker ran out of memory. Its path is now: %s.", plan)
                self.choice = replace(choice, plan=plan, reason="a larger plan ran out of memory")
                self._verified_plan = plan
                return True
        return False


def _failure(test: Callable[..., object], *args: object) -> str | None:
    """Why `test(*args)` fails, or None if it passes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            test(*args)
    except Exception as error:
        return why_dropped(error)
    return None
