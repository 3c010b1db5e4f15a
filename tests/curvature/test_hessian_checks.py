"""Curvature where autograd's second derivative is absent or wrong, against dense Hessians."""

import copy

import nets
import numpy as np
import pytest
import torch
from dense_hessians import POINT, on_all
from support import seeded
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from landscape_service import JobError, analyze, sweep

ENDS = {"eigenvalues": 2, "smallest": True}
DATA = nets.batches([8, 5])


def dense_by_differences(model, loss, step=1e-7):
    """The eigenvalues of a float64 Hessian, from first gradients, a weight at a time."""
    twin = copy.deepcopy(model).double().eval()

    def gradient():
        twin.zero_grad()
        loss(twin).backward()
        return torch.cat([p.grad.flatten() for p in twin.parameters() if p.grad is not None])

    rows = []
    for flat in (parameter.data.view(-1) for parameter in twin.parameters()):
        for index in range(len(flat)):
            flat[index] += step
            ahead = gradient()
            flat[index] -= 2 * step
            rows.append((ahead - gradient()) / (2 * step))
            flat[index] += step
    return torch.linalg.eigvalsh(torch.stack(rows)).numpy()


def assert_agrees(found, values, by_differences=True):
    ours = [found[f"data_eigenvalue_{rank}"].item() for rank in (1, 2, "min")]
    np.testing.assert_allclose(ours, values[[-1, -2, 0]], 1e-3, 2e-4 * values[-1])
    assert ("differences of gradients" in analyze(found)["remark"]) == by_differences


class CachedSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(context, slope):
        return slope * context.saved_tensors[0]


class Once(CachedSlope):
    backward = staticmethod(torch.autograd.function.once_differentiable(CachedSlope.backward))


class InNumpy(CachedSlope):
    @staticmethod
    def backward(context, slope):
        return torch.from_numpy(slope.detach().numpy() * context.saved_tensors[0].numpy())


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "function",
    [
        CachedSlope.apply,
        Once.apply,
        InNumpy.apply,
        lambda x: F.hardsigmoid(x.float().to(x.dtype)),
        lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_true_gradient_is_enough(function):
    model = seeded(lambda: nets.mlp(hidden=3))
    plain = copy.deepcopy(model)
    model[1] = Applied(function)
    plain[1] = Applied(torch.sin if function(torch.zeros(1)) == 0 else F.hardsigmoid)
    found = sweep(model, DATA, F.cross_entropy, curvature=ENDS, **POINT)
    assert_agrees(found, dense_by_differences(plain, on_all(DATA)))


class MobileBlock(nn.Module):
    """MobileNetV3's: expansion, a depthwise convolution, squeeze and excitation, a projection."""

    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(
            nn.Conv2d(2, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Hardswish()
        )
        self.depthwise = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.ReLU())
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(2, 4, 1),
            nn.Hardsigmoid(),
        )
        self.project = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        inner = self.depthwise(self.expand(x))
        return x + self.project(inner * self.gate(inner))


def test_mobilenets_blocks():
    model = seeded(
        lambda: nn.Sequential(MobileBlock(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3))
    )
    data = [(3 * torch.randn(8, 2, 4, 4), torch.randint(3, (8,)))]
    found = sweep(model, data, nn.CrossEntropyLoss(), curvature=ENDS, **POINT)
    assert_agrees(found, dense_by_differences(model, on_all(data)))


def test_a_ctc_model():
    over_time = Applied(lambda z: z.log_softmax(-1).transpose(0, 1))
    model = seeded(lambda: nn.Sequential(*nets.mlp(hidden=3, classes=4), over_time))
    data = [
        (
            torch.randn(5, 7, 4),
            torch.randint(1, 4, (5, 2)),
            torch.full((5,), 7),
            torch.full((5,), 2),
        )
    ]
    found = sweep(model, data, nn.CTCLoss(), curvature=ENDS, **POINT)
    assert_agrees(found, dense_by_differences(model, on_all(data, nn.CTCLoss())))


@pytest.mark.parametrize("order", [1, 2])
def test_a_pinn_with_layer_norm(order):
    def residual(model, batch):
        x = batch.to(model[0].weight.dtype).requires_grad_()
        derivative = model(x)
        for _ in range(order):
            (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
        return (derivative + model(x) - x.sin()).square().mean()

    model = seeded(
        lambda: nn.Sequential(nn.Linear(1, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1))
    )
    x, norm = torch.linspace(-1, 1, 9)[:, None], model[1]
    found = sweep(model, [x], measure=residual, gradients=True, curvature=ENDS, **POINT)

    def written_out(twin):
        def normalised(z):
            z = (z - z.mean(1, True)) / (z.var(1, correction=0, keepdim=True) + norm.eps).sqrt()
            return z * twin[1].weight + twin[1].bias

        return residual(nn.Sequential(twin[0], Applied(normalised), *twin[2:]), x)

    assert_agrees(found, dense_by_differences(model, written_out), by_differences=False)


def test_a_kink_at_the_weights_is_no_wrong_derivative():
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3)))
    model[0].bias.data.zero_()
    data = [(x * (y > 0)[:, None], y) for x, y in DATA]
    found = sweep(model, data, F.cross_entropy, curvature={"eigenvalues": 1}, **POINT)
    assert not analyze(found)["remark"]


def test_a_hessian_line_by_differences_bends_as_its_label_says():
    model = seeded(nets.mlp).double()
    model[1], data = Applied(CachedSlope.apply), [(x.double(), y) for x, y in DATA]
    line = sweep(
        model, data, F.cross_entropy, space={"kind": "hessian"}, x=(-1e-3, 1e-3, 3), y=None
    )
    found = analyze(line)
    assert np.diff(line.data_loss, 2) / 1e-6 == pytest.approx(found["eigenvalues"], rel=1e-3)
    assert "differences of gradients" in found["remark"]


class PaddedEncoder(nn.Module):
    def __init__(self, is_nested):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True)
        self.embed = nn.Embedding(5, 4)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=is_nested)

    def forward(self, ids):
        return self.encoder(self.embed(ids), src_key_padding_mask=ids == 0).mean(1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_model_that_is_another_function_under_autograd_is_refused():
    full, labels = torch.arange(24).view(4, 6) % 4 + 1, torch.arange(4)
    data = [(full, labels), (full * (torch.arange(6) < 3), labels)]
    options = {"space": {"kind": "hessian"}, "x": (-0.02, 0.02, 3), "y": None}
    with pytest.raises(JobError, match="enable_nested_tensor=False"):
        sweep(seeded(lambda: PaddedEncoder(True)), data, F.cross_entropy, **options)
    line = sweep(seeded(lambda: PaddedEncoder(False)), data, F.cross_entropy, **options)
    assert np.diff(line.data_loss, 2) / 0.02**2 == pytest.approx(analyze(line)["eigenvalues"], 0.02)


class CachesInEval(nn.Linear):
    def train(self, mode=True):
        self.cached = None if mode else self.weight.detach().tanh()
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.cached, self.bias)


def test_a_weight_that_reaches_the_loss_only_through_a_cache_is_named():
    with pytest.raises(JobError, match="no derivative in weight"):
        sweep(seeded(lambda: CachesInEval(4, 3)), DATA, F.cross_entropy, curvature={}, **POINT)


def test_inference_mode_changes_nothing():
    model = seeded(nets.mlp)
    with torch.inference_mode():
        found = sweep(model, nets.batches([8, 5]), F.cross_entropy, curvature=ENDS, **POINT)
    assert_agrees(found, dense_by_differences(model, on_all(DATA)), by_differences=False)


class Filtered(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.filter = nn.Linear(4, 3), nn.ParameterList([torch.randn(3, 2)])

    def forward(self, x):
        return (self.first(x) * torch.view_as_complex(self.filter[0])).exp().real


def test_a_real_parameter_that_is_read_as_complex():
    model = Filtered()
    found = sweep(model, DATA, F.cross_entropy, curvature=ENDS, **POINT)
    assert_agrees(found, dense_by_differences(model, on_all(DATA)), by_differences=False)
