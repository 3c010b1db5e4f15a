"""Jobs on which planning or refining could cost more than it saves."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.hand import Job, hand_loop, job_for
from benchmarks.peers import timed
from benchmarks.workloads import build
from benchmarks.zoo import CASES, Recurrent
from landscape_service import sweep


class _Unrolled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.read, self.recall, self.head = nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        state = x.new_zeros(len(x), 64)
        for step in x.unbind(1):
            state = torch.tanh(self.read(step) + self.recall(state))
        return self.head(state)


def _against_a_hand_loop(label: str, job: Job, side: int) -> None:
    axis, directions = (-1, 1, side), job.whole_directions()
    by_hand, expected = timed(partial(hand_loop, job, torch.linspace(*axis).tolist()))
    ours, found = timed(
        partial(sweep, job.model, job.batches, job.case.loss, x=axis, y=axis, directions=directions)
    )
    values = torch.tensor(found.data_loss.transpose("x", "y").values).float()
    torch.testing.assert_close(values, expected, rtol=1e-3, atol=0)
    print(
        f"  {label:<44}{ours:>6.2f} s against {by_hand:>6.2f} s{by_hand / ours:>7.2f}x", flush=True
    )


def planning() -> None:
    print("\nplanning: small sweeps against a hand loop; all values agree")
    torch.manual_seed(0)

    def job(model: nn.Module, shapes: list[tuple[int, ...]]) -> Job:
        batches = [(torch.randn(shape), torch.randint(10, shape[:1])) for shape in shapes]
        return job_for(CASES["lenet"], model.eval(), batches, 2)

    small = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
    sweep(small, job(small, [(4, 16)]).batches, functional.cross_entropy, y=None)  # For imports.
    many = job(small, [(4, 16)] * 50_000)
    ragged = job(Recurrent(nn.GRU), [(8, 5 + n, 28) for n in range(300)])
    _against_a_hand_loop("50,000 batches, 3 x 3", many, 3)
    _against_a_hand_loop("300 shapes, 3 x 3", ragged, 3)
    _against_a_hand_loop("784 unrolled steps, 21 x 21", job(_Unrolled(), [(64, 784, 4)]), 21)


def tolerance() -> None:
    print("\ntolerance: where points are so cheap that refining saves little")
    work = build("tiny")
    given = work.model, [(work.inputs, work.targets)], work.loss
    for label, x, y in (("a line of 1,000,001", 10**6 + 1, None), ("1025 x 1025", 1025, 1025)):
        call = partial(sweep, *given, x=(-1, 1, x), y=y and (-1, 1, y))
        exact, refined = (
            min(timed(partial(call, tolerance=t))[0] for _ in range(2)) for t in (None, 0.01)
        )
        print(f"  {label:<24}{refined:>6.2f} s against {exact:.2f} s for every point", flush=True)


def bfloat16() -> None:
    work = build("resnet")
    given = work.model, [(work.inputs, work.targets)], work.loss
    call = partial(sweep, *given, x=(-1, 1, 15), y=(-1, 1, 15))
    (full, exact), (half, rounded) = (
        timed(partial(call, numerics={"precision": name})) for name in ("float32", "bfloat16")
    )
    error = float(abs(rounded.data_loss / exact.data_loss - 1).max())
    print(f"\nbfloat16: resnet, 15 x 15, is {full / half:.2f}x as fast, and within {error:.2%}")
