"""Finds the cheapest way to a loss's Hessian that is right."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from landscape_service.core.errors import as_job_error
from landscape_service.curvature.derivatives import gaussian
from landscape_service.curvature.differences import Differences
from landscape_service.curvature.local import DataPiece, HessianLayout, LocalDerivatives, Sums
from landscape_service.curvature.soundness import (
    needs_differences,
    require_same_draws,
    require_same_loss,
    require_supported,
    require_unchanged_weights,
)
from landscape_service.evaluate.feed import start_of
from landscape_service.evaluate.model_profile import profile_of
from landscape_service.evaluate.replica import Replica
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch

_FEW = 3
_WORKING_BYTES = {"cpu": 1 << 21, "cuda": 1 << 28}
_AGREEMENT = 1e-3


def layout_of(
    replica: Replica, names: Sequence[str], split: str, workers: int = 1
) -> HessianLayout:
    objective = replica.objective
    require_supported(objective)
    count = len(objective.splits[split])
    plain = HessianLayout(names, split, [DataPiece(range(n, n + 1)) for n in range(count)])
    if objective.loss_score.needs_whole_split:
        plain = replace(plain, pieces=[DataPiece(range(count))])
    layout = None
    if not (objective.inferred.random or objective.loss_score.needs_whole_split):
        with suppress(Exception):  # Not every model takes part of a batch.
            layout = _cut(replica, plain, workers)
    trial = replace(plain, pieces=(layout or plain).pieces[:1])
    if layout and (piece := trial.pieces[0]).rows:
        trial = replace(trial, pieces=[replace(piece, rows=piece.rows[:_FEW])])
    layout = layout or plain
    with as_job_error(
        "Differentiating the loss", "Curvature needs a gradient, and checks it in float64."
    ):
        require_unchanged_weights(replica, trial)
        require_same_loss(replica, plain, layout)
        if needs_differences(replica, trial):
            if objective.inferred.random:
                require_same_draws(replica, trial)
            layout = replace(layout, is_rewritten=False, by_differences=True)
    replica.restore()
    return layout


def _rows(replica: Replica, split: str, number: int) -> int:
    objective = replica.objective
    batch = objective.inferred.formats[split](objective.splits[split][number])
    return tree.rows(objective.loss_score.own(batch.inputs))


def _cut(replica: Replica, plain: HessianLayout, workers: int) -> HessianLayout | None:
    """Into pieces that fit the cache, if a few samples give the same apart as together."""
    objective, split = replica.objective, plain.split
    if (total := _rows(replica, split, 0)) < _FEW:
        return None
    found = profile_of(replica, start_of(Batch(*replica.splits[split][0]), _FEW))
    vector = gaussian(LocalDerivatives(replica, plain).like, torch.Generator().manual_seed(0))

    def few(rows: range, is_rewritten: bool = False) -> HessianLayout:
        return HessianLayout(plain.names, split, [DataPiece(range(1), rows, total)], is_rewritten)

    def gradient(rows: range) -> Sums:
        return Differences(replica, few(rows)).gradient(range(1), None)

    def product(is_rewritten: bool) -> Sums:
        return LocalDerivatives(replica, few(range(_FEW), is_rewritten)).sums(range(1), vector)

    whole, first, rest = map(gradient, (range(_FEW), range(1), range(1, _FEW)))
    mean = Sums((first.loss + 2 * rest.loss) / 3, 1, (first.vector + 2 * rest.vector) / 3)
    is_mean = len(plain.pieces) == 1 and not objective.is_loss_a_mean and _agree(mean, whole)
    if is_mean == _agree(first + rest, whole):
        return None
    rewrites = False
    if found.is_convolutional and replica.device.type == "cpu":
        with suppress(Exception):
            rewrites = _agree(product(True), product(False))
    rows = [_rows(replica, split, number) for number in range(len(plain.pieces))]
    # Each piece reads all the weights, so large weights call for large pieces.
    fitting = max(_WORKING_BYTES[replica.device.type], vector.nbytes) / found.bytes_per_sample()
    size = max(1, min(fitting, sum(rows) / workers))
    pieces = [
        DataPiece(
            range(number, number + 1),
            range(*ends),
            total,
            (ends[1] - ends[0]) / total if is_mean else 1,
        )
        for number, total in enumerate(rows)
        for ends in pairwise(
            np.linspace(0, total, int(np.ceil(total / size)) + 1).astype(int).tolist()
        )
    ]
    return HessianLayout(plain.names, split, pieces, rewrites)


def _agree(ours: Sums, theirs: Sums) -> bool:
    gap, size = float((ours.vector - theirs.vector).norm()), float(theirs.vector.norm())
    return abs(ours.loss - theirs.loss) <= 1e-5 * abs(theirs.loss) and gap <= _AGREEMENT * size
