"""What all evaluation paths share, and the plain one that the others are checked against."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective

Results = Iterable[tuple[Any, Any]]
"""The outputs and targets of each batch of one split."""


class Refusal(Exception):
    """A fast path cannot serve this job. The message says why."""


class Path(Protocol):
    def __call__(self, rows: Tensor, sketch: bool = False) -> list[Tensor]:
        """Values [points, columns], then with `sketch` an excerpt of every output tensor."""


def summarise(objective: Objective, splits: Iterable[Results], sketch: bool) -> list[Tensor]:
    excerpts: list[Tensor] = []

    def watched(results: Results) -> Iterator[tuple[Any, Any]]:
        for outputs, targets in results:
            excerpts.extend(map(_excerpt, tree.tensors(outputs)))
            yield outputs, targets

    values = [v for each in splits for v in objective.tally(watched(each) if sketch else each)]
    return [torch.stack(values), *excerpts]


def _excerpt(output: Tensor) -> Tensor:
    """Up to a few hundred evenly spaced entries from every sample."""
    by_sample = output.reshape(len(output), -1) if output.ndim and output.numel() else output
    return by_sample[:, :: by_sample.shape[1] // 256 + 1].clone() if by_sample.ndim == 2 else output


class EagerPath:
    """Calls the model itself. Under the default plan this is the reference."""

    def __init__(self, replica: Replica, objective: Objective, plan: Plan) -> None:
        self._replica, self._objective, self._plan = replica, objective, plan

    def __call__(self, rows: Tensor, sketch: bool = False) -> list[Tensor]:
        (row,), objective = rows, self._objective
        self._replica.move_to(row)
        if objective.batchnorm_split:
            batches = objective.splits[objective.batchnorm_split]
            self._replica.recompute_statistics(batches, self._plan.channels_last)
        splits = map(self._results, objective.splits.values())
        return [result[None] for result in summarise(objective, splits, sketch)]

    def _results(self, batches: Iterable[Batch]) -> Results:
        for number, (inputs, targets) in enumerate(batches):
            copies = (
                private_copy(piece, self._plan.channels_last)
                for piece in tree.pieces(inputs, self._plan.samples)
            )
            yield tree.joined([self._replica.forward(copy, number) for copy in copies]), targets
