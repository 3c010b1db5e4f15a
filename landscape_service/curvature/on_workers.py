"""A loss's derivatives on the workers: all on one, or with the data shared among them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from operator import add
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.errors import JobError, as_job_error
from landscape_service.core.grid import Floats
from landscape_service.core.space import BY_DIFFERENCES
from landscape_service.curvature.derivatives import gaussian
from landscape_service.curvature.differences import Differences
from landscape_service.curvature.gauss_newton import (
    GaussNewton,
    GaussNewtonByDifferences,
    require_visible_outputs,
)
from landscape_service.curvature.layout import layout_of
from landscape_service.curvature.local import HessianLayout, HessianOperator, LocalDerivatives, Sums
from landscape_service.evaluate.numerics import tf32
from landscape_service.evaluate.replica import Replica, Weights
from landscape_service.workers.client import Client
from landscape_service.workers.pool import request
from landscape_service.workers.scheduler import Computation
from landscape_service.workers.tiling import Speed
from landscape_service.workers.worker import Worker

_USUAL_PRODUCTS = 40

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def derivatives_of(
    replica: Replica, layout: HessianLayout, weights: Callable[[], Weights] = tuple
) -> LocalDerivatives:
    """The loss's derivatives, with the matrix and the method that the layout names."""
    if layout.is_gauss_newton:
        return (GaussNewtonByDifferences if layout.by_differences else GaussNewton)(
            replica, layout, weights
        )
    return (Differences if layout.by_differences else LocalDerivatives)(replica, layout, weights)


def on_replica(
    replica: Replica, layout: HessianLayout, weights: Callable[[], Weights] = tuple
) -> HessianOperator:
    """The Hessian of a whole split on this one replica, at `weights`."""
    local = derivatives_of(replica, layout, weights)
    return HessianOperator(
        partial(local.sums, range(len(layout.pieces))), local.like, replica.objective.is_loss_a_mean
    )


def checked_layout(
    client: Client, names: Sequence[str], split: str, is_gauss_newton: bool = False
) -> HessianLayout:
    """Lets a worker find how to take the Hessian. Raises if there is none, or it is zero."""
    client.try_the_model()
    layout = client.call(_checked_layout, names, split, client.scheduler.workers, is_gauss_newton)
    if layout.by_differences:
        log.info("%s", BY_DIFFERENCES)
    return layout


def _checked_layout(
    worker: Worker, names: Sequence[str], split: str, workers: int, is_gauss_newton: bool
) -> HessianLayout:
    """Finds the layout on this worker, and raises if a product with the Hessian is zero."""
    if is_gauss_newton:
        require_visible_outputs(worker.replica.objective)
    layout = layout_of(worker.replica, names, split, workers)
    layout = replace(layout, is_gauss_newton=is_gauss_newton)
    first = layout.pieces[0]
    few = replace(layout, pieces=[replace(first, rows=first.rows and first.rows[:2])])
    for trial in (few, layout):
        loss = on_replica(worker.replica, trial)
        if loss.product(gaussian(loss.like, torch.Generator().manual_seed(0))).any():
            return layout
    if is_gauss_newton:
        raise JobError(
            "The Gauss-Newton matrix is zero at the model's weights, since the loss is linear in "
            "the model's outputs. So it is if the model returns its own loss, which hides them. "
            "Name a [loss] that bends in the outputs: for log-probabilities, CrossEntropyLoss "
            "gives the same loss as NLLLoss."
        )
    raise JobError(
        "The Hessian is zero at the model's weights: the loss is flat or linear in all that may "
        "move. Check the loss and model.vary."
    )


def with_derivatives(
    client: Client,
    layout: HessianLayout,
    like: Tensor,
    function: Callable[[HessianOperator], Result],
) -> Result:
    """Runs `function` at the model's own weights.

    A lone worker runs all of it, so that vectors stay on its device. Otherwise it runs here.
    """
    if client.has_one_worker or len(layout.pieces) == 1:
        return client.call(_all_of, layout, function)
    share_of = client.bound(_share_of, layout)
    speeds: dict[int, Speed] = {}

    def sums(vector: Tensor | None, offset: Tensor | None) -> Sums:
        # While the workers stay the same, each gets the share whose graphs it has kept.
        count = min(client.scheduler.ready, len(layout.pieces))
        cuts = np.linspace(0, len(layout.pieces), count + 1).astype(int).tolist()
        shares = [range(start, stop) for start, stop in pairwise(cuts)]
        vector_array, offset_array = (None if t is None else t.numpy() for t in (vector, offset))
        computation = Computation(
            lambda tile: request(share_of, shares[tile.cells[0]], vector_array, offset_array),
            largest_tile=1,
            points_to_follow=_USUAL_PRODUCTS,
            speeds=speeds,
        )
        results = client.scheduler.run(computation, [np.arange(count)], count)
        by_share = {
            int(cells[0]): Sums(loss, items, torch.tensor(total))
            for cells, (loss, items, total) in results
        }
        if computation.fatal:
            raise computation.give_up()
        return reduce(add, (by_share[index] for index in range(count)))

    return function(HessianOperator(sums, like, client.objective.is_loss_a_mean))


def _all_of(
    worker: Worker, layout: HessianLayout, function: Callable[[HessianOperator], Result]
) -> Result:
    """Runs `function` on this worker's Hessian of the whole split."""
    with as_job_error("Differentiating the loss twice"), tf32(False):
        return function(on_replica(worker.replica, layout))


def _share_of(
    worker: Worker,
    layout: HessianLayout,
    indices: range,
    vector_array: Floats | None,
    offset_array: Floats | None,
) -> tuple[float, float, Floats]:
    """Returns the sums over some pieces of the data, as arrays, which Ray sends without a copy."""
    derivatives = worker.find_state(LocalDerivatives)
    if derivatives is None or derivatives.layout != layout:
        derivatives = None
        worker.set_state(None)  # Its memory is about to be needed.
        derivatives = derivatives_of(worker.replica, layout)
        worker.set_state(derivatives)
    arrays = vector_array, offset_array
    vector, offset = (None if array is None else torch.tensor(array) for array in arrays)
    with as_job_error("Differentiating the loss twice"):
        sums = derivatives.sums(indices, vector, offset)
    return sums.loss, sums.count, sums.vector.cpu().numpy()
