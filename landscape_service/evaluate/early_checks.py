"""Quick looks at a model on its first batches, by the reference, before a path is chosen."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from landscape_service.core.grid import Floats
from landscape_service.core.subspace import Subspace
from landscape_service.core.tally import Tally
from landscape_service.evaluate.assumptions import AssumptionChecker, require_no_state
from landscape_service.evaluate.device import timed
from landscape_service.evaluate.feed import Splits, first_batches, first_samples
from landscape_service.evaluate.path import PointError, ReferencePath, at_point, tally_of
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.trials import FEW_SAMPLES, PathTrials
from landscape_service.objective.scores import JITTER


class EarlyChecks:
    """The part of an `Evaluator` that shows whether a model repeats, moves and keeps state.

    Its passes are timed, which tells the ladder what the reference costs.
    """

    def __init__(
        self, replica: Replica, subspace: Subspace, trials: PathTrials, is_large: bool
    ) -> None:
        """A model that `is_large` is run on as few samples as possible."""
        self._replica = replica
        self.subspace = subspace
        self._trials = trials
        self._reference = trials.reference
        self._is_large = is_large

    @property
    def tolerance(self) -> float:
        """How far two right evaluations may differ, TF32 aside."""
        return self._trials.tolerance(Plan())

    @property
    def rough_cost(self) -> float:
        """Seconds for a point by the reference, once `on_first_batches` has run."""
        return self._trials.reference_cost

    def on_first_batches(self, point: Floats) -> Tally:
        """Tallies the start of each split, for comparing one evaluation with another."""
        batches = first_batches(self._replica.splits)
        if self._is_large:
            with suppress(PointError):  # Not every model takes part of a batch.
                return self._timed_tally(first_samples(batches, 1), point)
        return self._timed_tally(batches, point)

    def watching_first_batches(self, point: Floats) -> tuple[Tally, bool]:
        """Does what `on_first_batches` does, and also says whether that changed the model."""
        with AssumptionChecker(self._replica, self.tolerance) as checker:
            tally = self.on_first_batches(point)
            return tally, checker.sees_state()

    def looks_plain(self, point: Floats, centre: Floats) -> bool:
        """Whether a few samples give finite values that move and repeat, and leave no state.

        It is false where a few samples would be no quicker than the first batches.
        """
        if self._is_large or self._trials.size.batch_size < 2 * FEW_SAMPLES:
            return False
        few = first_samples(first_batches(self._replica.splits), FEW_SAMPLES)
        with suppress(PointError), AssumptionChecker(self._replica, self.tolerance) as checker:
            at_probe = self._timed_tally(few, point).values
            at_centre = self._timed_tally(few, centre).values
            again = self._timed_tally(few, point).values
            is_finite = np.isfinite([at_probe, at_centre]).all()
            moves = (at_probe != at_centre).any()
            repeats = (at_probe == again).all()
            return bool(is_finite and moves and repeats and not checker.sees_state())
        return False

    def ignores_its_weights(self, probes: Floats) -> bool:
        """Whether all the data gives the same values at every probe, and with NaN for weights."""
        not_a_point = np.full_like(probes[0], np.nan)
        rows = self.subspace.rows(np.vstack([probes, not_a_point]))
        objective = self._replica.objective
        with suppress(Exception):  # Then it has noticed them.
            values = (tally_of([self._reference(row[None])], objective).values for row in rows)
            first = next(values)
            return all(np.allclose(other, first, rtol=JITTER, atol=0) for other in values)
        return False

    def require_defined(self, point: Floats) -> None:
        """Raises if state that the model keeps changes its results on a few batches.

        It is for a model that has changed in a pass. `Evaluator.check` does the same on them all.
        """
        few = {}
        for name, batches in self._replica.splits.items():
            if len(batches) > 1:
                numbers = sorted({0, 1, len(batches) - 1})
                few[name] = [batches[number] for number in numbers]
        if few and self._replica.objective.state is None:
            reference = replace(self._reference, splits=few)
            require_no_state(reference, self.subspace.rows(point[None]), None, self.tolerance)

    def _timed_tally(self, data: Splits, point: Floats) -> Tally:
        """Tallies `data` by the reference, and tells the trials how long that took."""
        path = ReferencePath(self._replica, self.subspace, data)
        with at_point(0):
            call = partial(path, self.subspace.rows(point[None]))
            results, seconds = timed(self._replica.device, call)
        self._trials.saw_reference(data, seconds)
        return tally_of([results], self._replica.objective)
