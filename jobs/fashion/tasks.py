"""Four tasks for `merge.toml` and `mix.toml`: changed images, with a fine-tune for each."""

import copy
import sys
from pathlib import Path

import fashion
import torch

CHANGES = {
    "none": lambda images: images,
    "mirrored": lambda images: images.flip(-1),
    "lowered": lambda images: images.roll(3, -2),
    "shifted": lambda images: images.roll(3, -1),
    "flipped": lambda images: images.flip(-2),
}


def batches(change: str, split: str = "test", count: int = 2000, skip: int = 0) -> fashion.Batches:
    loader = fashion.batches(split, skip + count, shuffle=split == "train")
    loader.images, loader.labels = CHANGES[change](loader.images[skip:]), loader.labels[skip:]
    return loader


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    fashion.fit(
        base := fashion.mlp(), batches("none", "train", 60_000), 3, fashion.cosine, folder / "base"
    )
    for change in list(CHANGES)[1:]:
        model, loader = copy.deepcopy(base), batches(change, "train", 20_000)
        fashion.fit(model, loader, 1, lambda done: fashion.cosine(done) / 5, folder / change)
        torch.save(model.state_dict(), folder / f"{change}.pt")
