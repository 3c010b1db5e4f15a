"""Dense Hessians in float64, which reports of curvature are compared with."""

import copy

import numpy as np
import pytest
import torch
from simulated_gpu import unwatched
from torch import nn
from torch.nn import functional as F

POINT = {"x": None, "y": None}
ALL = {"eigenvalues": 3, "smallest": True, "trace": True}


@unwatched()
def dense(model, loss):
    """The Hessian's eigenvalues, ascending, and the gradient."""
    twin = copy.deepcopy(model).double().eval()
    weights = list(twin.parameters())
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        slope = torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss(twin), weights, create_graph=True)]
        )
    rows = [
        torch.autograd.grad(each, weights, retain_graph=True, materialize_grads=True)
        for each in slope
    ]
    matrix = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    return torch.linalg.eigvalsh(matrix).numpy(), slope.detach()


def on_all(batches, loss=F.cross_entropy, **options):
    """The loss over all the samples at once, as a function of a float64 model."""
    x, *targets = (torch.cat(parts) for parts in zip(*batches, strict=True))
    x = x.double() if x.is_floating_point() else x
    return lambda model: loss(model(x), *targets, **options)


def assert_agrees(found, model, loss, split="data"):
    """Checks a report of `ALL` against the dense Hessian of `loss(model)`."""
    values, slope = dense(model, loss)
    ours = [found[f"{split}_eigenvalue_{rank}"].item() for rank in (1, 2, 3, "min")]
    np.testing.assert_allclose(ours, values[[-1, -2, -3, 0]], 1e-3, 1e-4 * values[-1])
    assert found[f"{split}_gradient_norm"].item() == pytest.approx(slope.norm().item(), rel=1e-4)
    error = found[f"{split}_trace_error"].item()
    assert found[f"{split}_trace"].item() == pytest.approx(values.sum(), rel=1e-4, abs=4 * error)
