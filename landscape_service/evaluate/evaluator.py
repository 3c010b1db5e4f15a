"""From points to tallies, on the fastest path that is right."""

import logging
import math
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.core.scratch import LARGE_BYTES
from landscape_service.core.stacks import dense_bytes
from landscape_service.core.subspace import Subspace
from landscape_service.core.tally import Tally
from landscape_service.evaluate.assumptions import AssumptionChecker, require_no_state
from landscape_service.evaluate.device import is_device_fault, timed
from landscape_service.evaluate.feed import ByteBudget, DeviceBatches, Splits, first_samples
from landscape_service.evaluate.ladder import LEAST_POINTS, climb
from landscape_service.evaluate.path import ReferencePath, tally_of, why_dropped
from landscape_service.evaluate.plan import Plan, PlanChoice
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.residency import on_worker
from landscape_service.evaluate.tf32 import Arithmetic
from landscape_service.evaluate.trials import FEW_SAMPLES, PathTrials
from landscape_service.evaluate.verify import ReferenceOutputs
from landscape_service.objective.scores import JITTER

Errors = dict[str, float]

log = logging.getLogger(__name__)


class PointError(Exception):
    """The reference failed at the point with this index. The cause is the user's exception."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.index = index


@contextmanager
def _at_point(index: int) -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        raise PointError(index) from error


class Evaluator:
    """It runs the reference until it is tuned, or adopts a plan."""

    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        probes: Floats,
        arithmetic: Arithmetic | None = None,
        part: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        """`probes` are the points at which fast paths are tried: see `probe_points`."""
        self._replica, self.subspace = replica, on_worker(subspace, replica)
        self._is_large = dense_bytes(subspace.stacks) > LARGE_BYTES
        self._probe, arithmetic = self.subspace.rows(probes[:1]), arithmetic or Arithmetic()
        self._trials = PathTrials(replica, self.subspace, probes, arithmetic, part)
        self._reference = self._trials.reference
        self.on_part = partial(
            Evaluator, replica, self.subspace, probes, replace(arithmetic, steps=())
        )
        """Makes an evaluator for other batches than the job's own."""
        self.choice = PlanChoice(Plan(), "planning was skipped", math.nan)
        self._verified = Plan()

    @property
    def tolerance(self) -> float:
        """How far two right evaluations may differ, TF32 aside."""
        return self._trials.tolerance(Plan())

    def tune(self, points: int, on_all_data: bool = True, points_in_all: int = 0) -> None:
        """Chooses a path for `points` points. Without `on_all_data`, `check` must follow."""
        with warnings.catch_warnings(action="ignore"):  # They are about paths that may not be used.
            try:
                if math.isnan(self.rough_cost) and points >= LEAST_POINTS:
                    self._trials.saw_reference(self._trials.splits, self._on_all_data.seconds)
                self._choose(climb(self._trials, points, points_in_all))
                if on_all_data and self.choice.plan != Plan():
                    self._verify(self._on_all_data)
            except Exception as error:
                # A fault of the user's code comes up again in the sweep, with its point.
                self._choose(
                    PlanChoice(Plan(), f"planning stopped at {why_dropped(error)}", math.nan)
                )

    @cached_property
    def _on_all_data(self) -> ReferenceOutputs:
        return ReferenceOutputs(self._reference, self._probe)

    def _choose(self, choice: PlanChoice) -> None:
        self.choice, self._verified = choice, Plan()

    def adopt(self, plan: Plan, why: str = "asked for", errors: Errors | None = None) -> None:
        """Uses this plan, or raises if it is not right on the start of the data.

        `errors` are those of its TF32, if they have been measured for this job.
        """
        with warnings.catch_warnings(action="ignore"):
            cost = self._trials.cost(plan)
            self._choose(PlanChoice(plan, why, cost, errors or self._trials.tf32_errors(plan)))

    def try_to_adopt(self, plan: Plan, why: str, errors: Errors | None = None) -> bool:
        """Uses a plan that was chosen elsewhere. Says whether it is right here too."""
        if self._trials.is_large and not plan.tf32:  # It is verified before its first value.
            self._choose(PlanChoice(plan, why, math.nan))
            return True
        try:
            self.adopt(plan, why, errors)
        except Exception as error:
            self._choose(PlanChoice(Plan(), f"dropped ({plan}): {why_dropped(error)}", math.nan))
        return self.choice.plan == plan

    def _verify(self, expected: ReferenceOutputs) -> None:
        """Verifies the very path that is to make the values, and drops a rung that spoils it."""
        test = partial(self._trials.verify, expected=expected)
        if why := _failure(test, self.choice.plan):
            self._step_down(why, test)
        self._verified = self.choice.plan

    def _step_down(self, why: str, test: Callable[[Plan], object]) -> str:
        """Drops the highest rung without which the plan passes `test`, or else all. Says which."""
        failed, errors = self.choice, Errors()

        def full_test(plan: Plan) -> None:
            test(plan)
            errors.update(self._trials.tf32_errors(plan))

        passing = (p for p in failed.plan.fallbacks() if p == Plan() or not _failure(full_test, p))
        lower = next(passing, Plan())
        note = f"dropped ({failed.plan.beyond(lower)}): {why}"
        self._choose(
            PlanChoice(lower, f"{failed.reason}; {note}", failed.seconds_per_point, errors)
        )
        return note

    @property
    def _first_batches(self) -> Splits:
        return {name: [batches[0]] for name, batches in self._replica.splits.items()}

    def on_first_batches(self, point: Floats) -> Tally:
        """Every metric by the reference, quickly, for comparing one evaluation with another."""
        if self._is_large:
            with suppress(PointError):  # Not every model takes part of a batch.
                return self._timed(first_samples(self._first_batches, 1), point)
        return self._timed(self._first_batches, point)

    def _timed(self, data: Splits, point: Floats) -> Tally:
        path = ReferencePath(self._replica, self.subspace, data)
        with _at_point(0):
            call = partial(path, self.subspace.rows(point[None]))
            found, seconds = timed(self._replica.device, call)
        self._trials.saw_reference(data, seconds)
        return tally_of([found], self._replica.objective)

    @property
    def rough_cost(self) -> float:
        """Seconds for a point by the reference, once `on_first_batches` has run."""
        return self._trials.reference_cost

    @property
    def seconds_on_weights(self) -> float:
        """For forming a point's weights. A range of batches runs without a CUDA graph."""
        return self._trials.seconds_on_weights(self.choice.plan.without("cuda_graph"))

    def looks_plain(self, point: Floats, centre: Floats) -> bool:
        """From a few samples: its values are finite, move, and repeat, and it keeps no state."""
        if self._is_large or self._trials.size.batch_size < 2 * FEW_SAMPLES:  # No saving.
            return False
        few = first_samples(self._first_batches, FEW_SAMPLES)
        with suppress(PointError), AssumptionChecker(self._replica, self.tolerance) as checker:
            found, origin, again = (
                self._timed(few, each).values for each in (point, centre, point)
            )
            is_sound = np.isfinite([found, origin]).all() and (found != origin).any()
            return bool(is_sound and (found == again).all() and not checker.sees_state())
        return False

    def ignores_its_weights(self, probes: Floats) -> bool:
        """Whether all the data gives the same values at every probe, and with NaN for weights."""
        rows = self.subspace.rows(np.vstack([probes, np.full_like(probes[0], np.nan)]))
        with suppress(Exception):  # Then it has noticed them.
            values = (
                tally_of([self._reference(row[None])], self._replica.objective).values
                for row in rows
            )
            first = next(values)
            return all(np.allclose(each, first, rtol=JITTER, atol=0) for each in values)
        return False

    def watching_first_batches(self, point: Floats) -> tuple[Tally, bool]:
        """With whether that changed the model."""
        with AssumptionChecker(self._replica, self.tolerance) as checker:
            return self.on_first_batches(point), checker.sees_state()

    def require_defined(self, point: Floats) -> None:
        """For a model that changes: early, on a few batches, what `check` does on them all."""
        few = {
            name: [batches[n] for n in dict.fromkeys([0, 1, len(batches) - 1])]
            for name, batches in self._replica.splits.items()
            if len(batches) > 1
        }
        if few and self._replica.objective.state is None:
            require_no_state(
                replace(self._reference, splits=few),
                self.subspace.rows(point[None]),
                None,
                self.tolerance,
            )

    def check(self, point: Floats, span: range | None = None) -> Tally:
        """The reference's tally. Verifies what was inferred, and drops a path that disagrees."""
        rows, reference = self.subspace.rows(point[None]), self._reference
        is_fast = self.choice.plan != Plan()
        try:
            with _at_point(0), AssumptionChecker(self._replica, self.tolerance) as checker:
                observed = replace(reference, observe=partial(checker.observe, span))
                expected = ReferenceOutputs(observed, rows, span, is_needed=is_fast)
        except PointError as error:
            if not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            # Only smaller slices fit, so the start of the data must do as their proof.
            return self(point[None], span)
        if checker.has_seen_state and self._replica.objective.state is None:
            require_no_state(reference, rows, span, self.tolerance)
        if is_fast:
            self._verify(expected)
        return tally_of(expected.results[:1], self._replica.objective)

    def on_other_data(self, point: Floats, split: str, batches: Sequence[Any]) -> Tally:
        """By the reference, with `batches` in place of one split. Only its columns have values."""
        replica = self._replica
        no_room = ByteBudget(0), ByteBudget(0)
        other = DeviceBatches(batches, split, replica.objective.inferred, replica.device, *no_room)
        splits: dict[str, Any] = {split: other}
        source = replica.objective.batchnorm_split
        splits = splits | ({source: replica.splits[source]} if source and source != split else {})
        with _at_point(0):
            path = ReferencePath(replica, self.subspace, splits)
            found = path(self.subspace.rows(point[None]), range(len(batches)))
        return tally_of([found], replica.objective)

    def __call__(self, points: Floats, span: range | None = None) -> Tally:
        if self._verified != self.choice.plan:  # Other workers have verified it on all the data.
            with _at_point(0), suppress(torch.OutOfMemoryError):
                self._verify(ReferenceOutputs(self._reference, self._probe, range(1)))
            self._verified = self.choice.plan
        rows, done = self.subspace.rows(points), 0
        results: list[list[Tensor]] = []
        while done < len(rows):
            block = rows[done : done + self.choice.plan.points]
            try:
                results.append(self._trials.path(self.choice.plan)(block, span))
                done += len(block)
            except Exception as error:
                with _at_point(done):
                    self._recover(error, block, span)
        tally, plan = tally_of(results, self._replica.objective), self.choice.plan
        is_watched = plan.tf32 and span is None and self._trials.arithmetic.steps
        if is_watched and (why := _failure(self._trials.tf32.watch, points, tally.values)):
            log.warning("A worker dropped (TF32): %s.", why)
            self._choose(replace(self.choice, plan=plan.without("tf32"), tf32_errors={}))
            return self(points)
        return tally

    def _recover(self, error: Exception, block: Tensor, span: range | None) -> None:
        """Changes to a plan that can evaluate `block`. Raises if the fault is not the plan's."""
        traceback.clear_frames(error.__traceback__)  # They hold the activations.
        self._trials.release()
        if isinstance(error, torch.OutOfMemoryError) and self._shrink(block, span):
            return
        if self.choice.plan == Plan() or is_device_fault(error):
            raise error
        expected = ReferenceOutputs(self._reference, self._probe, range(1))
        self._reference(block[:1], span)  # If the user's code fails here, this says so.

        def test(plan: Plan) -> None:
            self._trials.path(plan)(block[: plan.points], span)
            self._trials.verify(plan, expected)

        log.warning("A worker %s.", self._step_down(why_dropped(error), test))
        self._verified = self.choice.plan

    def _shrink(self, block: Tensor, span: range | None) -> bool:
        """Changes to the fastest plan that needs less memory and is right, if there is one."""
        choice = self.choice
        can_cut = not _failure(self._trials.cost, Plan(samples=FEW_SAMPLES // 2))

        def test(plan: Plan) -> None:
            self._trials.cost(plan)
            self._trials.path(plan)(block[: plan.points], span)

        for plan in choice.plan.lighter(self._trials.size.batch_size):
            if (can_cut or plan.samples == choice.plan.samples) and not _failure(test, plan):
                log.warning("A worker ran out of memory. Its path is now: %s.", plan)
                self.choice = replace(choice, plan=plan, reason="a larger plan ran out of memory")
                self._verified = plan
                return True
        return False


def _failure(test: Callable[..., object], *args: object) -> str | None:
    """Why `test(*args)` fails, if it does."""
    try:
        with warnings.catch_warnings(action="ignore"):
            test(*args)
    except Exception as error:
        return why_dropped(error)
    return None
