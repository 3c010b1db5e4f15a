"""A user's code, which the tests copy into a job's folder."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn


def mlp(inputs=4, hidden=8, classes=3):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, classes))


def batchnorm_net():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 3)
    )


def batches(sizes=(7, 7, 2), seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(sum(sizes), 4, generator=generator)
    y = x[:, :3].argmax(1)
    return list(zip(x.split(list(sizes)), y.split(list(sizes)), strict=True))


def unseeded_batches():
    return batches(seed=int.from_bytes(os.urandom(4)))


def note_device(tensor):
    Path(__file__).with_name(f"ran on {tensor.device.type}").touch()


class Point(nn.Module):
    """Its two weights are the coordinates, so a measure can be any known surface."""

    def __init__(self):
        super().__init__()
        self.at = nn.Parameter(torch.zeros(2, dtype=torch.float64))


def one_batch():
    return [torch.zeros(1)]


def tilted(x, y):
    return (x - 0.3) ** 2 + 3 * (y + 0.2) ** 2 + x * y + 1


def bowl(model, batch):
    return tilted(*model.at)


def scripted(model, batch):
    """The bowl, logging each point, and failing as the file `script` beside this one says.

    A line of the script is an action, then `once` or `always`, then a point.
    """
    x, y = model.at.tolist()
    with open("calls.log", "a") as log:
        log.write(f"{os.getpid()} {x} {y} {os.environ.get('CUDA_VISIBLE_DEVICES') or '-'}\n")
    time.sleep(float(Path("delay").read_text()))
    for number, line in enumerate(Path("script").read_text().splitlines()):
        action, when, *point = line.split()
        if [x, y] == list(map(float, point)) and not os.path.exists(f"done{number}"):
            if when == "once":
                Path(f"done{number}").touch()
            if action == "dawdle":
                time.sleep(8)
                continue
            if action == "fault":
                raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
            if action == "raise":
                raise ArithmeticError("a scripted failure")
            os.kill(os.getpid(), {"die": signal.SIGKILL, "freeze": signal.SIGSTOP}[action])
    if (broken := os.environ.get("BROKEN_NODE")) == "raise":
        raise OSError("this node lacks a library")
    return tilted(x, y) + bool(broken)
