"""Evaluates whole sets of weights that need not lie in any subspace."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from landscape_service.core.errors import blame
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace, named_tensors
from landscape_service.evaluate.feed import placed
from landscape_service.evaluate.path import EagerPath
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica, replica_of
from landscape_service.objective.memory import free_memory
from landscape_service.objective.objective import Objective
from landscape_service.objective.snapshot import best_device


@contextmanager
def holding(objective: Objective, state: Mapping[str, Tensor]) -> Iterator[Replica]:
    """The model with `state` in it: a subspace with no directions, moved to its origin."""
    stacks = {
        name: state[name].to("cpu", torch.promote_types(tensor.dtype, torch.float32))[None]
        for name, tensor in named_tensors(objective.model).items()
        if name in state and (tensor.is_floating_point() or tensor.is_complex())
    }
    with replica_of(objective, Subspace(stacks, Space("point", [], [])), best_device()) as replica:
        yield replica


def evaluate_states(
    objective: Objective, states: Iterable[Mapping[str, Tensor]]
) -> Iterator[dict[str, float]]:
    """Each state's metrics by the reference, with one state in memory at a time."""
    device = best_device()
    resident = placed(objective, device, free_memory(device) // 3)
    for state in states:
        with holding(objective, state) as replica, blame("Evaluating a checkpoint"):
            values = EagerPath(replica, resident, Plan())(replica.origin_row[None])[0][0].tolist()
        yield dict(zip(objective.columns, values, strict=True))
