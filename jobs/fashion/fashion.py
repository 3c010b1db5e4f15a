"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), and small networks for it.

The data is Debian's `dataset-fashion-mnist`, or the four .gz files in $FASHION_MNIST. Run as a
program, this trains the ResNet and saves its trajectory.
"""

import gzip
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def _read(name: str, header_bytes: int) -> Tensor:
    if not (FOLDER / name).exists():
        raise FileNotFoundError(f"No {FOLDER / name}. Try: apt-get install dataset-fashion-mnist")
    with gzip.open(FOLDER / name) as file:
        return torch.from_numpy(np.frombuffer(file.read(), np.uint8, offset=header_bytes).copy())


@dataclass
class Batches:
    """Like a DataLoader, but it indexes a whole batch at once."""

    images: Tensor
    labels: Tensor
    size: int
    shuffle: bool

    def __len__(self) -> int:
        return -(-len(self.labels) // self.size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.labels))
        return ((self.images[batch], self.labels[batch]) for batch in order.split(self.size))


def batches(
    split: str, count: int | None = None, size: int = 128, shuffle: bool = False
) -> Batches:
    prefix = {"train": "train", "test": "t10k"}[split]
    images = _read(f"{prefix}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)[:count]
    labels = _read(f"{prefix}-labels-idx1-ubyte.gz", 8)[:count]
    return Batches((images / 255 - 0.286) / 0.353, labels.long(), size, shuffle)


def _convolution(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, stride)
        self.second = _convolution(outputs, outputs)
        self.shortcut = _convolution(inputs, outputs, stride, 1) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


def resnet(width: int = 16) -> nn.Module:
    return nn.Sequential(
        *(_convolution(1, width, stride=2), nn.ReLU(), Residual(width, width, 1)),
        *(Residual(width, 2 * width, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(2 * width, 10),
    )


def mlp(width: int = 128) -> nn.Module:
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, 10),
    )


def cnn(width: int = 16) -> nn.Module:
    return nn.Sequential(
        *(_convolution(1, width, 2), nn.ReLU(), _convolution(width, 2 * width, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(2 * width * 49, 4 * width), nn.BatchNorm1d(4 * width), nn.ReLU()),
        nn.Linear(4 * width, 10),
    )


def deep_mlp(width: int = 64) -> nn.Module:
    hidden = [
        layer
        for inputs in (784, *[width] * 5)
        for layer in (nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU())
    ]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


def deep_cnn() -> nn.Module:
    shapes = [(1, 8, 2), (8, 16, 2), (16, 16, 2), (16, 16, 1), (16, 32, 2)]
    layers = [layer for shape in shapes for layer in (*_convolution(*shape), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))


def fit(
    model: nn.Module, loader: Batches, epochs: int, rate: Callable[[float], float], folder: Path
) -> None:
    """Plain SGD, saved after each epoch. `rate` takes the share of training that is done."""
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), folder / "epoch_0.pt")
    for epoch in range(epochs):
        for step, (inputs, labels) in enumerate(loader):
            optimizer.param_groups[0]["lr"] = rate((epoch + step / len(loader)) / epochs)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        torch.save(model.state_dict(), folder / f"epoch_{epoch + 1}.pt")


def cosine(done: float) -> float:
    return 0.05 * (1 + math.cos(math.pi * done))


if __name__ == "__main__":
    torch.manual_seed(0)
    fit(resnet(), batches("train", 10_000, shuffle=True), 12, cosine, Path(sys.argv[1]))
