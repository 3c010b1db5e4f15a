"""From points to tallies, on the fastest path that is right."""

import math
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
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
from landscape_service.core.subspace import Subspace, stack_bytes
from landscape_service.core.tally import Tally
from landscape_service.evaluate.autotune import choose, reason
from landscape_service.evaluate.candidates import Candidates
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.examination import Examination, require_no_state
from landscape_service.evaluate.feed import Feed, Room, Splits, first_samples
from landscape_service.evaluate.path import EvaluationPath, ReferencePath, Refusal
from landscape_service.evaluate.plan import Choice, Plan
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.verify import Expectation

_GLIMPSE = 4  # Samples.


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
    """It runs the reference until it is tuned."""

    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        probes: Floats,
        part: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        """`probes` are the points at which fast paths are tried: see `probe_points`."""
        self._replica, self.subspace = replica, subspace.to(replica.device, 2 * replica.budget())
        self._is_large = stack_bytes(subspace.stacks) > LARGE_BYTES
        self._probes, self._is_mean = self.subspace.rows(probes), replica.objective.is_mean
        self._candidates = Candidates(replica, self.subspace, self._probes, part)
        self.on_part = partial(Evaluator, replica, self.subspace, probes)
        """Makes an evaluator for other batches than the job's own."""
        self._path: EvaluationPath = self._candidates.reference
        self.choice = Choice(Plan(), "planning was skipped", math.nan)

    @property
    def tolerance(self) -> float:
        return self._candidates.tolerance

    def tune(self, points: int, on_all_data: bool = True) -> None:
        """Choose a path for `points` points. Without `on_all_data`, `check` must follow."""
        verified = self._verified if on_all_data else self._candidates.path
        with warnings.catch_warnings(action="ignore"):  # They are about paths that may not be used.
            try:
                self.choice, self._path = choose(self._candidates, points, verified)
            except Exception as error:
                # A fault of the user's code comes up again in the sweep, with its point.
                self._fall_back(f"planning stopped at {reason(error)}")

    def _verified(self, plan: Plan) -> EvaluationPath:
        path = self._candidates.path(plan)
        self._candidates.verify(plan, path, self._on_all_data)
        return path

    @cached_property
    def _on_all_data(self) -> Expectation:
        return Expectation(self._candidates.reference, self._probes[:1])

    def adopt(self, plan: Plan, why: str = "asked for") -> None:
        """Use this plan, or raise if it is not right on the start of the data."""
        with warnings.catch_warnings(action="ignore"):
            cost = self._candidates.cost(plan)
            self._path, self.choice = self._candidates.path(plan), Choice(plan, why, cost)

    def try_to_adopt(self, plan: Plan, why: str) -> bool:
        try:
            self.adopt(plan, why)
        except Exception as error:
            self._fall_back(f"dropped ({plan}): {reason(error)}")
        return self.choice.plan == plan

    def _fall_back(self, why: str) -> None:
        self._path = self._candidates.reference
        self.choice = replace(self.choice, plan=Plan(), reason=why)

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
        started = time.perf_counter()
        with _at_point(0):
            found = ReferencePath(self._replica, self.subspace, data)(
                self.subspace.rows(point[None])
            )
        tally = self._tally([found])
        self._candidates.saw_reference(data, time.perf_counter() - started)
        return tally

    @property
    def rough_cost(self) -> float:
        """Seconds for a point by the reference, once `on_first_batches` has run."""
        return self._candidates.seen_cost()

    def looks_plain(self, point: Floats, centre: Floats) -> bool:
        """From a few samples: its values are finite, move, and repeat, and it keeps no state."""
        if self._is_large or self._candidates.batch_size < 2 * _GLIMPSE:  # It would save nothing.
            return False
        few = first_samples(self._first_batches, _GLIMPSE)
        with suppress(PointError), Examination(self._replica, self.tolerance) as examination:
            found, origin, again = (
                self._timed(few, each).values for each in (point, centre, point)
            )
            is_sound = np.isfinite([found, origin]).all() and (found != origin).any()
            return bool(is_sound and (found == again).all() and not examination.sees_state())
        return False

    def watching_first_batches(self, point: Floats) -> tuple[Tally, bool]:
        """With whether that changed the model."""
        with Examination(self._replica, self.tolerance) as examination:
            return self.on_first_batches(point), examination.sees_state()

    def require_defined(self, point: Floats) -> None:
        """For a model that changes: early, on a few batches, what `check` does on them all."""
        few = {
            name: [batches[n] for n in dict.fromkeys([0, 1, len(batches) - 1])]
            for name, batches in self._replica.splits.items()
            if len(batches) > 1
        }
        if few and self._replica.objective.state is None:
            require_no_state(
                replace(self._candidates.reference, splits=few),
                self.subspace.rows(point[None]),
                None,
                self.tolerance,
            )

    def check(self, point: Floats, span: range | None = None) -> Tally:
        """The reference's tally. Verifies what was inferred, and drops a path that disagrees."""
        rows, plan, reference = (
            self.subspace.rows(point[None]),
            self.choice.plan,
            self._candidates.reference,
        )
        try:
            with _at_point(0), Examination(self._replica, self.tolerance) as examination:
                observed = replace(reference, observe=partial(examination.observe, span))
                expected = Expectation(observed, rows, span, is_needed=plan != Plan())
        except PointError as error:
            if not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            # Only smaller slices fit, so the start of the data must do as their proof.
            return self(point[None], span)
        if examination.has_seen_state and self._replica.objective.state is None:
            require_no_state(reference, rows, span, self.tolerance)
        try:
            with warnings.catch_warnings(action="ignore"):
                if plan != Plan():
                    self._candidates.verify(plan, self._path, expected)
        except Exception as error:
            self._fall_back(f"dropped ({plan}): {reason(error)}")
        return self._tally(expected.results[:1])

    def on_other_data(self, point: Floats, split: str, batches: Sequence[Any]) -> Tally:
        """By the reference, with `batches` in place of one split. Only its columns have values."""
        replica = self._replica
        splits: dict[str, Any] = {
            split: Feed(batches, split, replica.objective.inferred, replica.device, Room(0))
        }
        source = replica.objective.batchnorm_split
        splits = splits | ({source: replica.splits[source]} if source and source != split else {})
        with _at_point(0):
            path = ReferencePath(replica, self.subspace, splits)
            return self._tally([path(self.subspace.rows(point[None]), range(len(batches)))])

    def __call__(self, points: Floats, span: range | None = None) -> Tally:
        rows, done = self.subspace.rows(points), 0
        results: list[list[Tensor]] = []
        while done < len(rows):
            block = rows[done : done + self.choice.plan.points]
            try:
                results.append(self._path(block, span))
            except torch.OutOfMemoryError as error:
                traceback.clear_frames(error.__traceback__)  # They hold the activations.
                if self._shrink():
                    continue
                raise PointError(done) from error
            except Refusal as refusal:
                self._fall_back(f"dropped ({self.choice.plan}): {refusal}")
                continue
            except Exception as error:
                if self.choice.plan == Plan() or is_device_fault(error):
                    raise PointError(done) from error
                for index, row in enumerate(block, start=done):
                    with _at_point(index):
                        results.append(self._candidates.reference(row[None], span))
            done += len(block)
        return self._tally(results)

    def _shrink(self) -> bool:
        plan: Plan | None = self.choice.plan
        while plan and (plan := plan.halved(self._candidates.batch_size)):
            if self.try_to_adopt(plan, "a larger plan ran out of memory"):
                return True
        return False

    def _tally(self, results: list[list[Tensor]]) -> Tally:
        totals, counts = ([result[part] for result in results] for part in (0, 1))
        if all(count.stride(0) == 0 for count in counts):  # They do not depend on the point.
            counts = [counts[0][:1]]
        return Tally(
            torch.cat(totals).cpu().numpy(), torch.cat(counts).cpu().numpy(), self._is_mean
        )
