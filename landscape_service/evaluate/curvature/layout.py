"""Checks that a loss has a Hessian, and finds the cheapest way to it that is right."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, blame, listed
from landscape_service.evaluate.curvature.derivatives import gaussian
from landscape_service.evaluate.curvature.local import Layout, LocalDerivatives, Piece, Sums
from landscape_service.evaluate.feed import start_of
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.survey import survey
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.objective.snapshot import equal

_FEW = 3
_WORKING_BYTES = {"cpu": 1 << 21, "cuda": 1 << 28}
_AGREEMENT = 1e-3


def layout_of(replica: Replica, names: Sequence[str], split: str, workers: int = 1) -> Layout:
    objective = replica.objective
    if objective.state == "carry" or objective.batchnorm_split or objective.half_weights:
        raise JobError(
            "The Hessian takes each batch by itself, in float32 at least and with fixed BatchNorm "
            "statistics, so it would belong to another surface than the one measured. Set "
            'numerics.batchnorm = "stored" or "interpolate", and remove state = "carry" and '
            'precision = "native".'
        )
    count = len(objective.splits[split])
    plain = Layout(names, split, [Piece(range(n, n + 1)) for n in range(count)])
    if objective.loss_score.needs_whole_split:
        plain = replace(plain, pieces=[Piece(range(count))])
    layout = None
    if not (objective.inferred.random or objective.loss_score.needs_whole_split):
        with suppress(Exception):  # Not every model takes part of a batch.
            layout = _cut(replica, plain, workers)
    trial = replace(plain, pieces=(layout or plain).pieces[:1])
    if layout and (piece := trial.pieces[0]).rows:
        trial = replace(trial, pieces=[replace(piece, rows=piece.rows[:_FEW])])
    with blame(
        "Differentiating the loss twice", "Curvature needs a loss with a second derivative."
    ):
        _require_derivatives(replica, trial)
    return layout or plain


def _rows(replica: Replica, split: str, number: int) -> int:
    objective = replica.objective
    batch = objective.inferred.formats[split](objective.splits[split][number])
    return tree.rows(objective.loss_score.own(batch.inputs))


def _cut(replica: Replica, plain: Layout, workers: int) -> Layout | None:
    """Into pieces that fit the cache, if a few samples give the same apart as together."""
    objective, split = replica.objective, plain.split
    if (total := _rows(replica, split, 0)) < _FEW:
        return None
    found = survey(replica, start_of(Batch(*replica.splits[split][0]), _FEW))
    vector = gaussian(LocalDerivatives(replica, plain).like, torch.Generator().manual_seed(0))

    def sums(rows: range, is_rewritten: bool = False) -> Sums:
        layout = Layout(plain.names, split, [Piece(range(1), rows, total)], is_rewritten)
        return LocalDerivatives(replica, layout).sums(range(1), vector)

    whole, is_rewritten = sums(range(_FEW)), found.convolutional and replica.device.type == "cpu"
    for rewrites in dict.fromkeys([is_rewritten, False]):
        with suppress(Exception):
            first, rest = sums(range(1), rewrites), sums(range(1, _FEW), rewrites)
            mean = Sums((first.loss + 2 * rest.loss) / 3, 1, (first.vector + 2 * rest.vector) / 3)
            is_mean = (
                len(plain.pieces) == 1
                and not objective.is_mean[objective.metrics.index(objective.loss)]
                and _agree(mean, whole)
            )
            if is_mean != _agree(first + rest, whole):
                break
    else:
        return None
    rows = [_rows(replica, split, number) for number in range(len(plain.pieces))]
    # Each piece reads all the weights, so large weights call for large pieces.
    fitting = max(_WORKING_BYTES[replica.device.type], vector.nbytes) / found.bytes_per_sample
    size = max(1, min(fitting, sum(rows) / workers))
    pieces = [
        Piece(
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
    return Layout(plain.names, split, pieces, rewrites)


def _agree(ours: Sums, theirs: Sums) -> bool:
    gap, size = float((ours.vector - theirs.vector).norm()), float(theirs.vector.norm())
    return abs(ours.loss - theirs.loss) <= 1e-5 * abs(theirs.loss) and gap <= _AGREEMENT * size


def _require_derivatives(replica: Replica, trial: Layout) -> None:
    """Autograd is silent about what it cannot see."""
    local = LocalDerivatives(replica, trial)
    with local.at():
        graph = local.graph(0)
        changed = [
            name
            for name, tensor in replica.tensors.items()
            if isinstance(tensor, nn.Parameter)
            and not equal(tensor, replica.original(name).to(tensor))
        ]
    if changed:
        raise JobError(
            f"The model changes {listed(changed)} by itself, by merging or clamping, so its "
            "Hessian would not be that of the surface."
        )
    with local.at():
        loss, weights = local.loss_of(trial.pieces[0])[0], [replica.tensors[n] for n in trial.names]
        is_cut = loss.requires_grad and _has_dead_end(loss, weights)
    if is_cut:
        raise JobError(
            "The loss has no second derivative: the model or the loss uses a function whose "
            "`backward` autograd cannot follow."
        )
    local.sums(range(1), gaussian(local.like, torch.Generator().manual_seed(0)))
    if unseen := [
        name for name, slope in zip(trial.names, graph.slopes, strict=True) if slope is None
    ]:
        with local.at():
            for name in unseen:
                replica.tensors[name].data.mul_(1.5).add_(0.01)
            moved = float(local.loss_of(trial.pieces[0])[0].detach())
        if abs(moved - graph.loss) > 1e-6 * abs(graph.loss):
            raise JobError(
                f"The loss has no derivative in {listed(unseen)}, although it depends on some of "
                "them. Remove the detach, no_grad or .item() that hides them, or leave them out "
                "with model.vary."
            )
    replica.restore()


def _nodes(tensors: Sequence[Tensor]) -> set[Any]:
    waiting, seen = [tensor.grad_fn for tensor in tensors], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def _has_dead_end(loss: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether some function's `backward` leaves autograd, or says that it does."""
    left = []

    def watch(given: Sequence[Tensor | None], received: Sequence[Tensor | None]) -> None:
        before, after = (
            [t.requires_grad for t in each if t is not None] for each in (received, given)
        )
        left.append(any(before) and bool(after) and not any(after))

    for node in _nodes([loss]):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            node.register_hook(watch)
    slopes = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
    return any(left) or any(node.name().endswith("::Error") for node in _nodes(slopes))
