"""One everyday job, and the careful loop that a researcher would write for it.

It imports nothing of ours, so that as a script it is a fair rival to the command line.
"""

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.zoo import CASES, Case


@dataclass(frozen=True)
class Job:
    case: Case
    model: nn.Module
    batches: list[Any]
    directions: list[dict[str, Tensor]]
    recomputes: bool = False

    def whole_directions(self) -> list[dict[str, Tensor]]:
        zeros = {name: torch.zeros_like(p) for name, p in self.model.named_parameters()}
        return [zeros | direction for direction in self.directions]


def model_of(name: str) -> nn.Module:
    torch.manual_seed(0)
    return CASES[name].model().eval()


def batches_of(name: str, samples: int, batch_size: int) -> list[Any]:
    torch.manual_seed(1)
    return [CASES[name].batch(batch_size) for _ in range(samples // batch_size)]


def job_of(name: str, axes: int, samples: int, batch_size: int) -> Job:
    return job_for(CASES[name], model_of(name), batches_of(name, samples, batch_size), axes)


def job_for(case: Case, model: nn.Module, batches: list[Any], axes: int) -> Job:
    moving = {k: p.detach() for k, p in model.named_parameters() if p.ndim > 1 and case.moving in k}
    directions = [
        {key: torch.randn_like(p) * p.square().mean().sqrt() for key, p in moving.items()}
        for _ in range(axes)
    ]
    return Job(case, model, batches, directions)


def loss_of(job: Job, batch: Any) -> Tensor:
    if job.case.measure:
        return job.case.measure(job.model, batch).detach()
    if isinstance(batch, Mapping):
        return job.model(**batch).loss
    return job.case.loss(job.model(batch[0]), batch[1])


def recompute_statistics(job: Job) -> None:
    """As `torch.optim.swa_utils.update_bn`, but with dropout left off."""
    for layer in job.model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.train().momentum = None
    with torch.no_grad():
        for inputs, _ in job.batches:
            job.model(inputs)
    job.model.eval()


def hand_loop(job: Job, steps: Sequence[float]) -> Tensor:
    """Only the weights that move are written, in place. All batches are of one size."""
    state = {name: tensor.clone() for name, tensor in job.model.state_dict().items()}
    weights = {name: job.model.get_parameter(name).data for name in job.directions[0]}
    losses = []
    for point in itertools.product(steps, repeat=len(job.directions)):
        for name, weight in weights.items():
            torch.add(state[name], job.directions[0][name], alpha=point[0], out=weight)
            for direction, step in zip(job.directions[1:], point[1:], strict=True):
                weight.add_(direction[name], alpha=step)
        if job.recomputes:
            recompute_statistics(job)
        with torch.enable_grad() if job.case.gradients else torch.inference_mode():
            losses.append(sum(loss_of(job, batch).item() for batch in job.batches))
    job.model.load_state_dict(state)
    return torch.tensor(losses).view([len(steps)] * len(job.directions)) / len(job.batches)


if __name__ == "__main__":
    torch.set_num_threads(1)
    name, axes, samples, batch_size, points, output = sys.argv[1:]
    job = job_of(name, int(axes), int(samples), int(batch_size))
    torch.save(hand_loop(job, torch.linspace(-1, 1, int(points)).tolist()), output)
