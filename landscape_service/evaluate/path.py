"""What all evaluation paths share, and the reference in the form of one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from landscape_service.core.errors import JobError
from landscape_service.core.subspace import Subspace
from landscape_service.core.tally import Tally
from landscape_service.evaluate.device import headline, is_device_fault
from landscape_service.evaluate.excerpts import excerpts_of
from landscape_service.evaluate.feed import Splits
from landscape_service.evaluate.reference import Predictions, add_up, reference
from landscape_service.evaluate.replica import Replica
from landscape_service.objective.objective import Objective

_LONGEST_REASON = 160  # Characters.

PathResults = list[Tensor]
"""Totals and counts [points, columns], then if asked for an excerpt of each output."""


class EvaluationPath(Protocol):
    """A way to evaluate points: the reference, or what a plan builds."""

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> PathResults:
        """Evaluates the points with these `Subspace.rows`, on all batches or those in `span`."""


class PathRefused(Exception):
    """A fast path cannot serve this job. The message says why."""


class PointError(Exception):
    """The reference failed at the point with this index. The cause is the user's exception."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.index = index


@contextmanager
def at_point(index: int) -> Iterator[None]:
    """Turns any error but a `JobError` into a `PointError` for the point with this index."""
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        raise PointError(index) from error


def why_dropped(error: Exception) -> str:
    """What stopped a path, in one line. A fault of the device is no reason, and is raised again."""
    if is_device_fault(error):
        raise error
    if isinstance(error, PathRefused):
        return str(error)
    return f"{type(error).__name__}: {headline(error)[:_LONGEST_REASON]}"


def summarise(
    objective: Objective, device: torch.device, predictions: Predictions, excerpts: bool
) -> list[Tensor]:
    """One point's totals and counts, then if asked for an excerpt of each output."""
    excerpts_by_output: dict[int, list[Tensor]] = defaultdict(list)

    def taking_excerpts() -> Predictions:
        for prediction in predictions:
            for index, excerpt in enumerate(excerpts_of(objective, prediction)):
                excerpts_by_output[index].append(excerpt.to(device))
            yield prediction

    totals, counts = add_up(objective, taking_excerpts() if excerpts else predictions, device)
    return [totals, counts, *map(torch.cat, excerpts_by_output.values())]


def tally_of(results: list[PathResults], objective: Objective) -> Tally:
    """Brings what some calls of a path returned to the host, with one wait for the device."""
    totals = [result[0] for result in results]
    counts = [result[1] for result in results]
    if all(count.stride(0) == 0 for count in counts):  # They do not depend on the point.
        counts = [counts[0][:1]]
    table = torch.cat(totals + counts).cpu().numpy()
    points = sum(map(len, totals))
    return Tally(table[:points], table[points:], objective.is_mean)


@dataclass(frozen=True)
class ReferencePath:
    """The reference as an `EvaluationPath`, for one point a call."""

    replica: Replica
    subspace: Subspace
    splits: Splits
    observe: Callable[[Predictions], Predictions] = iter
    """Sees the predictions on their way to be scored."""

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> PathResults:
        (row,) = rows
        replica = self.replica
        statistics_from = self.splits.get(replica.objective.batchnorm_split or "")
        weights = partial(self.subspace.weights, row)
        predictions = self.observe(reference(replica, weights, self.splits, span, statistics_from))
        results = summarise(replica.objective, replica.device, predictions, excerpts)
        return [result[None] for result in results]
