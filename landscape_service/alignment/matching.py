"""Weight matching by coordinate descent (Ainsworth, Hayase and Srinivasa 2022)."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from landscape_service.alignment.groups import Place, UnitGroup
from landscape_service.core.aliases import StateValue
from landscape_service.core.grid import Integers
from landscape_service.core.tensors import widened

_MOST_SWEEPS = 100  # Over all the groups, in case the descent does not settle.
_LEAST_GAIN = 1e-6  # The share of its similarity that a group must gain to be reordered.

Orders = dict[str, dict[int, Integers]]
"""By tensor and dimension: which old index each new one takes."""

GroupOrders = dict[UnitGroup, Integers]
"""By group: which old unit each new one takes."""


def permuted(state: Mapping[str, StateValue], orders: Orders) -> dict[str, StateValue]:
    """Returns `state` in these orders. A tensor with several names is permuted under them all."""
    permuted_by_id = {}
    for name in orders.keys() & state.keys():
        tensor = state[name]
        for dim, order in orders[name].items():
            tensor = tensor.index_select(dim, torch.tensor(order, device=tensor.device))
        permuted_by_id[id(state[name])] = tensor
    return {name: permuted_by_id.get(id(value), value) for name, value in state.items()}


def orders_of(group_orders: GroupOrders, tensors: Mapping[str, Tensor]) -> Orders:
    """Turns the orders of groups into those of the tensors' dimensions that hold them."""
    orders: Orders = {}
    for group, unit_order in group_orders.items():
        for place in group.places:
            size = tensors[place.name].shape[place.dim]
            by_dim = orders.setdefault(place.name, {})
            order = by_dim.setdefault(place.dim, np.arange(size))
            order[place.indices] = order[place.indices[unit_order]]
    return orders


def match(
    groups: Sequence[UnitGroup], target: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> GroupOrders:
    """For each group, the order of its units that brings `weights` nearest to `target`."""
    current = {name: widened(tensor).clone() for name, tensor in weights.items()}
    group_orders: GroupOrders = {group: np.arange(len(group.places[0].indices)) for group in groups}
    names = {group: {place.name for place in group.places} & current.keys() for group in groups}
    generator = np.random.default_rng(0)

    def descend(free: Sequence[UnitGroup]) -> None:
        """Reorders one group at a time. That makes the groups that share its tensors stale."""
        stale = {group for group in free if names[group]}
        for _ in range(_MOST_SWEEPS):
            for index in generator.permutation(len(free)):
                group = free[index]
                if group not in stale:
                    continue
                better = _reorder(group, target, current)
                if better is not None:
                    group_orders[group] = group_orders[group][better]
                    stale.update(other for other in free if names[other] & names[group])
                stale.remove(group)

    # A head's units are matched last: while the heads are wrong, that would only scramble them.
    descend([group for group in groups if not group.is_inner])
    descend(groups)
    return group_orders


def _by_unit(tensor: Tensor, place: Place) -> Tensor:
    """A tensor's weights as a matrix, with a row for each of the place's units."""
    rows = tensor.movedim(place.dim, 0)
    if not np.array_equal(place.indices.ravel(), np.arange(len(rows))):
        rows = rows[torch.from_numpy(place.indices).to(rows.device)]
    return widened(rows).reshape(len(place.indices), -1)


def _reorder(
    group: UnitGroup, target: Mapping[str, Tensor], current: dict[str, Tensor]
) -> Integers | None:
    """Puts a group's units in `current` into their best order, and returns that order.

    Where that would gain next to nothing, it changes nothing and returns None.
    """
    from scipy.optimize import linear_sum_assignment  # Half a second, which few workers need.

    def similarity_at(place: Place) -> Tensor:
        return _by_unit(target[place.name], place).conj() @ _by_unit(current[place.name], place).T

    places = [place for place in group.places if place.name in current]
    total = torch.as_tensor(sum(map(similarity_at, places)))
    similarity = total.real.double().cpu().numpy()
    units, better = linear_sum_assignment(similarity, maximize=True)
    as_it_is = similarity.trace()
    gain = similarity[units, better].sum() - as_it_is
    if gain <= _LEAST_GAIN * abs(as_it_is):
        return None
    tensors = {place.name: current[place.name] for place in places}
    current.update(permuted(tensors, orders_of({UnitGroup(places): better}, current)))
    return np.asarray(better)
