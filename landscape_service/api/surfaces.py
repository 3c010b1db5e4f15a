"""The three functions of torch-secorder's landscape module, on our evaluator."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError
from landscape_service.core.grid import require_size
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace, widened
from landscape_service.evaluate.evaluator import PointError, evaluator_of
from landscape_service.evaluate.verify import probe_points
from landscape_service.objective import tree
from landscape_service.objective.batch_format import ModelCall
from landscape_service.objective.objective import Batch, Objective, Score, start_of
from landscape_service.objective.scores import Custom, Plain, as_torch_loss
from landscape_service.objective.snapshot import borrowed, random_state, seeded
from landscape_service.spaces.file import as_direction
from landscape_service.spaces.random import Normalize, random_direction
from landscape_service.spaces.selection import select, stacked

Loss = Callable[[Any, Any], Any]
Direction = Sequence[Tensor] | Mapping[str, Tensor]
Range = tuple[float, float]

_BLOCK = 1 << 16


def compute_loss_surface_1d(
    model: nn.Module,
    loss_fn: Loss,
    inputs: Any,
    targets: Any,
    direction: Direction,
    alpha_range: Range = (-1.0, 1.0),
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
    inputs: Any,
    targets: Any,
    direction1: Direction,
    direction2: Direction,
    alpha_range: Range = (-1.0, 1.0),
    beta_range: Range = (-1.0, 1.0),
    num_points: int = 25,
) -> tuple[Tensor, Tensor, Tensor]:
    """The steps along each direction, and the losses indexed [alpha, beta], in eval mode."""
    directions, ranges = [direction1, direction2], [alpha_range, beta_range]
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
    inputs: Any,
    targets: Any,
    directions: Sequence[Direction],
    ranges: Sequence[Range],
    count: int,
) -> tuple[list[Tensor], Tensor]:
    if count < 1 or not all(math.isfinite(high - low) for low, high in ranges):
        raise JobError("num_points must be at least 1, and each range finite.")
    require_size(total := count ** len(ranges))
    origin, first = select(model), next(model.parameters())
    named = [as_direction(given, model, origin, "The direction") for given in directions]
    stacks = stacked(origin, named, "Check the direction.")
    subspace = Subspace(stacks, Space("file", [], [0.0] * len(ranges)))
    dtype = torch.promote_types(next(iter(origin.values())).real.dtype, torch.float32)
    axes = [torch.linspace(*bounds, count, dtype=dtype, device="cpu") for bounds in ranges]
    losses = torch.empty(total, dtype=dtype, device="cpu")
    objective = _objective(model, loss_fn, inputs, targets, first.device)
    with evaluator_of(objective, subspace, first.device, probe_points(ranges)) as evaluator:
        evaluator.tune(total)
        steps = [axis.numpy() for axis in axes]
        width = total // count  # The points that share an alpha.
        rows = max(1, _BLOCK // width)
        for start in range(0, count, rows):
            mesh = np.meshgrid(
                steps[0][start : start + rows], *steps[1:], indexing="ij", copy=False
            )
            try:
                values = evaluator(np.stack(mesh).reshape(len(steps), -1).T)
            except PointError as error:
                raise error.__cause__ or error from None
            losses.numpy()[start * width : (start + rows) * width] = values[:, 0]
    return axes, losses.reshape([count] * len(ranges))


def _objective(
    model: nn.Module, loss_fn: Loss, inputs: Any, targets: Any, device: torch.device
) -> Objective:
    batch = tree.mapped(lambda t: widened(t.detach()), Batch(((inputs,), {}), targets))
    criteria = [loss_fn] if isinstance(loss_fn, nn.Module) else []
    score = Plain("loss", loss_fn) if as_torch_loss(loss_fn) is loss_fn else Custom("loss", loss_fn)
    objective = Objective(
        model, ModelCall(), [Score(score, {"loss": "sum"})], {"data": [batch]}, criteria
    )
    with (
        seeded(),
        borrowed(device, model, *criteria),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        before = random_state()
        for trial in (start_of(batch, 1), batch):  # Not every model takes part of a batch.
            with suppress(Exception):
                copy = tree.mapped(lambda tensor: tensor.to(device, copy=True), trial)
                score(objective.forward(model, copy.inputs), copy.targets)
                break
        return replace(objective, random=random_state() != before)
