"""Plans for the fast paths, and evaluators with the float64 values that they must give."""

import math
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from network_blocks import images
from support import moved
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from landscape_service.evaluate.evaluator import Evaluator
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import replica_of
from landscape_service.evaluate.verify import probe_points
from landscape_service.job.loading import metric_of
from landscape_service.objective.objective import Objective, Scoring
from landscape_service.objective.vary import select
from landscape_service.spaces.random import random_space
from landscape_service.torch_internals import ONEDNN_LINEAR

POINTS = np.array([[0.3, -0.7], [-0.9, 0.1], [0.0, 0.0], [0.6, 0.8], [-0.2, -0.4]])
TRACED = Plan(in_place=True, traced=True)
REWRITTEN = replace(TRACED, samples=4, cached_products=True, channels_last=True)
JOINED = replace(REWRITTEN, samples=16)
SEVERAL_POINTS = replace(JOINED, points=3)
PLANS = [
    Plan(),
    Plan(in_place=True, samples=3, channels_last=True),
    Plan(in_place=True, samples=16),
    TRACED,
    REWRITTEN,
    JOINED,
    replace(TRACED, points=2, samples=3),
    SEVERAL_POINTS,
]


@contextmanager
def evaluating(model, batches, loss=F.cross_entropy, vary=None, device="cpu", **changes):
    """Yields an evaluator of a random plane, and the float64 cross-entropy at each of `POINTS`."""
    objective = Objective(
        model, {"data": batches}, Scoring({"loss": metric_of(loss, None)}), **changes
    )
    subspace = random_space(model, select(model, vary), 2, biases=True)
    expected = []
    with torch.no_grad():
        for point in POINTS:
            twin = moved(model, subspace.stacks, *point)
            outputs = torch.cat([twin(x.double()) for x, _ in batches])
            expected.append(F.cross_entropy(outputs, torch.cat([y for _, y in batches])).item())
    with replica_of(objective, torch.device(device)) as replica:
        replica.use(replica.infer())
        yield Evaluator(replica, subspace, probe_points([(-1, 1)] * 2)), expected


def flop_counter():
    """Torch's counter, taught the oneDNN product that a CPU with AVX-512 uses."""

    def of_linear(source_shape, weight_shape, *args, **kwargs):
        return 2 * math.prod(source_shape) * weight_shape[0]

    formulas = {ONEDNN_LINEAR.overloadpacket: of_linear} if ONEDNN_LINEAR else {}
    return FlopCounterMode(display=False, custom_mapping=formulas)


def accepted_plans(model, plans=PLANS, **options):
    """The plans that take the model. Each must give the float64 values."""
    accepted = []
    with evaluating(model, images(), **options) as (evaluator, expected):
        for plan in plans:
            try:
                evaluator.adopt(plan)
            except (PathRefused, RuntimeError, UserWarning):
                continue
            evaluator.check(POINTS[0])
            np.testing.assert_allclose(
                evaluator(POINTS).values[:, 0], expected, rtol=1e-4, err_msg=str(plan)
            )
            accepted += [plan] if evaluator.choice.plan == plan else []
    return accepted
