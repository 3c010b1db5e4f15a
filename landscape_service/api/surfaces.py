"""The three functions of torch-secorder's landscape module, on our evaluator."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.aliases import ModelInputs, Outputs, Targets
from landscape_service.core.errors import JobError
from landscape_service.core.grid import require_size
from landscape_service.core.tensors import widened
from landscape_service.evaluate.evaluator import Evaluator, PointError
from landscape_service.evaluate.feed import start_of
from landscape_service.evaluate.replica import Replica, private_copy, replica_of
from landscape_service.evaluate.verify import probe_points
from landscape_service.objective import tree
from landscape_service.objective.classification import is_plain_cross_entropy
from landscape_service.objective.model_call import ModelCall
from landscape_service.objective.objective import (
    Batch,
    Metric,
    ModelConventions,
    Objective,
    Placement,
    Score,
    Scoring,
)
from landscape_service.objective.scores import ClassLoss, TorchLoss, UserLoss, as_torch_loss
from landscape_service.objective.seeding import random_state
from landscape_service.objective.vary import select
from landscape_service.spaces.file import as_direction, given_space, with_buffers
from landscape_service.spaces.noise import Normalize, random_direction

Loss = Callable[[Outputs, Targets], Tensor | float]
Direction = Sequence[Tensor] | Mapping[str, Tensor]
Bounds = tuple[float, float]

_POINTS_AT_ONCE = 1 << 16  # About this many points are evaluated in one call.


def compute_loss_surface_1d(
    model: nn.Module,
    loss_fn: Loss,
    inputs: ModelInputs,
    targets: Targets,
    direction: Direction,
    alpha_range: Bounds = (-1.0, 1.0),
    num_points: int = 50,
) -> tuple[Tensor, Tensor]:
    """The steps along `direction`, and `loss_fn(model(inputs), targets)` at each, in eval mode."""
    (alphas,), losses = _surface(
        model, loss_fn, inputs, targets, [direction], [alpha_range], num_points
    )
    return alphas, losses


def compute_loss_surface_2d(
    model: nn.Module,
    loss_fn: Loss,
    inputs: ModelInputs,
    targets: Targets,
    direction1: Direction,
    direction2: Direction,
    alpha_range: Bounds = (-1.0, 1.0),
    beta_range: Bounds = (-1.0, 1.0),
    num_points: int = 25,
) -> tuple[Tensor, Tensor, Tensor]:
    """The steps along each direction, and the losses indexed [alpha, beta], in eval mode."""
    directions = [direction1, direction2]
    ranges = [alpha_range, beta_range]
    (alphas, betas), losses = _surface(
        model, loss_fn, inputs, targets, directions, ranges, num_points
    )
    return alphas, betas, losses


def create_random_direction(
    model: nn.Module, *, normalize: Normalize = "unit", seed: int | None = None
) -> list[Tensor]:
    """One Gaussian tensor for each parameter, by default of norm 1.

    Under "filter" and "layer" it has the norms of the weights, and biases stay put. Without a
    seed, one is drawn from torch's global generator.
    """
    seed = int(torch.randint(1 << 62, ())) if seed is None else seed
    parts = random_direction(model, select(model), normalize, False, [seed, 0])
    return [
        parts[name].to(p.device) if name in parts else torch.zeros_like(widened(p))
        for name, p in model.named_parameters()
    ]


def _surface(
    model: nn.Module,
    loss_fn: Loss,
    inputs: ModelInputs,
    targets: Targets,
    directions: Sequence[Direction],
    ranges: Sequence[Bounds],
    count: int,
) -> tuple[list[Tensor], Tensor]:
    """The `count` steps along each direction, and the loss at every combination of them."""
    if count < 1 or not all(math.isfinite(high - low) for low, high in ranges):
        raise JobError("num_points must be at least 1, and each range finite.")
    total = count ** len(ranges)
    require_size(total)
    origin = select(model)
    device = next(model.parameters()).device
    named = [as_direction(given, model, origin, "The direction") for given in directions]
    subspace = given_space(*with_buffers(model, origin, named, "interpolate"))
    weights_dtype = next(iter(origin.values())).real.dtype
    dtype = torch.promote_types(weights_dtype, torch.float32)
    axes = [torch.linspace(*bounds, count, dtype=dtype, device="cpu") for bounds in ranges]
    losses = torch.empty(total, dtype=dtype, device="cpu")
    with replica_of(_objective(model, loss_fn, inputs, targets), device) as replica:
        replica.use(replace(replica.objective.inferred, random=_draws_random_numbers(replica)))
        evaluator = Evaluator(replica, subspace, probe_points(ranges))
        evaluator.tune(total)
        steps = [axis.numpy() for axis in axes]
        width = total // count  # The points that share an alpha.
        rows = max(1, _POINTS_AT_ONCE // width)
        for start in range(0, count, rows):
            mesh = np.meshgrid(
                steps[0][start : start + rows], *steps[1:], indexing="ij", copy=False
            )
            points = np.stack(mesh).reshape(len(steps), -1).T
            try:
                tally = evaluator(points)
            except PointError as error:
                raise error.__cause__ or error from None
            losses.numpy()[start * width : (start + rows) * width] = tally.values[:, 0]
    return axes, losses.reshape([count] * len(ranges))


def _objective(model: nn.Module, loss_fn: Loss, inputs: ModelInputs, targets: Targets) -> Objective:
    """An objective that is just `loss_fn(model(inputs), targets)`, with nothing inferred."""
    batch = tree.mapped(lambda t: widened(t.detach()), Batch(((inputs,), {}), targets))
    known_loss = as_torch_loss(loss_fn)
    score = _score(known_loss, targets)
    on_host = frozenset(i for i, tensor in enumerate(tree.tensors(batch)) if not tensor.is_cuda)
    if len(on_host) == len(tree.tensors(batch)):
        on_host = frozenset()
    known = ModelConventions({"data": Batch._make}, ModelCall(), [score], False, Placement(on_host))
    return Objective(
        model, {"data": [batch]}, Scoring({"loss": Metric(known_loss or loss_fn)}), tried=known
    )


def _score(known_loss: nn.Module | None, targets: Targets) -> Score:
    """How to score a batch. `known_loss` is the loss as one of torch's own, if it is one."""
    has_class_labels = isinstance(targets, Tensor) and targets.dtype == torch.int64
    if (
        has_class_labels
        and isinstance(known_loss, nn.CrossEntropyLoss)
        and is_plain_cross_entropy(known_loss)
        and known_loss.reduction == "mean"
    ):
        classes = ClassLoss("loss", known_loss.ignore_index)
        return Score("loss", classes, {"loss": "weight"}, is_torch_loss=True)
    call = TorchLoss("loss") if known_loss else UserLoss("loss")
    return Score("loss", call, {"loss": "whole"}, is_torch_loss=bool(known_loss))


def _draws_random_numbers(replica: Replica) -> bool:
    """Whether computing the loss advances a random generator."""
    objective = replica.objective
    before = random_state()
    batch = replica.splits["data"][0]
    for inputs, targets in (start_of(batch, 1), batch):  # Not every model takes part of a batch.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            replica.load()
            objective.loss_share(replica.forward(private_copy(inputs)), targets)
            break
    return random_state() != before
