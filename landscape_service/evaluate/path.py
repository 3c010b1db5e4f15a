"""What all evaluation paths share, and the reference in the form of one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.feed import Splits
from landscape_service.evaluate.padding import scored_lengths
from landscape_service.evaluate.reference import Predictions, add_up, reference
from landscape_service.evaluate.replica import Replica
from landscape_service.objective import tree

_EXCERPT = 128


class Refusal(Exception):
    """A fast path cannot serve this job. The message says why."""


class EvaluationPath(Protocol):
    @property
    def seconds_on_weights(self) -> float:
        """In the last call. Unlike the rest, it does not grow with the data."""

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        """Totals and counts [points, columns], then if asked for an excerpt of each output."""


def summarise(
    replica: Replica,
    predictions: Predictions,
    excerpts: bool,
    add: Callable[..., list[Tensor]] = add_up,
) -> list[Tensor]:
    seen: dict[int, list[Tensor]] = defaultdict(list)

    def watched() -> Iterator[tuple[str, Any, Any]]:
        for split, outputs, targets in predictions:
            lengths = scored_lengths(replica.objective, targets)
            for position, output in enumerate(tree.tensors(outputs)):
                excerpt = _excerpt(output, lengths if output.ndim == 3 else None)
                seen[position].append(excerpt.to(replica.device))
            yield split, outputs, targets

    tally = add(replica.objective, watched() if excerpts else predictions, replica.device)
    return [*tally, *map(torch.cat, seen.values())]


def _excerpt(output: Tensor, lengths: Tensor | None) -> Tensor:
    """Some evenly spaced entries from every sample, within the `lengths` that are scored."""
    if output.numel() < _EXCERPT and lengths is None:
        return output.flatten().clone()
    by_sample = output.reshape(len(output), -1)
    step = by_sample.shape[1] // _EXCERPT + 1
    if lengths is None:
        return by_sample[:, ::step].clone().flatten()
    places = torch.arange(0, by_sample.shape[1], step, device=output.device)
    return by_sample.gather(1, places % (lengths[:, None] * output.shape[2])).flatten()


@dataclass(frozen=True)
class ReferencePath:
    replica: Replica
    subspace: Subspace
    splits: Splits
    observe: Callable[[Predictions], Predictions] = iter
    seconds_on_weights: float = 0.0

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        (row,), replica = rows, self.replica
        source = self.splits.get(replica.objective.batchnorm_split or "")
        weights = partial(self.subspace.weights, row)
        predictions = reference(replica, weights, self.splits, span, source)
        return [result[None] for result in summarise(replica, self.observe(predictions), excerpts)]
