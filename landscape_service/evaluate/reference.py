"""What a value means: what the user's own script would print. Fast paths must agree with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from landscape_service.core.aliases import Outputs, Targets
from landscape_service.core.tally import Tally
from landscape_service.evaluate.feed import Splits, parts
from landscape_service.evaluate.replica import Replica, Weights, private_copy
from landscape_service.objective.objective import Batch, Objective, Score
from landscape_service.objective.samples import joined


class Prediction(NamedTuple):
    """What the model made of one batch."""

    split: str
    outputs: Outputs
    targets: Targets
    own_loss: Tensor | None = None
    """The model's own loss, where fast paths compute it from the logits."""


Predictions = Iterable[Prediction]

_Column = tuple[str, str]
"""A split and a metric."""


def reference(
    replica: Replica,
    weights: Callable[[], Weights],
    splits: Splits,
    span: range | None = None,
    statistics_from: Sequence[Batch] | None = None,
    channels_last: bool = False,
) -> Iterator[Prediction]:
    """Runs the model on each batch in `span`, loading `weights` afresh for each split.

    BatchNorm's statistics are first recomputed from the batches `statistics_from`, if given.
    """
    statistics: Weights = ()
    if statistics_from:
        replica.load(weights())
        statistics = replica.recompute_statistics(statistics_from, channels_last)
    for split, numbers in parts(splits, span):
        for number in numbers:
            if number == numbers[0] or replica.objective.state == "reset":
                replica.load(chain(weights(), statistics))
            inputs, targets = splits[split][number]
            batch = Batch(private_copy(inputs, channels_last), targets)
            outputs, own_loss = replica.forward_with_own_loss(batch, number)
            yield Prediction(split, outputs, targets, own_loss)


def add_up(objective: Objective, predictions: Predictions, device: torch.device) -> list[Tensor]:
    """Scores the predictions. Returns the totals and the counts of the columns, in float64."""
    totals: dict[_Column, Tensor] = {}
    counts: dict[_Column, Tensor | int] = {}
    kept: dict[str, list[tuple[Outputs, Targets]]] = {}
    whole_scores = [score for score in objective.inferred.scores if score.needs_whole_split]
    batch_scores = [score for score in objective.inferred.scores if not score.needs_whole_split]

    def add(scores: Sequence[Score], prediction: Prediction) -> None:
        split, outputs, targets, own_loss = prediction
        for score in scores:
            for metric, total, count in objective.shares(score, outputs, targets, own_loss):
                column = split, metric
                totals[column] = totals[column] + total if column in totals else total
                counts[column] = counts[column] + count if column in counts else count

    for prediction in predictions:
        add(batch_scores, prediction)
        if whole_scores:  # Only a loss's part of a pair is ever needed whole.
            part_of = whole_scores[0].own
            pair = part_of(prediction.outputs), part_of(prediction.targets)
            kept.setdefault(prediction.split, []).append(pair)
    for split, pairs in kept.items():
        unpaired_scores = [replace(score, part=None) for score in whole_scores]
        outputs, targets = zip(*pairs, strict=True)
        add(unpaired_scores, Prediction(split, joined(outputs), joined(targets)))

    columns = [(split, metric) for split in objective.splits for metric in objective.metrics]
    return [_as_row(totals, columns, device), _as_row(counts, columns, device)]


def _as_row(
    values: Mapping[_Column, Tensor | int], columns: Sequence[_Column], device: torch.device
) -> Tensor:
    """The values in the order of `columns`, on the device, with zero for those that are absent."""

    def scalar(value: Tensor | int) -> Tensor:
        if isinstance(value, Tensor):  # A metric may return its number on the host.
            return value.to(device, torch.float64)
        return torch.full((), value, dtype=torch.float64, device=device)

    scalars = [scalar(values.get(column, 0)) for column in columns]
    return torch.stack(scalars) if len(scalars) > 1 else scalars[0][None]


def measure(replica: Replica, weights: Weights, recomputes: bool = True) -> dict[str, float]:
    """The value of each column, for weights that need not lie in any subspace.

    Unless it `recomputes` them, BatchNorm's statistics are used as they are, whatever the job says.
    """
    objective = replica.objective
    splits = replica.splits
    weights = list(weights)
    statistics_from = splits.get(objective.batchnorm_split or "") if recomputes else None
    predictions = reference(replica, lambda: weights, splits, None, statistics_from)
    totals, counts = add_up(objective, predictions, replica.device)
    values = Tally(totals.cpu().numpy(), counts.cpu().numpy(), objective.is_mean).values
    return dict(zip(objective.columns, values.tolist(), strict=True))
