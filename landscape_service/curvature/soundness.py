"""Checks autograd against the loss that a sweep measures: its value, its slope and its bend.

Autograd is silent about what it cannot see, such as a `detach` or a hand-written `backward`.
"""

import math
from contextlib import suppress

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, listed
from landscape_service.curvature.differences import Differences
from landscape_service.curvature.local import HessianLayout, LocalDerivatives, Sums
from landscape_service.evaluate.numerics import tf32
from landscape_service.evaluate.replica import Replica
from landscape_service.objective.objective import Objective
from landscape_service.objective.snapshot import equal

# Shares of the weights' norm. The checks are made a little away from the weights, where no slope
# is zero by chance. Kinks spoil only long steps, and rounding only short ones.
_AWAY = 1e-3
_STEPS = 1e-7, 1e-9, 1e-5, 1e-3
_SAME_LOSS = 1e-4
_TIMES_THE_ROUNDING = 10
_TIMES_THE_ERROR = 2
_SAME_DERIVATIVE = 1e-3
_NO_SLOPE = 1e-11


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


def require_unchanged_weights(replica: Replica, trial: HessianLayout) -> None:
    local = LocalDerivatives(replica, trial)
    with local.at():
        local.loss_of(trial.pieces[0])
    parameters = {n: t for n, t in replica.tensors.items() if isinstance(t, nn.Parameter)}
    if changed := [n for n, p in parameters.items() if not equal(p, replica.original(n).to(p))]:
        raise JobError(
            f"The model changes {listed(changed)} by itself, by merging or clamping, so its "
            "Hessian would not be that of the surface."
        )


def require_same_loss(
    replica: Replica, whole_batches: HessianLayout, layout: HessianLayout
) -> None:
    """Raises if the loss that `layout` differentiates is not the one that a sweep measures."""
    measured = _loss_as_swept(LocalDerivatives(replica, whole_batches))
    differentiated = _loss_under_autograd(LocalDerivatives(replica, layout))
    if not math.isfinite(measured) or _is_close(differentiated, measured):
        return
    exact = _loss_under_autograd(LocalDerivatives(replica, layout, is_float64=True))
    if abs(differentiated - measured) <= _TIMES_THE_ROUNDING * abs(differentiated - exact):
        return
    raise JobError(
        f"Under autograd the loss is {differentiated:.6g}, but a sweep measures {measured:.6g}, so "
        "its Hessian would be that of another function. Make the model compute the same with "
        "gradients as without. For nn.TransformerEncoder with a padding mask, pass "
        "enable_nested_tensor=False, or leave the padded positions out of what follows."
    )


def require_same_draws(replica: Replica, trial: HessianLayout) -> None:
    """Raises if float64 changes the loss of a model that draws random numbers."""
    each = (LocalDerivatives(replica, trial, is_float64=is_wide) for is_wide in (False, True))
    if not _is_close(*map(_loss_under_autograd, each)):
        raise JobError(
            "Autograd has no true second derivative of this loss, and differences in float64 "
            "would draw other random numbers than a sweep. Put the noise into the batches, or "
            "make the model float64."
        )


def _loss_as_swept(local: LocalDerivatives) -> float:
    local.load()
    with torch.set_grad_enabled(local.replica.objective.scoring.gradients), tf32(False):
        return _total_loss(local)


def _loss_under_autograd(local: LocalDerivatives) -> float:
    with local.at():
        return _total_loss(local)


def _total_loss(local: LocalDerivatives) -> float:
    loss, count = 0.0, 0.0
    for piece in local.layout.pieces:
        share, items = local.loss_of(piece)
        loss, count = loss + float(share.detach()), count + float(items)
    return loss / (count or 1) if local.replica.objective.is_loss_a_mean else loss


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_SAME_LOSS, abs_tol=1e-14)


def needs_differences(replica: Replica, trial: HessianLayout) -> bool:
    """Whether autograd's second derivative is absent or wrong. Raises if its first is wrong."""
    differences = Differences(replica, trial)
    base = _AWAY * differences.random_step
    here = differences.gradient(range(1), base)
    if not (math.isfinite(here.loss) and here.vector.isfinite().all()):
        base, here = 0 * base, differences.gradient(range(1), None)  # It left the loss's domain.
    if not (math.isfinite(here.loss) and here.vector.isfinite().all()):
        return False  # Such curvature is NaN.
    unseen = [name for name, tensor in differences.tensors.items() if tensor.grad is None]
    along = _direction(differences, here, unseen)
    _require_true_slope(differences, here, base, along, unseen)
    product, error = differences.product_of(0, along, base)
    expected = product.vector
    with suppress(RuntimeError):  # Torch's word for a derivative that it lacks.
        LocalDerivatives(replica, trial).sums(range(1), along)  # Its kernels may be others.
        exact = LocalDerivatives(replica, trial, is_float64=True)
        found = exact.sums(range(1), along, base).vector
        allowed = _SAME_DERIVATIVE * expected.norm() + _AWAY**2 * here.vector.norm() / along.norm()
        return not (found - expected).norm() <= allowed + _TIMES_THE_ERROR * error
    return True


def _direction(differences: Differences, here: Sums, unseen: list[str]) -> Tensor:
    """Random, but without single entries that have no gradient, as in a row that is held still."""
    along = differences.random_step.clone()
    parts = (each.split(differences.sizes) for each in (along, here.vector))
    for name, part, slope in zip(differences.tensors, *parts, strict=True):
        part *= 1 if name in unseen or not slope.any() else slope != 0
    return along


def _require_true_slope(
    differences: Differences, here: Sums, base: Tensor, along: Tensor, unseen: list[str]
) -> None:
    if _has_slope(differences, here, base, along):
        return
    seen_only = along.clone()
    for name, part in zip(differences.tensors, seen_only.split(differences.sizes), strict=True):
        part *= name not in unseen
    if unseen and _has_slope(differences, here, base, seen_only):
        raise JobError(
            f"The loss has no derivative in {listed(unseen)}, although it depends on some of "
            "them. Remove the detach, no_grad or .item() that hides them, or leave them out "
            "with model.vary."
        )
    raise JobError(
        "The loss changes with the weights in a way that its gradient does not show. Look for "
        "a detach, .data, no_grad, an autograd.grad without create_graph=True, or a `backward` "
        "that is not the true derivative."
    )


def _has_slope(local: LocalDerivatives, here: Sums, base: Tensor, along: Tensor) -> bool:
    """Whether a central difference of the loss, at some step, is what the gradient says."""

    def loss(step: float) -> float:
        with local.at(base + step * along):
            return float(local.loss_of(local.layout.pieces[0])[0].detach())

    slope = float(here.vector @ along)
    allowed = _SAME_DERIVATIVE * float((here.vector * along).norm()) + _NO_SLOPE
    found = ((loss(step) - loss(-step)) / (2 * step) for step in _STEPS)
    return any(not abs(each - slope) > allowed for each in found)
