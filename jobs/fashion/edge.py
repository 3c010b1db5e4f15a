"""Full-batch gradient descent on squared error (Cohen et al. 2021), for `edge.toml`."""

import sys
from pathlib import Path

import fashion
import torch
from torch import Tensor, nn

RATES = (0.05, 0.08)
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


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    ((inputs, targets),) = batches()
    for rate in RATES:
        optimizer = torch.optim.SGD((network := model()).parameters(), rate)
        for step in range(STEPS + 1):
            if step % EVERY == 0:
                torch.save(network.state_dict(), folder / f"{rate}_{step}.pt")
            optimizer.zero_grad()
            loss(network(inputs), targets).backward()
            optimizer.step()
