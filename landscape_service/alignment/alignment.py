"""Aligns a checkpoint to the model's own weights, and verifies that it computes the same."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor

from landscape_service.alignment.groups import Symmetry, UnitGroup, find_symmetry, model_outputs
from landscape_service.alignment.matching import Orders, match, orders_of, permuted
from landscape_service.core.errors import JobError, as_job_error, listed
from landscape_service.core.grid import Integers
from landscape_service.core.tensors import widened
from landscape_service.evaluate.feed import start_of
from landscape_service.evaluate.numerics import rounding
from landscape_service.evaluate.reference import reference
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.verify import agree
from landscape_service.objective import tree

_TRACED_SAMPLES = 3
_VERIFIED_BATCHES = 2
_EXCERPT = 1 << 14
_LOOSER = 10  # Than rounding, since every sum is taken in another order.


@dataclass(frozen=True)
class Alignment:
    orders: Orders
    share: float
    """Of the weights, those that lie in tensors that can be permuted."""
    before: float
    after: float
    """The distance to the model's weights."""
    pinned: int
    """How many groups failed to give the same outputs, and so stay."""

    def facts(self, name: str) -> dict[str, Any]:
        distances = {"distance_before": self.before, "distance_after": self.after}
        return {"name": name, "share": self.share, "pinned_groups": self.pinned} | distances


def align(replica: Replica, state: Mapping[str, Any], moving: Collection[str]) -> Alignment:
    own = {name: state[name].to(replica.device) for name in replica.tensors if name in state}
    parameters = dict(replica.model.named_parameters())
    names = {name for name in own if name in moving or name not in parameters}
    with as_job_error("Tracing the model to align it"):
        try:
            symmetry = find_symmetry(replica, names, lambda b: start_of(b, _TRACED_SAMPLES).inputs)
        except Exception:  # Not every model takes part of a batch.
            symmetry = find_symmetry(replica, names, lambda batch: batch.inputs)
    target = {name: replica.original(name).to(replica.device) for name in moving}
    weights, groups = {name: own[name] for name in moving}, symmetry.groups
    expected = _outputs(replica, own, symmetry)
    precision = replica.objective.half_weights or replica.objective.precision
    tolerance = min(_LOOSER * rounding(precision, next(iter(weights.values())).dtype), 0.1)

    def is_same(choices: Mapping[UnitGroup, Integers]) -> bool:
        found = _outputs(replica, permuted(own, orders_of(choices, own)), symmetry)
        return all(agree(*pair, tolerance) for pair in zip(found, expected, strict=True))

    while not is_same(choices := match(groups, target, weights)):
        sound = [group for group in groups if is_same({group: choices[group]})]
        groups = sound if len(sound) < len(groups) else []
        if not groups:
            break
    replica.restore()
    if not groups:
        causes = ["outputs that change when they are"] * bool(symmetry.groups) + symmetry.obstacles
        raise JobError(
            f"align: no units of this model can be permuted. They are held by: {listed(causes, 3)}."
        )
    orders = orders_of(choices, own)
    share = sum(parameters[n].numel() for n in orders if n in parameters) / sum(
        p.numel() for p in parameters.values()
    )
    before, after = (_distance(target, each) for each in (weights, permuted(weights, orders)))
    by_tensor = {id(replica.tensors[name]): order for name, order in orders.items()}
    named = replica.model.state_dict(keep_vars=True).items()  # With each name of a tied tensor.
    orders |= {name: by_tensor[id(tensor)] for name, tensor in named if id(tensor) in by_tensor}
    return Alignment(orders, share, before, after, len(symmetry.groups) - len(groups))


def _outputs(replica: Replica, state: Mapping[str, Tensor], symmetry: Symmetry) -> list[Tensor]:
    """Excerpts of what the model computes on each split, and in training."""
    found: list[Tensor] = []

    def keep(outputs: Any) -> None:
        flat = (output.flatten() for output in tree.tensors(outputs))
        found.extend(each[:: len(each) // _EXCERPT + 1].clone() for each in flat)

    count = None if symmetry.varies else _VERIFIED_BATCHES
    with as_job_error("Evaluating a checkpoint"):
        for name, batches in replica.splits.items():
            for prediction in islice(reference(replica, state.items, {name: batches}), count):
                keep(prediction.outputs)
        if symmetry.is_traced_in_training:
            inputs = private_copy(next(iter(replica.splits.values()))[0].inputs)
            replica.load(state.items())
            keep(model_outputs(replica, inputs, is_training=True))
    return found


def _distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    squares = (float((widened(first[name]) - second[name]).norm()) ** 2 for name in first)
    return float(sum(squares) ** 0.5)
