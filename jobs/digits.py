"""A small CNN on scikit-learn's 8 x 8 digits."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

TRAINING_IMAGES = 1297


def _digits() -> tuple[Tensor, Tensor]:
    digits = load_digits()
    return torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)


def test_batches() -> list[tuple[Tensor, Tensor]]:
    images, labels = _digits()
    return [(images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:])]


def trained_cnn(epochs: int = 15) -> nn.Module:
    """Training takes seconds, so the demo needs no checkpoint."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )
    images, labels = _digits()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-3)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A resume needs the same weights, and threads change the rounding.
    for _ in range(epochs):
        for batch in torch.randperm(TRAINING_IMAGES).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    torch.set_num_threads(threads)
    return model
