"""Whole calls, planning included, beside other tools in the same process on the same threads."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import loss_landscapes
import torch
from loss_landscapes.metrics import Loss
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from torch_secorder.analysis import landscape as secorder

from benchmarks.workloads import Workload, build
from landscape_service import compute_loss_surface_2d, sweep

_MOST_RUNS = 5

Directions = list[list[Tensor]]


def ours(work: Workload, directions: Directions) -> Tensor:
    if work.inputs.is_cuda:  # The surface functions never use TF32, and the peers do.
        axis, data = (-1, 1, work.side), [(work.inputs, work.targets)]
        found = sweep(work.model, data, work.loss, x=axis, y=axis, directions=directions)
        return torch.tensor(found.data_loss.values, dtype=torch.float32)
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
    """Of a large matrix product. On a CPU, by the faster of BLAS and oneDNN."""
    side = 8192 if device == "cuda" else 1536
    matrix = torch.randn(side, side, device=device)
    products = [partial(torch.mm, matrix, matrix)]
    if device == "cpu":
        onednn = torch.ops.mkldnn._linear_pointwise
        products.append(partial(onednn, matrix, matrix, None, "none", [], ""))
    return 2 * side**3 / min(timed(product)[0] for product in products * 8)


def compare(name: str, device: str, enough_seconds: float) -> None:
    """The peers run before and after each of our runs, since a shared machine's speed drifts."""
    work = build(name, device)
    directions = work.directions()
    costs: dict[str, list[float]] = {who: [] for who in PEERS}
    surfaces = []

    def time_peers() -> None:
        for who, peer in PEERS.items():
            # One of them leaves the weights moved.
            private = replace(work, model=copy.deepcopy(work.model))
            for _ in range(2):
                seconds, surface = timed(partial(peer, private, directions))
                costs[who].append(seconds / work.peer_side**2)
                surfaces.extend([] if surface is None else [surface])

    peaks, runs = [peak_flops(device)], []
    time_peers()
    while len(runs) < _MOST_RUNS and sum(runs) < enough_seconds:
        seconds, surface = timed(partial(ours, work, directions))
        runs.append(seconds)
        time_peers()
    stride = (work.side - 1) // (work.peer_side - 1)
    # The peers run at torch's defaults, which on a GPU use TF32 for convolutions.
    rtol = 2e-2 if device == "cuda" else 1e-4
    for theirs in surfaces:
        torch.testing.assert_close(surface[::stride, ::stride], theirs, rtol=rtol, atol=1e-6)

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        work.model(work.inputs[:4])
    flops = counter.get_total_flops() * len(work.inputs) / 4
    own = [seconds / work.side**2 for seconds in runs]
    typical, peak = statistics.median(own), max(*peaks, peak_flops(device))
    print(
        f"\n{name}, {work.side} x {work.side}: {typical * 1e3:.4g} ms a point, {len(runs)} "
        "run(s), values agree"
    )
    print(
        f"  counted as plain forward passes, {flops / typical / peak:.0%} of {peak / 1e9:.0f} "
        "GFLOP/s"
    )
    for who, theirs in costs.items():
        print(
            f"  {who:<16}{statistics.median(theirs) * 1e3:>9.4g} ms a point: we are "
            f"{statistics.median(theirs) / typical:.3g}x as fast "
            f"({min(theirs) / max(own):.3g} to {max(theirs) / min(own):.3g})",
            flush=True,
        )
