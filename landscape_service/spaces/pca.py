"""The plane through a trajectory's last checkpoint that lies closest to the others."""

from collections.abc import Mapping, Sequence

import numpy as np

from landscape_service.core.errors import JobError
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.spaces.span import Span


def pca_space(
    span: Span, names: Sequence[str], true_values: Sequence[Mapping[str, float]], axes: int
) -> Subspace:
    """`span` holds every checkpoint's offset from the last, and `true_values` their metrics."""
    gram = span.gram()
    variances, vectors = np.linalg.eigh(gram)
    variances, vectors = variances[::-1][:axes], vectors[:, ::-1][:, :axes]
    if variances[-1] <= 1e-8 * variances[0] or variances[0] <= 0:
        raise JobError(
            f"The {len(names)} checkpoints are identical or collinear, so they have no {axes} "
            "principal axes. Give more of the trajectory, or sweep a line."
        )
    vectors = vectors * np.where(vectors[0] > 0, -1, 1)  # Training runs left to right, and up.
    positions = vectors * np.sqrt(variances)
    distances = np.sqrt(np.maximum(np.diag(gram) - (positions**2).sum(1), 0))
    explained = (variances / np.trace(gram)).tolist()
    landmarks = [
        {"name": name, **dict(zip("xy", at, strict=False)), "distance": distance, **values}
        for name, at, distance, values in zip(
            names, positions.tolist(), distances.tolist(), true_values, strict=True
        )
    ]
    space = Space(
        "pca",
        [f"principal axis {n} ({share:.1%} of variance)" for n, share in enumerate(explained, 1)],
        [0.0] * axes,
        landmarks,
        {"trajectory": positions.tolist()} if axes == 2 else {},
        isometric=True,
        facts={"explained_variance": explained},
    )
    return span.subspace((vectors / np.sqrt(variances)).T, space)
