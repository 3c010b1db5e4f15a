"""Whole calls, planning included, beside other tools in the same process on the same threads."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import loss_landscapes
import torch
from loss_landscapes.metrics import Loss
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from torch_secorder.analysis import landscape as secorder

from benchmarks.workloads import Workload, build
from landscape_service import compute_loss_surface_2d

Directions = list[list[Tensor]]


def ours(work: Workload, directions: Directions) -> Tensor:
    given = work.model, work.loss, work.inputs, work.targets, *directions
    return compute_loss_surface_2d(*given, num_points=work.side)[2]


def torch_secorder(work: Workload, directions: Directions) -> Tensor:
    given = work.model, work.loss, work.inputs, work.targets, *directions
    return secorder.compute_loss_surface_2d(*given, num_points=work.peer_side)[2]


def loss_landscapes_plane(work: Workload, directions: Directions) -> None:
    """It steps from point to point and scales its own directions, so only its time is used."""
    metric = Loss(work.loss, work.inputs, work.targets)
    with torch.no_grad():
        loss_landscapes.random_plane(work.model, metric, 1, work.peer_side, normalization="model")


@torch.inference_mode()
def hand_loop(work: Workload, directions: Directions) -> Tensor:
    """Weights written in place, batches of 128 (1,024 on a GPU), one synchronisation a point."""
    parameters = list(work.model.parameters())
    origin = [parameter.clone() for parameter in parameters]
    count = max(1, len(work.inputs) // (1024 if work.inputs.is_cuda else 128))
    batches = list(zip(work.inputs.chunk(count), work.targets.chunk(count), strict=True))
    steps = torch.linspace(-1, 1, work.peer_side).tolist()
    losses = []
    for a in steps:
        for b in steps:
            for weight, start, first, second in zip(parameters, origin, *directions, strict=True):
                torch.add(start, first, alpha=a, out=weight).add_(second, alpha=b)
            total = sum(work.loss(work.model(x), y) * len(y) for x, y in batches)
            losses.append(float(total) / len(work.targets))
    for weight, start in zip(parameters, origin, strict=True):
        weight.copy_(start)
    return torch.tensor(losses).view(len(steps), -1)


PEERS = {
    "torch-secorder": torch_secorder,
    "loss-landscapes": loss_landscapes_plane,
    "hand loop": hand_loop,
}


def timed(call: Callable[[], Tensor | None]) -> tuple[float, Tensor | None]:
    start = time.perf_counter()
    result = call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def peak_flops(device: str) -> float:
    side = 8192 if device == "cuda" else 1536
    matrix = torch.randn(side, side, device=device)
    return 2 * side**3 / min(timed(lambda: matrix @ matrix)[0] for _ in range(8))


def compare(name: str, device: str, repeats: int) -> None:
    work = build(name, device)
    directions = work.directions()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        work.model(work.inputs[:4])
    flops = counter.get_total_flops() * len(work.inputs) / 4
    costs: dict[str, list[float]] = {who: [] for who in ("ours", *PEERS)}
    stride = (work.side - 1) // (work.peer_side - 1)
    for _ in range(repeats):
        seconds, surface = timed(lambda: ours(work, directions))
        costs["ours"].append(seconds / work.side**2)
        for who, peer in PEERS.items():
            private = copy.copy(work)
            private.model = copy.deepcopy(work.model)  # One peer leaves the weights moved.
            runs = [timed(partial(peer, private, directions)) for _ in range(2)]
            costs[who].append(min(seconds for seconds, _ in runs) / work.peer_side**2)
            if runs[0][1] is not None:
                torch.testing.assert_close(
                    surface[::stride, ::stride], runs[0][1], rtol=1e-4, atol=1e-6
                )
    own = statistics.median(costs["ours"])
    share = flops / own / peak_flops(device)
    print(f"\n{name}, {work.side} x {work.side}: {own * 1e3:.4g} ms a point")
    print(f"  a plain forward pass at this rate would be {share:.0%} of the matrix-product peak")
    for who in PEERS:
        ratios = [theirs / mine for theirs, mine in zip(costs[who], costs["ours"], strict=True)]
        print(
            f"  {who:<16}{statistics.median(costs[who]) * 1e3:>9.4g} ms a point: we are "
            f"{statistics.median(ratios):.3g}x as fast ({min(ratios):.3g} to {max(ratios):.3g})",
            flush=True,
        )
