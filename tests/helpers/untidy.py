"""Layers that touch their own weights or keep state, and the plain loop that judges them."""

import copy

import loralib
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 6


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class Rebinding(Layer):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.7)
        return super().forward(x)


class Clamping(Layer):
    def forward(self, x):
        self.weight.data.clamp_(-0.3, 0.3)
        self.bias.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class ClampingFarOut(Layer):
    """It leaves its weights alone at most points."""

    def forward(self, x):
        if self.weight.abs().max() > 0.75:
            self.weight.data = self.weight.data.clamp(-0.75, 0.75)
            self.bias.data.zero_()
        return super().forward(x)


class Merging(loralib.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, r=2)
        nn.init.normal_(self.lora_B)


class Viewing(Layer):
    def __init__(self):
        super().__init__()
        self.transposed = self.weight.detach().t()

    def forward(self, x):
        return F.linear(super().forward(x).tanh(), self.transposed)


class FusingInEval(Layer):
    def train(self, mode=True):
        self.fused = None if mode else 2 * self.weight.detach()
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.fused, self.bias)


class Caching(Layer):
    rows = table = None

    def forward(self, x):
        if self.rows != len(x):
            self.rows, self.table = len(x), self.bias.cos().expand(len(x), -1)
        return super().forward(x) * self.table


class CoupledIfMarked(Layer):
    def forward(self, x):
        is_marked = (x[:, 0] == 0).any()
        return super().forward(x - is_marked * x.mean(0)) * (x[:, :1] != 0)


class Remembering(Layer):
    memory = 0.0

    def forward(self, x):
        outputs = super().forward(x) + self.memory
        self.memory = outputs.detach().mean(0)
        return outputs


class CountingUnseen(Layer):
    """It writes a buffer as some kernels do, without raising its version."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.data.add_(0.5)
        return super().forward(x) * self.calls.clone()


class Decaying(Layer):
    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x)


STATELESS = [
    Layer,
    Rebinding,
    Clamping,
    ClampingFarOut,
    Merging,
    Viewing,
    FusingInEval,
    Caching,
    CoupledIfMarked,
]
STATEFUL = [Remembering, CountingUnseen, Decaying]


def build(kinds, dtype=torch.float32):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return nn.Sequential(*(kind() for kind in kinds), nn.Tanh(), nn.Linear(WIDTH, 3))
    finally:
        torch.set_default_dtype(before)


def batches():
    found = [(torch.randn(size, WIDTH), torch.randint(3, (size,))) for size in (8, 8, 8, 8, 5)]
    found[3][0][2, 0] = 0
    return found


@torch.no_grad()
def plain_loss(kinds, weights, data, state):
    """By a freshly built float64 model, or under "reset" by one for each batch."""
    total = 0.0
    for number, (x, y) in enumerate(data):
        if number == 0 or state == "reset":
            (model := build(kinds, torch.float64)).load_state_dict(weights)
            model.eval()
        total += F.cross_entropy(model(x.double()), y, reduction="sum").item()
    return total / sum(len(y) for _, y in data)


def plain_line(kinds, model, direction, steps, data, state=None):
    origin = {name: tensor.double() for name, tensor in model.state_dict().items()}
    points = ({n: t + step * direction.get(n, 0) for n, t in origin.items()} for step in steps)
    return np.array([plain_loss(kinds, weights, data, state) for weights in points])


def fingerprint(model):
    """Everything about it: each attribute's identity, and each tensor's memory and bits."""

    def of(value):
        if isinstance(value, torch.Tensor):
            return id(value), value.data_ptr(), value._version, value.detach().numpy().tobytes()
        if isinstance(value, dict):
            return {key: of(inner) for key, inner in value.items()}
        return of(vars(value)) if isinstance(value, nn.Module) else copy.copy(value)

    return of(model)
