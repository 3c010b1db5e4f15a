"""Searches for the coefficients of the best mix, with SciPy's optimisers."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.optimize import minimize

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.core.tasks import deciding, tasks_among
from landscape_service.objective.objective import Objective
from landscape_service.spaces.mixes.scoring import MixScorer
from landscape_service.store.journal import Journal

BASE, EQUAL_MIX, BEST_MIX = "base", "equal mix", "best mix"

_SCALES_OF_THE_SUM = 0.3, 0.5, 1.0  # The usual guesses, which may be better starts than a baseline.
_CHECK_STEP = 0.01  # In each coefficient, for the difference that a gradient is checked against.
_SAME_SLOPE = 0.05  # The gap that is allowed, relative to the sizes of the slope's terms.
_COARSE_STARTS = 4  # The most, for the search by values.
_COARSE_RADII, _FINE_RADII = (0.5, 0.1), (0.1, 1e-3)
_PASSES_EACH_BY_VALUES, _PASSES_EACH_BY_GRADIENT = 20, 2  # For each fine-tune, beside those below.
_PASSES_BY_VALUES, _PASSES_BY_GRADIENT = 20, 60
_WORST = 1e30  # Stands for a value that is not finite.

Kind = Literal["report", "values", "gradient"]
"""What is measured: every split, the deciding ones, or their loss with its gradient."""

log = logging.getLogger(__name__)


def deciding_splits(splits: Sequence[str]) -> list[str]:
    """The splits that choose the best mix."""
    return deciding(tasks_among(splits)) or list(splits[:1])


@dataclass(frozen=True)
class Goal:
    """The mean of one metric over the deciding splits, which is a merge's default metric."""

    metric: str
    splits: list[str]
    sign: int
    """The factor that makes the best value the lowest."""

    @classmethod
    def of(cls, objective: Objective, better: Mapping[str, str]) -> "Goal":
        splits = deciding_splits(list(objective.splits))
        metric = (
            "accuracy" if len(splits) > 1 and "accuracy" in objective.metrics else objective.loss
        )
        if not (way := (objective.better | dict(better)).get(metric)):
            raise JobError(
                f"Whether a higher or a lower {metric} is better is not known, so there is no best "
                "mix to search for. Say which under [better]."
            )
        return cls(metric, splits, -1 if way == "higher" else 1)

    @property
    def name(self) -> str:
        return f"{'mean' if len(self.splits) > 1 else self.splits[0]}_{self.metric}"

    def value(self, columns: Mapping[str, float]) -> float:
        return float(np.mean([columns[f"{split}_{self.metric}"] for split in self.splits]))

    def cost(self, value: float) -> float:
        """A value as the optimisers see it: finite, and better if lower."""
        return self.sign * value if math.isfinite(value) else _WORST


class MixSearch:
    """One search. Its optimisers are deterministic, so after a kill it replays its journal."""

    def __init__(
        self,
        scorer: MixScorer,
        names: Sequence[str],
        goal: Goal,
        objective: Objective,
        journal: Journal,
    ) -> None:
        self._scorer, self._goal, self._journal = scorer, goal, journal
        self._names = names
        self._all_splits = list(objective.splits)
        self._may_have_gradient = goal.metric == objective.loss
        self._known: dict[tuple[Kind, tuple[float, ...]], Json] = {}
        self._costs: dict[tuple[float, ...], float] = {}

    @property
    def _baselines(self) -> list[tuple[str, Floats]]:
        """The name and the coefficients of each mix that the best must be no worse than."""
        count = len(self._names)
        each = zip(self._names, np.eye(count), strict=True)
        return [(BASE, np.zeros(count)), *each, (EQUAL_MIX, np.full(count, 1 / count))]

    def run(self) -> dict[str, Json]:
        """Returns the best coefficients, and the values of that mix and of each baseline."""
        count, baselines = len(self._names), self._baselines
        log.info("Searching for the mix of %d fine-tunes with the best %s.", count, self._goal.name)
        if self._goal.splits[0].lower().startswith("test"):
            log.warning("There is no other task, so the mix is fitted to the test data.")
        self._resume()
        for _, coefficients in baselines:
            self._cost(coefficients, "report")
        for scale in _SCALES_OF_THE_SUM:
            self._cost(np.full(count, scale))
        has_gradient = self._may_have_gradient and self._has_true_gradient(
            np.full(count, 1 / count)
        )
        if has_gradient:
            self._follow_gradient(self._best())
        else:
            self._follow_values()
        # Each is judged as a sweep would measure it. A baseline wins a tie.
        finalists = [*(coefficients for _, coefficients in baselines), self._best()]
        best = min(finalists, key=lambda coefficients: self._cost(coefficients, "report"))
        return {
            "metric": self._goal.name,
            "method": "L-BFGS-B" if has_gradient else "COBYQA",
            "passes": len(self._known),
            "coefficients": dict(zip(self._names, best.tolist(), strict=True)),
            "mixes": self.comparison(best),
        }

    def comparison(self, best: Floats) -> list[dict[str, Json]]:
        """The values of the best mix, and then of each baseline."""
        return [self._row(name, each) for name, each in [(BEST_MIX, best), *self._baselines]]

    def _row(self, name: str, coefficients: Floats) -> dict[str, Json]:
        """A mix's value of the goal's metric on every split, and of the goal itself."""
        columns = self._measured("report", coefficients)
        shown = {f"{split}_{self._goal.metric}" for split in self._all_splits}
        values = {column: value for column, value in columns.items() if column in shown}
        values[self._goal.name] = self._goal.value(columns)
        return {
            "name": name,
            "values": {k: v if math.isfinite(v) else None for k, v in values.items()},
        }

    def _resume(self) -> None:
        """Takes in the journal, if its first and last entries still come out as they did."""
        entries = self._journal.read()
        for kind, coefficients, before in entries[:1] + entries[1:][-1:]:
            now = self._measure(kind, coefficients)
            if isinstance(now, dict):
                if now.keys() != before.keys():
                    return
                now, before = list(now.values()), list(before.values())
            if not np.allclose(now, before, 1e-4, 1e-4 * np.abs(before).max(), equal_nan=True):
                return
        self._known = {(kind, tuple(at)): result for kind, at, result in entries}
        if entries:
            log.info("Resuming the search, which has made %d passes.", len(entries))

    def _measure(self, kind: Kind, coefficients: Sequence[float]) -> Json:
        if kind == "gradient":
            return self._scorer.loss_and_gradient(coefficients, self._goal.splits)
        return self._scorer.values(
            coefficients, self._all_splits if kind == "report" else self._goal.splits
        )

    def _measured(self, kind: Kind, coefficients: Floats) -> Json:
        """What the workers give for a mix. Each is measured once, and written to the journal."""
        at = tuple(coefficients.tolist())
        if kind == "values" and ("report", at) in self._known:
            kind = "report"
        if (kind, at) not in self._known:
            self._known[kind, at] = self._measure(kind, at)
            self._journal.write([[*key, result] for key, result in self._known.items()])
        return self._known[kind, at]

    def _cost(self, coefficients: Floats, kind: Kind = "values") -> float:
        cost = self._goal.cost(self._goal.value(self._measured(kind, coefficients)))
        self._costs[tuple(coefficients.tolist())] = cost
        return cost

    def _cost_and_gradient(self, coefficients: Floats) -> tuple[float, Floats]:
        loss, *slopes = self._measured("gradient", coefficients)
        cost = self._costs[tuple(coefficients.tolist())] = self._goal.cost(loss)
        return cost, self._goal.sign * np.array(slopes)

    def _best(self) -> Floats:
        """The coefficients with the lowest cost so far."""
        return np.array(min(self._costs, key=self._costs.__getitem__))

    def _has_true_gradient(self, at: Floats) -> bool:
        """Whether autograd's slope here is how the values really change. A score has none."""
        loss, *slopes = self._measured("gradient", at)
        if not (np.isfinite([loss, *slopes]).all() and any(slopes)):
            return False
        uphill = np.where(self._goal.sign * np.array(slopes) < 0, -1.0, 1.0)
        rise = self._cost(at + _CHECK_STEP * uphill) - self._cost(at - _CHECK_STEP * uphill)
        expected = 2 * _CHECK_STEP * np.abs(slopes).sum()
        return bool(abs(rise - expected) <= _SAME_SLOPE * expected)

    def _follow_gradient(self, start: Floats) -> None:
        unit = abs(self._cost(start)) or 1.0  # SciPy's tolerances are for costs of about one.

        def scaled(coefficients: Floats) -> tuple[float, Floats]:
            cost, gradient = self._cost_and_gradient(coefficients)
            return cost / unit, np.nan_to_num(gradient / unit, posinf=0, neginf=0)

        most = _PASSES_BY_GRADIENT + _PASSES_EACH_BY_GRADIENT * len(start)
        options = {"maxfun": most, "ftol": 1e-7, "gtol": 1e-6, "maxls": 8, "maxcor": 2 * len(start)}
        minimize(scaled, start, jac=True, method="L-BFGS-B", options=options)

    def _follow_values(self) -> None:
        """Searches coarsely from several mixes, since a score has many peaks, and then finely."""
        starts = sorted(self._costs, key=self._costs.__getitem__)[:_COARSE_STARTS]
        count = len(starts[0])
        budget = left = _PASSES_BY_VALUES + _PASSES_EACH_BY_VALUES * count
        for start in starts:
            if left > budget // 2:
                left -= self._descend(np.array(start), _COARSE_RADII, left - budget // 4)
        self._descend(self._best(), _FINE_RADII, left)

    def _descend(self, start: Floats, radii: tuple[float, float], most_passes: int) -> int:
        """Runs COBYQA from its first radius down to its last. Returns the passes that it took."""
        first, last = radii
        options = {"initial_tr_radius": first, "final_tr_radius": last, "maxfev": most_passes}
        return int(minimize(self._cost, start, method="COBYQA", options=options).nfev)
