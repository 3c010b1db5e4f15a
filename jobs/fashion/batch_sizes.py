"""Trains one network with small batches and with large ones, for `batch_sizes.toml`."""

import sys
from pathlib import Path

import fashion
import torch

if __name__ == "__main__":
    for size in (32, 2048):
        torch.manual_seed(0)
        loader = fashion.batches("train", 10_000, size, shuffle=True)
        fashion.fit(
            fashion.deep_mlp(), loader, 30, fashion.cosine, Path(sys.argv[1], f"batches of {size}")
        )
