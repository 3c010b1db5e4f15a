"""Aligns a checkpoint to the model's own weights, and verifies that it computes the same."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from landscape_service.alignment.groups import Symmetry, find_symmetry, model_outputs
from landscape_service.alignment.matching import GroupOrders, Orders, match, orders_of, permuted
from landscape_service.core.aliases import Json, ModelInputs, Outputs, StateValue
from landscape_service.core.errors import JobError, as_job_error, listed
from landscape_service.core.tensors import widened
from landscape_service.evaluate.feed import start_of
from landscape_service.evaluate.numerics import rounding
from landscape_service.evaluate.reference import reference
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.verify import agree
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch

_TRACED_SAMPLES = 3  # Tracing holds every tensor of a pass, so its batch is kept small.
_VERIFIED_BATCHES = 2  # Of each split, where all batches read the same parameters.
_EXCERPT_ENTRIES = 1 << 14  # The most of one output that is kept for comparison.
_TIMES_THE_ROUNDING = 10  # A permuted model takes every sum in another order.
_LOOSEST_TOLERANCE = 0.1


@dataclass(frozen=True)
class Alignment:
    """The permutations that bring a checkpoint nearest to the model, and what they achieve."""

    orders: Orders
    share: float
    """The share of the weights that lie in tensors that can be permuted."""
    before: float
    """The checkpoint's distance to the model's weights, as it was given."""
    after: float
    """That distance once it is permuted."""
    pinned: int
    """How many groups failed to give the same outputs, and so stay in place."""

    def facts(self, name: str) -> dict[str, Json]:
        """What a store records about the alignment of the checkpoint `name`."""
        return {
            "name": name,
            "share": self.share,
            "pinned_groups": self.pinned,
            "distance_before": self.before,
            "distance_after": self.after,
        }


def align(replica: Replica, state: Mapping[str, StateValue], moving: Collection[str]) -> Alignment:
    """Finds how to permute the units of `state` so that it lies nearest to the model's weights.

    Only buffers and the parameters in `moving` are permuted. Raises if no units can be.
    """
    checkpoint = {name: state[name].to(replica.device) for name in replica.tensors if name in state}
    parameters = dict(replica.model.named_parameters())
    permutable = {name for name in checkpoint if name in moving or name not in parameters}
    symmetry = _traced_symmetry(replica, permutable)
    target = {name: replica.original(name).to(replica.device) for name in moving}
    weights = {name: checkpoint[name] for name in moving}

    group_orders = _verified_match(replica, symmetry, checkpoint, target, weights)
    replica.restore()
    if not group_orders:
        raise _nothing_to_permute(symmetry)

    orders = orders_of(group_orders, checkpoint)
    permuted_weights = sum(parameters[name].numel() for name in orders if name in parameters)
    all_weights = sum(parameter.numel() for parameter in parameters.values())
    return Alignment(
        orders=_with_tied_names(replica, orders),
        share=permuted_weights / all_weights,
        before=_distance(target, weights),
        after=_distance(target, permuted(weights, orders)),
        pinned=len(symmetry.groups) - len(group_orders),
    )


def _traced_symmetry(replica: Replica, permutable: Collection[str]) -> Symmetry:
    """Traces the model on a few samples or, if that fails, on whole batches."""

    def first_samples(batch: Batch) -> ModelInputs:
        return start_of(batch, _TRACED_SAMPLES).inputs

    with as_job_error("Tracing the model to align it"):
        try:
            return find_symmetry(replica, permutable, first_samples)
        except Exception:  # Not every model takes part of a batch.
            return find_symmetry(replica, permutable, lambda batch: batch.inputs)


def _verified_match(
    replica: Replica,
    symmetry: Symmetry,
    checkpoint: Mapping[str, Tensor],
    target: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
) -> GroupOrders:
    """Matches `weights` to `target`, without the groups that change the checkpoint's outputs."""
    expected = _output_excerpts(replica, checkpoint, symmetry)
    precision = replica.objective.half_weights or replica.objective.precision
    dtype = next(iter(weights.values())).dtype
    tolerance = min(_TIMES_THE_ROUNDING * rounding(precision, dtype), _LOOSEST_TOLERANCE)

    def keeps_outputs(group_orders: GroupOrders) -> bool:
        candidate = permuted(checkpoint, orders_of(group_orders, checkpoint))
        excerpts = _output_excerpts(replica, candidate, symmetry)
        return all(agree(*pair, tolerance) for pair in zip(excerpts, expected, strict=True))

    groups = symmetry.groups
    while True:
        group_orders = match(groups, target, weights)
        if keeps_outputs(group_orders):
            return group_orders
        sound = [group for group in groups if keeps_outputs({group: group_orders[group]})]
        if not sound or len(sound) == len(groups):  # Every group is at fault, or no single one.
            return {}
        groups = sound


def _nothing_to_permute(symmetry: Symmetry) -> JobError:
    causes = symmetry.obstacles
    if symmetry.groups:
        causes = ["outputs that change when they are", *causes]
    return JobError(
        f"align: no units of this model can be permuted. They are held by: {listed(causes, 3)}."
    )


def _with_tied_names(replica: Replica, orders: Orders) -> Orders:
    """Repeats the order of a tied tensor under each of its names."""
    by_id = {id(replica.tensors[name]): order for name, order in orders.items()}
    state = replica.model.state_dict(keep_vars=True)
    by_name = {name: by_id[id(tensor)] for name, tensor in state.items() if id(tensor) in by_id}
    return orders | by_name


def _output_excerpts(
    replica: Replica, state: Mapping[str, Tensor], symmetry: Symmetry
) -> list[Tensor]:
    """Excerpts of what the model computes with `state` on each split, and in training."""
    excerpts: list[Tensor] = []

    def keep(outputs: Outputs) -> None:
        for output in tree.tensors(outputs):
            stride = output.numel() // _EXCERPT_ENTRIES + 1
            excerpts.append(output.flatten()[::stride].clone())

    batch_limit = None if symmetry.batches_may_differ else _VERIFIED_BATCHES
    with as_job_error("Evaluating a checkpoint"):
        for split, batches in replica.splits.items():
            predictions = reference(replica, state.items, {split: batches})
            for prediction in islice(predictions, batch_limit):
                keep(prediction.outputs)
        if symmetry.is_traced_in_training:
            first_split = next(iter(replica.splits.values()))
            inputs = private_copy(first_split[0].inputs)
            replica.load(state.items())
            keep(model_outputs(replica, inputs, is_training=True))
    return excerpts


def _distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    """The Euclidean distance between two sets of weights."""
    norms = (float((widened(first[name]) - second[name]).norm()) for name in first)
    return float(sum(norm**2 for norm in norms) ** 0.5)
