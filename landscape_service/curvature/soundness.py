"""Refuses a loss whose Hessian, as autograd gives it, would not be that of the surface."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, listed
from landscape_service.core.tensors import as_vector, from_vector
from landscape_service.curvature.derivatives import gaussian
from landscape_service.curvature.local import Layout, LocalDerivatives
from landscape_service.evaluate.replica import Replica
from landscape_service.objective.objective import Objective
from landscape_service.objective.snapshot import equal

_STEPS = 2**-6, 2**-8, 2**-10  # Shares of each weight.
_SCRAMBLED = 6
_LEAST_GAP = 3e-4
_STEADY = 0.2
_ASYMMETRY = 1e-2


def require_supported(objective: Objective) -> None:
    remedies = {
        'Set numerics.batchnorm = "stored" or "interpolate".': objective.batchnorm_split,
        'Remove state = "carry".': objective.state == "carry",
        'Remove precision = "native".': objective.half_weights,
    }
    if needed := [remedy for remedy, applies in remedies.items() if applies]:
        raise JobError(
            "The Hessian takes each batch by itself, in float32 at least and with fixed BatchNorm "
            "statistics, so it would belong to another surface than the one measured. "
            + " ".join(needed)
        )


def require_derivatives(replica: Replica, trial: Layout) -> None:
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
        # A factor with a gradient of its own shows a dead end in the very last step too.
        factor = loss.new_ones(()).requires_grad_()
        is_cut = loss.requires_grad and _has_dead_end(loss * factor, weights)
    if is_cut:
        raise JobError(
            "The loss has no second derivative: the model or the loss uses a function whose "
            "`backward` autograd cannot follow."
        )
    if _is_general(_is_asymmetric, replica, trial):
        raise JobError(
            "The Hessian that autograd gives is not symmetric, so some operation in the model or "
            "the loss has a wrong derivative. Write it out in plain torch operations."
        )
    if unseen := [
        name for name, slope in zip(trial.names, graph.slopes, strict=True) if slope is None
    ]:
        with local.at():
            for name in unseen:
                replica.tensors[name].data.mul_(1.5).add_(0.01)
            moved = float(local.loss_of(trial.pieces[0])[0].detach())
        if abs(moved - float(graph.loss)) > 1e-6 * abs(float(graph.loss)):
            raise JobError(
                f"The loss has no derivative in {listed(unseen)}, although it depends on some of "
                "them. Remove the detach, no_grad or .item() that hides them, or leave them out "
                "with model.vary."
            )
    if _is_general(_misses_slope, replica, trial):
        raise JobError(
            "The loss changes with the weights in a way that its gradient does not show. Look for "
            "a detach, .data, no_grad, an autograd.grad without create_graph=True, or a `backward` "
            "that is not the true derivative."
        )
    replica.restore()


def _is_general(
    has_fault: Callable[[LocalDerivatives, Tensor], bool], replica: Replica, trial: Layout
) -> bool:
    """Whether a fault shows at the model's weights, and at some that are scrambled.

    A kink nearby, or the rounding in a perfect fit, looks like a wrong derivative at one place.
    Each place has a direction that scales the weights, and so keeps exact zeros and ties.
    """
    originals = {name: replica.original(name) for name in trial.names}
    origin = torch.cat(list(map(as_vector, originals.values())))
    origin = origin.to(LocalDerivatives(replica, trial).like)

    def shows(place: int) -> bool:
        along = origin * gaussian(origin, torch.Generator().manual_seed(place)).sigmoid_()
        weights = from_vector(origin - 2 * along if place else origin, originals)
        return has_fault(LocalDerivatives(replica, trial, weights.items), along)

    return shows(0) and sum(map(shows, range(1, 1 + _SCRAMBLED))) >= 2


def _is_asymmetric(local: LocalDerivatives, _: Tensor) -> bool:
    generator = torch.Generator().manual_seed(0)
    first, second = (gaussian(local.like, generator) for _ in range(2))
    of_first, of_second = (local.sums(range(1), vector).vector for vector in (first, second))
    gap = abs(second @ of_first - first @ of_second)
    return bool(gap > _ASYMMETRY * (of_first.norm() + of_second.norm()))


def _misses_slope(local: LocalDerivatives, along: Tensor) -> bool:
    """Whether central differences settle on another slope than the gradient's."""
    here = local.sums(range(1), None)
    along *= here.vector != 0  # Such as an embedding's padding row, which torch holds still.
    slope, gaps = float(here.vector @ along), []

    def loss(step: float) -> float:
        with local.at(step * along):
            return float(local.loss_of(local.layout.pieces[0])[0].detach())

    for step in _STEPS:
        gaps.append(gap := (loss(step) - loss(-step)) / (2 * step) - slope)
        is_large = abs(gap) > _LEAST_GAP * (abs(slope) + abs(here.loss))
        if not (is_large and abs(gap - gaps[0]) < _STEADY * abs(gap)):
            return False
    return True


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
