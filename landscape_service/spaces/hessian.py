"""Eigenvectors of the loss's Hessian, by Lanczos iteration on Hessian-vector products."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from landscape_service.core.errors import JobError, RunError
from landscape_service.core.grid import Floats
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import as_vector, from_vector
from landscape_service.spaces.selection import Direction, stacked

LANCZOS_VECTORS = 16
_MOST_RESIDUAL = 1e-3

Product = Callable[[Floats], Floats]


def hessian_space(
    product: Product,
    origin: Direction,
    axes: int,
    split: str,
    which: Literal["largest", "extremes"] = "largest",
    seed: int = 0,
    restarts: int = 50,
) -> Subspace:
    size = sum(as_vector(tensor).numel() for tensor in origin.values())
    if size < axes:
        raise JobError("One weight has only one Hessian axis. Sweep a line, or widen model.vary.")
    wide = all(tensor.dtype == torch.float64 for tensor in origin.values())
    signs = [1, 1 if which == "largest" else -1][:axes]
    vectors = _eigenvectors(product, size, signs, 1e-10 if wide else 1e-6, seed, restarts)
    images = [product(vector) for vector in vectors]
    values = [float(v @ image) for v, image in zip(vectors, images, strict=True)]
    residuals = [
        float(np.linalg.norm(image - value * vector))
        for vector, image, value in zip(vectors, images, values, strict=True)
    ]
    if max(residuals) > _MOST_RESIDUAL * max(map(abs, values)):
        raise _no_convergence(f"residuals {residuals} for eigenvalues {values}")
    labels = [f"Hessian eigenvector (eigenvalue {value:.4g})" for value in values]
    facts = {"eigenvalues": values, "residuals": residuals, "split": split}
    directions = [from_vector(torch.from_numpy(vector), origin) for vector in vectors]
    space = Space("hessian", labels, [0.0] * axes, isometric=True, facts=facts)
    return Subspace(stacked(origin, directions, ""), space)


def _eigenvectors(
    product: Product, size: int, signs: Sequence[int], tolerance: float, seed: int, restarts: int
) -> list[Floats]:
    """For each sign, the top eigenvector of sign * H among those orthogonal to the ones before."""
    generator = np.random.default_rng(seed)
    vector: Floats = generator.standard_normal(size)
    for _ in range(4):
        vector = product(vector / np.linalg.norm(vector))
        radius = float(np.linalg.norm(vector))
        if not 0 < radius < np.inf:
            raise JobError(
                f"The Hessian is {'zero' if radius == 0 else 'not finite'} at the model's weights, "
                "so it has no axes. Check the loss and model.vary."
            )
    found: list[Floats] = []
    # One at a time, since Lanczos sees a repeated eigenvalue only once.
    for sign in signs:

        def shifted(vector: Floats, sign: int = sign) -> Floats:
            # The shift keeps the wanted eigenvalue from zero, where no relative tolerance is met.
            free = vector.ravel() - sum(known * (known @ vector.ravel()) for known in found)
            image = sign * product(free) + 3 * radius * free
            return np.asarray(image - sum(known * (known @ image) for known in found))

        if size <= LANCZOS_VECTORS:
            top = np.linalg.eigh(np.stack([shifted(unit) for unit in np.eye(size)]))[1][:, -1]
        else:
            operator = LinearOperator((size, size), matvec=shifted, dtype=np.float64)
            start = generator.standard_normal(size)
            try:
                options = {"ncv": LANCZOS_VECTORS, "tol": tolerance, "maxiter": restarts}
                top = eigsh(operator, 1, which="LA", v0=start, **options)[1][:, 0]
            except ArpackError as error:
                raise _no_convergence(f"after {restarts} restarts") from error
        found.append(top * np.sign(top[np.abs(top).argmax()]))
    return found


def _no_convergence(detail: str) -> RunError:
    return RunError(
        f"The Hessian's eigenvectors did not converge ({detail}). Raise space.restarts, or use a "
        "float64 model or fewer parameters."
    )
