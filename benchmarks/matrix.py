"""Many small members as one job, beside a command for each."""

import tempfile
from pathlib import Path

from benchmarks.commands import landscape

_MEMBERS = 20
_SEPARATE = 4  # Each command costs the same, so some of them time it.
_JOB = """
model.call = "net:model"
data.test.call = "net:batches"
loss.call = "torch.nn:CrossEntropyLoss"
grid.x = { min = -1, max = 1, points = 21 }
"""
_CODE = """
import torch
from torch import nn

def model():
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 10))

def batches():
    return [(torch.randn(256, 784), torch.randint(10, (256,))) for _ in range(2)]
"""


def main() -> None:
    print("\nmatrix: lines of 21 points of an MLP, on two workers")
    with tempfile.TemporaryDirectory() as folder:
        (job := Path(folder, "job.toml")).write_text(_JOB)
        Path(folder, "net.py").write_text(_CODE)
        each = [landscape("run", job, "--overwrite", space__seed=n) for n in range(_SEPARATE)]
        apart = sum(usage.seconds for usage in each) / _SEPARATE
        for count in (_MEMBERS, 5 * _MEMBERS):
            output = Path(folder, str(count))
            usage = landscape(
                "run", job, "--output", output, matrix__space__seed=list(range(count))
            )
            print(
                f"  {count} members: {usage.seconds:.1f} s, or {usage.seconds / count / apart:.0%} "
                f"of a command for each; the driver peaks at {usage.driver / 1e6:.0f} MB"
            )
