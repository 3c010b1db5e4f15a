"""A loss's derivatives on the workers: all on one, or with the data shared among them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.errors import JobError, as_job_error
from landscape_service.core.space import BY_DIFFERENCES
from landscape_service.curvature.derivatives import gaussian
from landscape_service.curvature.differences import derivatives_of
from landscape_service.curvature.layout import layout_of
from landscape_service.curvature.local import HessianLayout, HessianOperator, LocalDerivatives, Sums
from landscape_service.evaluate.numerics import tf32
from landscape_service.evaluate.replica import Replica, Weights
from landscape_service.workers.client import Client
from landscape_service.workers.scheduler import Computation
from landscape_service.workers.worker import Worker

_USUAL_PRODUCTS = 40

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def on_replica(
    replica: Replica, layout: HessianLayout, weights: Callable[[], Weights] = tuple
) -> HessianOperator:
    local = derivatives_of(replica, layout, weights)
    return HessianOperator(
        partial(local.sums, range(len(layout.pieces))), local.like, replica.objective.is_loss_a_mean
    )


def checked_layout(client: Client, names: Sequence[str], split: str) -> HessianLayout:
    """Raises if the loss has no Hessian, or one that is zero."""
    layout = client.call(_checked_layout, names, split, client.scheduler.workers)
    if layout.by_differences:
        log.info("%s", BY_DIFFERENCES)
    return layout


def _checked_layout(
    worker: Worker, names: Sequence[str], split: str, workers: int
) -> HessianLayout:
    layout = layout_of(worker.replica, names, split, workers)
    first = layout.pieces[0]
    few = replace(layout, pieces=[replace(first, rows=first.rows and first.rows[:2])])
    for trial in (few, layout):
        loss = on_replica(worker.replica, trial)
        if loss.product(gaussian(loss.like, torch.Generator().manual_seed(0))).any():
            return layout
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
        result: Result = client.call(_all_of, layout, function)
        return result
    bound = client.bound(_share_of, layout)
    computation = Computation(lambda _: (), largest_tile=1, points_to_follow=_USUAL_PRODUCTS)

    def sums(vector: Tensor | None, offset: Tensor | None) -> Sums:
        # While the workers stay the same, each gets the share whose graphs it has kept.
        count = min(client.scheduler.ready, len(layout.pieces))
        cuts = np.linspace(0, len(layout.pieces), count + 1).astype(int).tolist()
        arrays = [None if each is None else each.numpy() for each in (vector, offset)]
        computation.call = lambda tile: (bound, range(*cuts[tile.cells[0] :][:2]), *arrays)
        found = client.scheduler.run(computation, [np.arange(count)], count)
        shares = {int(cells[0]): Sums(a, b, torch.tensor(total)) for cells, (a, b, total) in found}
        if computation.fatal:
            raise computation.give_up()
        return reduce(add, (shares[index] for index in range(count)))

    return function(HessianOperator(sums, like, client.objective.is_loss_a_mean))


def _all_of(
    worker: Worker, layout: HessianLayout, function: Callable[[HessianOperator], Result]
) -> Result:
    with as_job_error("Differentiating the loss twice"), tf32(False):
        return function(on_replica(worker.replica, layout))


def _share_of(worker: Worker, layout: HessianLayout, indices: range, *arrays: Any) -> Any:
    if not (isinstance(worker.held, LocalDerivatives) and worker.held.layout == layout):
        worker.held = None  # Its memory is about to be needed.
        worker.held = derivatives_of(worker.replica, layout)
    vector, offset = (None if array is None else torch.tensor(array) for array in arrays)
    with as_job_error("Differentiating the loss twice"):
        sums = worker.held.sums(indices, vector, offset)
    return sums.loss, sums.count, sums.vector.cpu().numpy()
