"""What a value means: what the user's own script would print. Fast paths must agree with it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from landscape_service.core.tally import Tally
from landscape_service.evaluate.feed import Splits, parts
from landscape_service.evaluate.replica import Replica, Weights, private_copy
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.samples import joined


class Prediction(NamedTuple):
    """What the model made of one batch."""

    split: str
    outputs: Any
    targets: Any
    own_loss: Tensor | None = None
    """The model's own, where fast paths compute it from the logits."""


Predictions = Iterable[Prediction]


def reference(
    replica: Replica,
    weights: Callable[[], Weights],
    splits: Splits,
    span: range | None = None,
    statistics_from: Sequence[Batch] | None = None,
    channels_last: bool = False,
) -> Iterator[Prediction]:
    statistics: Weights = ()
    if statistics_from:
        replica.load(weights())
        statistics = replica.recompute_statistics(statistics_from, channels_last)
    for split, numbers in parts(splits, span):
        for number in numbers:
            if number == numbers[0] or replica.objective.state == "reset":
                replica.load(chain(weights(), statistics))
            inputs, targets = splits[split][number]
            own = Batch(private_copy(inputs, channels_last), targets)
            outputs, own_loss = replica.forward_with_own_loss(own, number)
            yield Prediction(split, outputs, targets, own_loss)


def add_up(objective: Objective, predictions: Predictions, device: torch.device) -> list[Tensor]:
    """The total and the count of each column, in float64."""
    totals: dict[tuple[str, str], Tensor] = {}
    counts: dict[tuple[str, str], Tensor | int] = {}
    kept: dict[str, list[tuple[Any, Any]]] = {}
    on_whole = [score for score in objective.inferred.scores if score.needs_whole_split]
    per_batch = [score for score in objective.inferred.scores if not score.needs_whole_split]

    def add(split: str, scores: Any, outputs: Any, targets: Any, own_loss: Any = None) -> None:
        for score in scores:
            for name, total, count in objective.shares(score, outputs, targets, own_loss):
                key = split, name
                totals[key] = totals[key] + total if key in totals else total
                counts[key] = counts[key] + count if key in counts else count

    for split, outputs, targets, own_loss in predictions:
        add(split, per_batch, outputs, targets, own_loss)
        if on_whole:  # Only a loss's part of a pair is ever needed whole.
            kept.setdefault(split, []).append((on_whole[0].own(outputs), on_whole[0].own(targets)))
    for split, batches in kept.items():
        unpaired = [replace(score, part=None) for score in on_whole]
        add(split, unpaired, *map(joined, zip(*batches, strict=True)))

    def scalar(value: Tensor | int) -> Tensor:
        if isinstance(value, Tensor):  # A metric may return its number on the host.
            return value.to(device, torch.float64)
        return torch.full((), value, dtype=torch.float64, device=device)

    keys = [(split, name) for split in objective.splits for name in objective.metrics]
    columns = ([scalar(each.get(key, 0)) for key in keys] for each in (totals, counts))
    return [torch.stack(row) if len(row) > 1 else row[0][None] for row in columns]


def measure(replica: Replica, weights: Weights, recomputes: bool = True) -> dict[str, float]:
    """Every metric, for weights that need not lie in any subspace."""
    objective, splits, given = replica.objective, replica.splits, list(weights)
    source = splits.get(objective.batchnorm_split or "") if recomputes else None
    predictions = reference(replica, lambda: given, splits, None, source)
    totals, counts = (t.cpu().numpy() for t in add_up(objective, predictions, replica.device))
    values = Tally(totals, counts, objective.is_mean).values
    return dict(zip(objective.columns, values.tolist(), strict=True))
