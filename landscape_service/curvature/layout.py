"""Finds the cheapest way to a loss's Hessian that is right."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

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

_TRIAL_SAMPLES = 3  # Enough to cut into unequal parts, of one sample and of two.
_WORKING_BYTES = {"cpu": 1 << 21, "cuda": 1 << 28}  # What a piece may take, to fit the cache.

# The relative gaps within which two ways to the same sums agree.
_SAME_LOSS = 1e-5
_SAME_VECTOR = 1e-3


def layout_of(
    replica: Replica, names: Sequence[str], split: str, workers: int = 1
) -> HessianLayout:
    """Chooses how to cut a split's data, and how to take the Hessian in the parameters `names`.

    Raises if that would not be the Hessian of the loss that a sweep measures.
    """
    objective = replica.objective
    require_supported(objective)
    numbers = range(len(objective.splits[split]))
    if objective.loss_score.needs_whole_split:
        pieces = [DataPiece(numbers)]
    else:
        pieces = [DataPiece(range(number, number + 1)) for number in numbers]
    whole_batches = HessianLayout(names, split, pieces)

    layout = whole_batches
    if not (objective.inferred.random or objective.loss_score.needs_whole_split):
        with suppress(Exception):  # Not every model takes part of a batch.
            layout = _cut(replica, whole_batches, workers)

    trial_piece = layout.pieces[0]
    if trial_piece.rows:
        trial_piece = replace(trial_piece, rows=trial_piece.rows[:_TRIAL_SAMPLES])
    trial = replace(whole_batches, pieces=[trial_piece])
    with as_job_error(
        "Differentiating the loss", "Curvature needs a gradient, and checks it in float64."
    ):
        require_unchanged_weights(replica, trial)
        require_same_loss(replica, whole_batches, layout)
        if needs_differences(replica, trial):
            if objective.inferred.random:
                require_same_draws(replica, trial)
            layout = replace(layout, is_rewritten=False, by_differences=True)
    replica.restore()
    return layout


def _sample_count(replica: Replica, split: str, number: int) -> int:
    """How many samples a batch gives to the loss."""
    objective = replica.objective
    batch = objective.inferred.formats[split](objective.splits[split][number])
    return tree.rows(objective.loss_score.own(batch.inputs))


def _cut(replica: Replica, whole_batches: HessianLayout, workers: int) -> HessianLayout:
    """Cuts batches into pieces that fit the cache, if samples give the same apart as together."""
    split = whole_batches.split
    first_count = _sample_count(replica, split, 0)
    if first_count < _TRIAL_SAMPLES:
        return whole_batches
    profile = profile_of(replica, start_of(Batch(*replica.splits[split][0]), _TRIAL_SAMPLES))
    like = LocalDerivatives(replica, whole_batches).like
    vector = gaussian(like, torch.Generator().manual_seed(0))

    def of_first_batch(rows: range) -> HessianLayout:
        return replace(whole_batches, pieces=[DataPiece(range(1), rows, first_count)])

    def gradient(rows: range) -> Sums:
        return Differences(replica, of_first_batch(rows)).gradient(range(1), None)

    together = gradient(range(_TRIAL_SAMPLES))
    one = gradient(range(1))
    two = gradient(range(1, _TRIAL_SAMPLES))
    mean = Sums((one.loss + 2 * two.loss) / 3, 1, (one.vector + 2 * two.vector) / 3)
    # With only one batch, a loss that is a mean is taken for a sum.
    may_be_mean = len(whole_batches.pieces) == 1 and not replica.objective.is_loss_a_mean
    is_mean = may_be_mean and _agree(mean, together)
    is_sum = _agree(one + two, together)
    if is_mean == is_sum:  # The parts fit neither rule, or do not tell the two apart.
        return whole_batches

    is_rewritten = False
    if profile.is_convolutional and replica.device.type == "cpu":
        is_rewritten = _can_rewrite(replica, of_first_batch(range(_TRIAL_SAMPLES)), vector)

    counts = [_sample_count(replica, split, number) for number in range(len(whole_batches.pieces))]
    # Each piece reads all the weights, so large weights call for large pieces.
    working_bytes = max(_WORKING_BYTES[replica.device.type], vector.nbytes)
    fitting_samples = working_bytes / profile.bytes_per_sample()
    piece_size = max(1, min(fitting_samples, sum(counts) / workers))
    pieces = _even_pieces(counts, piece_size, is_mean)
    return HessianLayout(whole_batches.names, split, pieces, is_rewritten)


def _can_rewrite(replica: Replica, trial: HessianLayout, vector: Tensor) -> bool:
    """Whether the cheaper convolutions run, and give the same Hessian product as torch's."""
    try:
        rewritten_trial = replace(trial, is_rewritten=True)
        rewritten = LocalDerivatives(replica, rewritten_trial).sums(range(1), vector)
        plain = LocalDerivatives(replica, trial).sums(range(1), vector)
    except Exception:
        return False
    return _agree(rewritten, plain)


def _even_pieces(sample_counts: Sequence[int], size: float, is_mean: bool) -> list[DataPiece]:
    """Cuts each batch evenly into pieces of about `size` samples at most."""
    pieces = []
    for number, total in enumerate(sample_counts):
        piece_count = int(np.ceil(total / size))
        cuts = np.linspace(0, total, piece_count + 1).astype(int).tolist()
        for start, stop in pairwise(cuts):
            weight = (stop - start) / total if is_mean else 1
            pieces.append(DataPiece(range(number, number + 1), range(start, stop), total, weight))
    return pieces


def _agree(actual: Sums, expected: Sums) -> bool:
    """Whether both the losses and the vectors are close."""
    gap = float((actual.vector - expected.vector).norm())
    is_same_vector = gap <= _SAME_VECTOR * float(expected.vector.norm())
    is_same_loss = abs(actual.loss - expected.loss) <= _SAME_LOSS * abs(expected.loss)
    return is_same_loss and is_same_vector
