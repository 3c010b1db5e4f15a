"""Models with two weights, whose whole loss surface fits in one picture."""

import torch
from torch import Tensor, nn


def noisy_labels(samples: int = 200) -> list[tuple[Tensor, Tensor]]:
    """Drawn from a logistic model with w = 2 and b = -1."""
    x = torch.randn(samples, 1)
    return [(x, torch.bernoulli(torch.sigmoid(2 * x - 1)))]


class KMeans(nn.Module):
    def __init__(self, k: int = 2) -> None:
        super().__init__()
        self.centers = nn.Parameter(torch.zeros(k))

    def forward(self, points: Tensor) -> Tensor:
        """Each point's squared distance from its nearest centre."""
        return (points - self.centers[:, None]).square().amin(0)


def mean_distance(distances: Tensor, _: Tensor) -> Tensor:
    return distances.mean()


def two_clusters(samples: int = 100) -> list[Tensor]:
    """Their means are exactly -2 and 3."""
    noise = 0.5 * torch.randn(2, samples)
    return [(noise - noise.mean(1, keepdim=True) + torch.tensor([[-2.0], [3.0]])).flatten()]
