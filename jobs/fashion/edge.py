"""Full-batch training on squared error (Cohen et al. 2021, 2022), for `edge*.toml`."""

import sys
from collections.abc import Iterator
from pathlib import Path

import fashion
import torch
from torch import Tensor, nn

RATES = (0.05, 0.08)
ADAM_RATES = (0.001, 0.002)
STEPS, EVERY = 3000, 150


def model(folder: str | None = None, rate: float = 0, step: int = 0) -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 100), nn.Tanh()),
        *(nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 10)),
    )
    if folder:
        network.load_state_dict(torch.load(Path(folder, f"{rate}_{step}.pt")))
    return network


def batches() -> list[tuple[Tensor, Tensor]]:
    ((images, labels),) = fashion.batches("train", 1000, 1000)
    return [(images, nn.functional.one_hot(labels).float())]


def loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).square().sum(1).mean() / 2


def train(network: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[int]:
    """Trains, and pauses before the first step and after every `EVERY`."""
    ((inputs, targets),) = batches()
    for step in range(STEPS + 1):
        if step % EVERY == 0:
            yield step
        optimizer.zero_grad()
        loss(network(inputs), targets).backward()
        optimizer.step()


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for rate in RATES:
        network = model()
        for step in train(network, torch.optim.SGD(network.parameters(), rate)):
            torch.save(network.state_dict(), folder / f"{rate}_{step}.pt")
    for rate in ADAM_RATES:
        network = model()
        adam = torch.optim.Adam(network.parameters(), rate)
        for step in filter(None, train(network, adam)):  # Before its first, Adam has no state.
            checkpoint = {"model": network.state_dict(), "optimizer": adam.state_dict()}
            torch.save(checkpoint, folder / f"adam_{rate}_{step}.pt")
