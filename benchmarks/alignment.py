"""The time to align two ResNet-50s."""

import json
from functools import partial

import torch
from transformers import ResNetConfig, ResNetForImageClassification

from benchmarks.peers import timed
from landscape_service import sweep


def main() -> None:
    torch.manual_seed(0)
    models = [ResNetForImageClassification(ResNetConfig(num_labels=1000)) for _ in range(2)]
    batch = {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([0, 1])}
    space = {"kind": "checkpoints", "paths": models, "align": True}
    options = {"space": space, "x": 3, "y": None, "numerics": {"batchnorm": "interpolate"}}
    seconds, result = timed(partial(sweep, models[0], [batch], **options))
    print(f"\nalignment: a whole aligned line between two random ResNet-50s takes {seconds:.0f} s")
    print(f"  {json.loads(result.space)['facts']['alignment'][0]}")
