"""What one further point asks of a GPU, counted on the simulated one, beside a hand loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch import nn

from benchmarks.hand import Job, job_for, loss_of
from benchmarks.resnet import ResNet
from benchmarks.zoo import CASES, Case, llama
from landscape_service import sweep
from landscape_service.evaluate.evaluator import Evaluator
from tests.helpers.simulated_gpu import Card, mapped, simulated_gpu

BATCHES, BATCH_SIZE, SIDE = 8, 4, 9

MODELS: dict[str, Case] = {
    "ResNet-56": replace(CASES["resnet8"], model=lambda: ResNet(56)),
    "ViT": CASES["vit"],
    "LSTM": CASES["lstm"],
    "Llama, bfloat16": replace(CASES["llama"], model=lambda: llama().bfloat16()),
}


@dataclass(frozen=True)
class Counts:
    bytes_sent: int
    waits: int
    launches: int
    peak: int
    """The most memory in use at any time, the start of the job included."""

    def __str__(self) -> str:
        return (
            f"{self.bytes_sent:>12,}{self.waits:>8,}{self.launches:>10,}{self.peak / 1e6:>9.1f} MB"
        )


def counted(card: Card, point: Callable[[], object]) -> Counts:
    sent, waits, launches = card.bytes_sent, card.waits, card.launches
    point()
    return Counts(card.bytes_sent - sent, card.waits - waits, card.launches - launches, card.peak)


def job_of(case: Case) -> Job:
    torch.manual_seed(0)
    return job_for(case, case.model().eval(), [case.batch(BATCH_SIZE) for _ in range(BATCHES)], 2)


def by_hand(job: Job) -> Counts:
    """It keeps everything on the GPU, writes weights in place, and waits once for a point."""
    with simulated_gpu() as card, torch.no_grad():
        model: nn.Module = job.model.cuda()
        batches, (first, second) = mapped(torch.Tensor.cuda, [job.batches, job.directions])
        weights = {name: model.get_parameter(name) for name in first}
        origin = {name: weight.clone() for name, weight in weights.items()}

        def point() -> float:
            for name, weight in weights.items():
                torch.add(origin[name], first[name], alpha=0.1, out=weight)
                weight.add_(second[name], alpha=0.2)
            return float(sum(loss_of(job, batch) for batch in batches))

        return counted(card, point)


def ours(job: Job) -> tuple[Counts, str]:
    """The counts of a tile of one point, which is the worst case, and the path that was chosen."""
    found = []

    def then_one_more(evaluator, points, span=None, real=Evaluator.__call__):
        tally = real(evaluator, points, span)
        if not found:
            found.append(counted(card, lambda: real(evaluator, points[:1])))
            found.append(str(evaluator.choice.plan))
        return tally

    is_half = next(job.model.parameters()).dtype == torch.bfloat16
    with simulated_gpu() as card, mock.patch.object(Evaluator, "__call__", then_one_more):
        sweep(
            job.model,
            job.batches,
            job.case.loss,
            x=(-0.2, 0.2, SIDE),
            y=(-0.2, 0.2, SIDE),
            directions=job.whole_directions(),
            numerics={"precision": "native"} if is_half else {},
        )
    return replace(found[0], peak=card.peak), found[1]


def main() -> None:
    print(f"\ncounts: a further point on a simulated GPU, {BATCHES} batches of {BATCH_SIZE}")
    print(f"{'':<30}{'bytes sent':>12}{'waits':>8}{'launches':>10}{'peak':>12}")
    for name, case in MODELS.items():
        counts, path = ours(job_of(case))
        print(f"  {name:<18}{'hand loop':<10}{by_hand(job_of(case))}")
        print(f"  {'':<18}{'ours':<10}{counts}   {path}", flush=True)
