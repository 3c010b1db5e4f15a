"""The `pca` space: the plane through a trajectory's end that lies closest to the rest of it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from landscape_service.core.errors import JobError
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.job.space_tables import PcaSpace
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder
from landscape_service.spaces.span import Span
from landscape_service.spaces.through_checkpoints import (
    fingerprint_of,
    load_anchor,
    read_each,
    reader_of,
    short_names,
    spanned,
    wrong_count,
)
from landscape_service.workers.client import Client

log = logging.getLogger(__name__)


def builder(table: PcaSpace, context: SpaceContext) -> SubspaceBuilder:
    """The builder of the principal axes around the last checkpoint."""
    loaded, settings = context.loaded, context.settings()
    paths = loaded.inputs.paths(table.paths)
    if len(paths) <= context.axes:
        raise wrong_count(paths, context.axes)
    read = reader_of(loaded)
    anchor = load_anchor(loaded, read(paths[-1]))

    def build(client: Client) -> Subspace:
        with spanned(loaded, anchor, client, read_each(paths, read)) as span:
            return pca_space(span, short_names(paths), true_values(client), context.axes)

    def true_values(client: Client) -> list[dict[str, float]]:
        log.info("Evaluating the trajectory's %d checkpoints.", len(paths))
        return list(client.measure(lambda index: read(paths[index]), len(paths)))

    def remeasured(client: Client, space: Space) -> Space:
        landmarks = [
            {key: mark[key] for key in ("name", "x", "y", "distance") if key in mark} | values
            for mark, values in zip(space.landmarks, true_values(client), strict=True)
        ]
        return replace(space, landmarks=landmarks)

    return SubspaceBuilder(fingerprint_of(settings, paths, read), build, remeasured=remeasured)


def pca_space(
    span: Span, names: Sequence[str], true_values: Sequence[Mapping[str, float]], axes: int
) -> Subspace:
    """Finds the principal axes of the checkpoints' offsets. `true_values` are their metrics."""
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
