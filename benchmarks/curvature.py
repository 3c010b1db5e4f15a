"""The Hessian's top five eigenvalues to 0.1%, as whole calls, beside other tools."""

import itertools
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.sparse.linalg import eigsh
from torch import Tensor, nn

from benchmarks.hand import batches_of, model_of
from benchmarks.peers import timed
from benchmarks.resnet import ResNet
from benchmarks.workloads import mlp_model
from landscape_service import sweep
from landscape_service.checkpoints.state_dicts import load_checkpoint
from landscape_service.curvature.local import HessianOperator

_SHARED = Path(__file__).parents[2] / "shared" / "data"
_COUNT = 5
_LOSS = nn.CrossEntropyLoss()

Job = tuple[nn.Module, list[tuple[Tensor, Tensor]]]


def resnet(images: int = 128) -> Job:
    """Trained on CIFAR-10, if the files are there."""
    model = ResNet(20).eval()
    if not _SHARED.is_dir():
        return model, [(torch.randn(images, 3, 32, 32), torch.randint(10, (images,)))]
    load_checkpoint(model, _SHARED / "resnet20-12fca82f.th")
    with np.load(_SHARED / "cifar10_test_2000.npz") as file:
        pixels, labels = (torch.from_numpy(file[key][:images]) for key in "xy")
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    inputs = ((pixels / 255 - mean) / spread).permute(0, 3, 1, 2).contiguous()
    return model, list(zip(inputs.split(128), labels.long().split(128), strict=True))


def mlp() -> Job:
    return mlp_model(), [(torch.rand(2048, 784), torch.randint(10, (2048,))) for _ in range(4)]


def lenet() -> Job:
    return model_of("lenet"), batches_of("lenet", 2048, 256)


def ours(job: Job, of: str = "hessian", **options: int) -> list[float]:
    curvature = {"eigenvalues": _COUNT, "of": of}
    found = sweep(*job, _LOSS, x=None, y=None, curvature=curvature, **options)
    return [found[f"data_eigenvalue_{rank + 1}"].item() for rank in range(_COUNT)]


def plain_product(job: Job) -> None:
    weights = list(job[0].parameters())
    for inputs, targets in job[1]:
        slopes = torch.autograd.grad(_LOSS(job[0](inputs), targets), weights, create_graph=True)
        torch.autograd.grad(slopes, weights, list(map(torch.ones_like, weights)))


def by_curvlinops(job: Job, of: str = "hessian") -> list[float]:
    from curvlinops import GGNLinearOperator, HessianLinearOperator

    kind = HessianLinearOperator if of == "hessian" else GGNLinearOperator
    given = job[0], _LOSS, list(job[0].parameters()), job[1]
    operator = kind(*given, check_deterministic=False).to_scipy()
    return sorted(eigsh(operator, _COUNT, which="LA", tol=1e-3, return_eigenvectors=False))[::-1]


def by_eigenthings(job: Job, expected: list[float]) -> Callable[[], list[float]]:
    """With the fewest steps that are accurate enough, which no user would know."""
    from hessian_eigenthings import HessianOperator, lanczos

    operator = HessianOperator(*job, lambda model, batch: _LOSS(model(batch[0]), batch[1]))
    product, known = operator.matvec, []

    def run(steps: int) -> list[float]:
        found = lanczos(operator, k=_COUNT, max_iter=steps, which="LA", seed=0, tol=0)
        return sorted(found.eigenvalues.tolist())[::-1]

    for steps in itertools.count(_COUNT):
        calls = itertools.count()

        def replayed(vector: Tensor, calls: itertools.count = calls) -> Tensor:
            if (number := next(calls)) == len(known):
                known.append(product(vector))
            return known[number].clone()

        operator.matvec = replayed
        if np.allclose(run(steps), expected, 1e-3, 0):
            operator.matvec = product
            return partial(run, steps)
    raise AssertionError


def main() -> None:
    print("\ncurvature: the top five eigenvalues, to 0.1%, on one thread; the peers' values agree")
    ours((nn.Linear(9, 3), [(torch.randn(8, 9), torch.randint(3, (8,)))]))  # Imports.
    for build in (resnet, mlp, lenet):
        torch.manual_seed(0)
        plain_product(job := build())
        product = timed(partial(plain_product, job))[0]
        seconds, found = timed(partial(ours, job))
        product = (product + timed(partial(plain_product, job))[0]) / 2
        with warnings.catch_warnings(action="ignore"):
            slow, expected = timed(partial(by_curvlinops, job))
            np.testing.assert_allclose(found, expected, 1e-3)
            least = timed(by_eigenthings(job, expected))[0]
        print(
            f"  {build.__name__:<7}{seconds:>6.1f} s, or {seconds / product:.1f} plain products; "
            f"{slow / seconds:.2f}x curvlinops, {least / seconds:.2f}x hessian-eigenthings",
            flush=True,
        )


def gauss_newton() -> None:
    print(
        "\ngauss-newton: the top five eigenvalues, to 0.1%, on one thread; the peer's values agree"
    )
    ours((nn.Linear(9, 3), [(torch.randn(8, 9), torch.randint(3, (8,)))]))  # Imports.
    for build in (resnet, mlp, lenet):
        torch.manual_seed(0)
        plain_product(job := build())
        seconds, found = timed(partial(ours, job, "gauss-newton"))
        with warnings.catch_warnings(action="ignore"):
            slow, expected = timed(partial(by_curvlinops, job, "gauss-newton"))
        np.testing.assert_allclose(found, expected, 1e-3)
        print(
            f"  {build.__name__:<7}{seconds:>6.1f} s; {slow / seconds:.2f}x curvlinops", flush=True
        )


def layers() -> None:
    """Both take the same probes, since the whole trace alone decides how many."""
    trace = partial(sweep, *resnet(32), _LOSS, x=None, y=None)
    ours((nn.Linear(9, 3), [(torch.randn(8, 9), torch.randint(3, (8,)))]))  # Imports.
    whole, alone = timed(partial(trace, curvature={"trace": True}))
    each, found = timed(partial(trace, curvature={"trace": True, "by_layer": True}))
    np.testing.assert_allclose(found.data_layer_trace.sum(), alone.data_trace, 1e-4)
    print(
        f"\nlayers: ResNet-20 on 32 images. The whole trace takes {whole:.1f} s, and the traces of "
        f"all {found.sizes['layer']} layers {each / whole:.2f}x that"
    )


def sharing() -> None:
    """The products alone, since starting Ray takes the same time for either."""
    print("\ncurvature-workers: ResNet-20 on 256 images")
    job, product, spent = resnet(256), HessianOperator.product, []

    def clocked(loss: HessianOperator, vector: Tensor) -> Tensor:
        seconds, image = timed(partial(product, loss, vector))
        spent.append(seconds)
        return image

    HessianOperator.product = clocked
    inline = timed(partial(ours, job))[0], sum(spent)
    spent.clear()
    shared = timed(partial(ours, job, workers=2))[0], sum(spent)
    HessianOperator.product = product
    print(
        f"  Two workers against one: {inline[1] / shared[1]:.2f}x in the products, and "
        f"{inline[0] / shared[0]:.2f}x in the whole call, Ray's start included"
    )
