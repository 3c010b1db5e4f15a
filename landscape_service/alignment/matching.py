"""Weight matching by coordinate descent (Ainsworth, Hayase and Srinivasa 2022)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from landscape_service.alignment.groups import Place, UnitGroup
from landscape_service.core.grid import Integers
from landscape_service.core.tensors import widened

_MOST_SWEEPS = 100
_LEAST_GAIN = 1e-6

Orders = dict[str, dict[int, Integers]]
"""By tensor and dimension: which old index each new one takes."""


def permuted(state: Mapping[str, Any], orders: Orders) -> dict[str, Any]:
    """A tensor under several names is permuted under them all."""
    moved = {}
    for name in orders.keys() & state.keys():
        tensor = state[name]
        for dim, order in orders[name].items():
            tensor = tensor.index_select(dim, torch.tensor(order, device=tensor.device))
        moved[id(state[name])] = tensor
    return {name: moved.get(id(value), value) for name, value in state.items()}


def orders_of(choices: Mapping[UnitGroup, Integers], tensors: Mapping[str, Tensor]) -> Orders:
    orders: Orders = {}
    for group, choice in choices.items():
        for place in group.places:
            size = tensors[place.name].shape[place.dim]
            order = orders.setdefault(place.name, {}).setdefault(place.dim, np.arange(size))
            order[place.indices] = order[place.indices[choice]]
    return orders


def match(
    groups: Sequence[UnitGroup], target: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> dict[UnitGroup, Integers]:
    """For each group, the order of its units that brings `weights` nearest to `target`."""
    moving = {name: widened(tensor).clone() for name, tensor in weights.items()}
    choices = {group: np.arange(len(group.places[0].indices)) for group in groups}
    names = {group: {place.name for place in group.places} & moving.keys() for group in groups}
    generator = np.random.default_rng(0)
    # A head's units are matched last: while the heads are wrong, that would only scramble them.
    for free in ([group for group in groups if not group.is_inner], groups):
        stale = {group for group in free if names[group]}
        for _ in range(_MOST_SWEEPS):
            for group in (free[index] for index in generator.permutation(len(free))):
                if group in stale:
                    stale.remove(group)
                    if (better := _improve(group, target, moving)) is not None:
                        choices[group] = choices[group][better]
                        stale |= {g for g in free if g is not group and names[g] & names[group]}
    return choices


def _by_unit(tensor: Tensor, place: Place) -> Tensor:
    rows = tensor.movedim(place.dim, 0)
    if not np.array_equal(place.indices.ravel(), np.arange(len(rows))):
        rows = rows[torch.from_numpy(place.indices).to(rows.device)]
    return widened(rows).reshape(len(place.indices), -1)


def _improve(
    group: UnitGroup, target: Mapping[str, Tensor], moving: dict[str, Tensor]
) -> Integers | None:
    from scipy.optimize import linear_sum_assignment  # Half a second, which few workers need.

    places = [place for place in group.places if place.name in moving]
    products = (_by_unit(target[p.name], p).conj() @ _by_unit(moving[p.name], p).T for p in places)
    similarity = torch.as_tensor(sum(products)).real.double().cpu().numpy()
    units, better = linear_sum_assignment(similarity, maximize=True)
    if similarity[units, better].sum() - similarity.trace() <= _LEAST_GAIN * abs(
        similarity.trace()
    ):
        return None
    moving |= permuted(
        {p.name: moving[p.name] for p in places}, orders_of({UnitGroup(places): better}, moving)
    )
    return np.asarray(better)
