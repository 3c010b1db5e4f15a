"""The models and data that are timed. Their values do not affect speed, so both are random."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.resnet import ResNet
from landscape_service import create_random_direction


@dataclass
class Workload:
    model: nn.Module
    loss: nn.Module
    inputs: Tensor
    targets: Tensor
    side: int
    """Of our grid."""
    peer_side: int
    """Of the peers' grid: they cost the same at every point, and ours would take them hours."""
    moving: tuple[str, ...] = ("",)

    def directions(self) -> list[list[Tensor]]:
        moves = [name.startswith(self.moving) for name, _ in self.model.named_parameters()]
        drawn = (create_random_direction(self.model, normalize="filter", seed=s) for s in (0, 1))
        return [[part * moved for part, moved in zip(d, moves, strict=True)] for d in drawn]


def tiny() -> Workload:
    return Workload(
        nn.Linear(2, 1), nn.MSELoss(), torch.randn(20, 2), torch.randn(20, 1), 4097, 129
    )


def mlp_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def mlp() -> Workload:
    inputs, labels = torch.rand(2048, 784), torch.randint(10, (2048,))
    return Workload(mlp_model(), nn.CrossEntropyLoss(), inputs, labels, 161, 11)


def resnet(
    depth: int = 20,
    images: int = 512,
    side: int = 21,
    moving: tuple[str, ...] = ("",),
    widen: int = 1,
) -> Workload:
    model, inputs = ResNet(depth, widen), torch.randn(images, 3, 32, 32)
    torch.optim.swa_utils.update_bn([inputs[:256]], model)
    return Workload(
        model, nn.CrossEntropyLoss(), inputs, torch.randint(10, (images,)), side, 2, moving
    )


class _NextToken(nn.Module):
    """distilgpt2's architecture, returning plain logits as the peers require."""

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.inner = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.inner(tokens).logits.flatten(0, 1)


def lm() -> Workload:
    tokens = torch.randint(50257, (4, 129))
    return Workload(
        _NextToken(), nn.CrossEntropyLoss(), tokens[:, :-1], tokens[:, 1:].flatten(), 9, 2
    )


ON_ANY_DEVICE: dict[str, Callable[[], Workload]] = {
    "tiny": tiny,
    "mlp": mlp,
    "resnet": resnet,
    "resnet-head": partial(resnet, side=31, moving=("layer3", "linear")),
    "resnet-wide": partial(resnet, images=128, side=7, widen=4),
    "lm": lm,
}
ON_A_GPU: dict[str, Callable[[], Workload]] = {
    "resnet56": partial(resnet, depth=56, images=10_000),
    "resnet56-full": partial(resnet, depth=56, images=50_000, side=51),
}


def build(name: str, device: str = "cpu") -> Workload:
    torch.manual_seed(0)
    workload = (ON_ANY_DEVICE | ON_A_GPU)[name]()
    workload.model.eval().to(device)
    workload.inputs, workload.targets = workload.inputs.to(device), workload.targets.to(device)
    return workload
