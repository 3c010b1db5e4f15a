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

_SAME_LOSS = 1e-4  # The relative gap within which two losses agree.
_SAME_DERIVATIVE = 1e-3  # The same for two slopes, or two Hessian products.
_TIMES_THE_ROUNDING = 10  # Losses may also differ by this many times their gap to float64.
_TIMES_THE_ERROR = 2  # Products may also differ by this many times the differences' own error.
_NO_SLOPE = 1e-11  # A slope this small counts as zero.


def require_supported(objective: Objective) -> None:
    """Raises if the job has a setting that the Hessian cannot follow."""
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
    """Raises if a forward pass changes the model's parameters."""
    local = LocalDerivatives(replica, trial)
    with local.at():
        local.loss_of(trial.pieces[0])
    changed = [
        name
        for name, tensor in replica.tensors.items()
        if isinstance(tensor, nn.Parameter) and not equal(tensor, replica.original(name).to(tensor))
    ]
    if changed:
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
    usual = _loss_under_autograd(LocalDerivatives(replica, trial))
    in_float64 = _loss_under_autograd(LocalDerivatives(replica, trial, is_float64=True))
    if not _is_close(usual, in_float64):
        raise JobError(
            "Autograd has no true second derivative of this loss, and differences in float64 "
            "would draw other random numbers than a sweep. Put the noise into the batches, or "
            "make the model float64."
        )


def _loss_as_swept(local: LocalDerivatives) -> float:
    """The layout's loss with torch's usual kernels, as a sweep computes it."""
    local.load()
    with torch.set_grad_enabled(local.replica.objective.scoring.gradients), tf32(False):
        return _total_loss(local)


def _loss_under_autograd(local: LocalDerivatives) -> float:
    """The layout's loss as it is computed for its derivatives."""
    with local.at():
        return _total_loss(local)


def _total_loss(local: LocalDerivatives) -> float:
    """The loss over all the layout's pieces, with the weights that are loaded."""
    loss = count = 0.0
    for piece in local.layout.pieces:
        share, items = local.loss_of(piece)
        loss += float(share.detach())
        count += float(items)
    if local.replica.objective.is_loss_a_mean and count:
        return loss / count
    return loss


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_SAME_LOSS, abs_tol=1e-14)


def needs_differences(replica: Replica, trial: HessianLayout) -> bool:
    """Whether autograd's second derivative is absent or wrong. Raises if its first is wrong."""
    differences = Differences(replica, trial)
    base = _AWAY * differences.random_step
    here = differences.gradient(range(1), base)
    if not _is_finite(here):  # The step left the loss's domain.
        base = 0 * base
        here = differences.gradient(range(1), None)
    if not _is_finite(here):
        return False  # Such curvature is NaN.
    unseen = [name for name, tensor in differences.tensors.items() if tensor.grad is None]
    along = _test_direction(differences, here, unseen)
    _require_true_slope(differences, here, base, along, unseen)
    estimate = differences.product_of(0, along, base)
    expected = estimate.sums.vector
    with suppress(RuntimeError):  # Torch's word for a derivative that it lacks.
        # In its own dtype too, since the model may use other kernels there.
        LocalDerivatives(replica, trial).sums(range(1), along)
        in_float64 = LocalDerivatives(replica, trial, is_float64=True)
        by_autograd = in_float64.sums(range(1), along, base).vector
        allowed = (
            _SAME_DERIVATIVE * expected.norm()
            + _AWAY**2 * here.vector.norm() / along.norm()
            + _TIMES_THE_ERROR * estimate.error
        )
        return not (by_autograd - expected).norm() <= allowed
    return True


def _is_finite(sums: Sums) -> bool:
    return math.isfinite(sums.loss) and bool(sums.vector.isfinite().all())


def _test_direction(differences: Differences, here: Sums, unseen: list[str]) -> Tensor:
    """A random direction to check the derivatives along.

    It leaves out single entries that have no gradient, as in a row that is held still.
    """
    along = differences.random_step.clone()
    parts = along.split(differences.sizes)
    slopes = here.vector.split(differences.sizes)
    for name, part, slope in zip(differences.tensors, parts, slopes, strict=True):
        if name not in unseen and slope.any():
            part.masked_fill_(slope == 0, 0)
    return along


def _require_true_slope(
    differences: Differences, here: Sums, base: Tensor, along: Tensor, unseen: list[str]
) -> None:
    """Raises if the gradient `here` does not tell how the loss changes along a direction.

    `unseen` names the tensors that got no gradient. They are blamed if the rest is right.
    """
    if _slope_agrees(differences, here, base, along):
        return
    seen_only = along.clone()
    for name, part in zip(differences.tensors, seen_only.split(differences.sizes), strict=True):
        if name in unseen:
            part.zero_()
    if unseen and _slope_agrees(differences, here, base, seen_only):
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


def _slope_agrees(local: LocalDerivatives, here: Sums, base: Tensor, along: Tensor) -> bool:
    """Whether a central difference of the loss, at some step, is what the gradient says."""

    def loss(step: float) -> float:
        with local.at(base + step * along):
            share, _ = local.loss_of(local.layout.pieces[0])
            return float(share.detach())

    slope = float(here.vector @ along)
    allowed = _SAME_DERIVATIVE * float((here.vector * along).norm()) + _NO_SLOPE
    for step in _STEPS:
        difference = (loss(step) - loss(-step)) / (2 * step)
        if not abs(difference - slope) > allowed:  # A NaN is no evidence against the gradient.
            return True
    return False
