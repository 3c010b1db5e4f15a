"""The `checkpoints` space: the line through two checkpoints, and the plane through three."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from landscape_service.alignment.alignment import Alignment
from landscape_service.alignment.matching import permuted
from landscape_service.alignment.on_workers import align_to_model
from landscape_service.core.errors import JobError, listed
from landscape_service.core.grid import Floats
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.job.space_tables import CheckpointSpace
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder
from landscape_service.spaces.span import Span
from landscape_service.spaces.through_checkpoints import (
    StateDict,
    fingerprint_of,
    load_anchor,
    read_each,
    reader_of,
    short_names,
    spanned,
    wrong_count,
)
from landscape_service.store import permutations
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment
from landscape_service.workers.client import Client

# Rounding to float32 alone can move a checkpoint about this far off a line.
_LEAST_SINE = 1e-4


def builder(table: CheckpointSpace, context: SpaceContext) -> SubspaceBuilder:
    """The builder of a line or plane around the first checkpoint. It may align the others."""
    loaded, settings = context.loaded, context.settings()
    paths = loaded.inputs.paths(table.paths)
    if len(paths) != context.axes + 1:
        raise wrong_count(paths, context.axes)
    names, read = short_names(paths), reader_of(loaded)
    anchor = load_anchor(loaded, read(paths[0]))
    moving = list(anchor.parameters)
    attachments: dict[str, Attachment] = {}

    def build(client: Client) -> Subspace:
        with spanned(loaded, anchor, client, read_each(paths[1:], read)) as span:
            return checkpoint_space(span, names)

    def build_aligned(client: Client) -> Subspace:
        alignments: dict[Path, Alignment] = {}

        def read_aligned(path: Path) -> StateDict:
            state = read(path)
            if path not in alignments:
                alignments[path] = align_to_model(client, state, moving, names[paths.index(path)])
            return permuted(state, alignments[path].orders)

        with spanned(loaded, anchor, client, read_each(paths[1:], read_aligned)) as span:
            subspace = checkpoint_space(span, names, may_coincide=alignments[paths[1]].before > 0)
        orders = [alignment.orders for alignment in alignments.values()]
        attachments[permutations.NAME] = permutations.as_attachment(orders)
        facts = [each.facts(names[paths.index(path)]) for path, each in alignments.items()]
        space = replace(subspace.space, facts=subspace.space.facts | {"alignment": facts})
        return replace(subspace, space=space)

    def fault_in(client: Client, store: Store) -> str | None:
        with suppress(JobError):  # It was not aligned, or what could be aligned then is now pinned.
            stored = permutations.read(store)
            for path, name, stored_orders in zip(paths[1:], names[1:], stored, strict=True):
                orders = align_to_model(client, read(path), moving, name).orders
                if left_out := [tensor for tensor in orders if tensor not in stored_orders]:
                    return f"an earlier release aligned {name} without {listed(left_out, 2)}"
        return None

    fingerprint = fingerprint_of(settings, paths, read)
    return SubspaceBuilder(
        fingerprint, build_aligned if table.align else build, attachments, fault_in
    )


def checkpoint_space(span: Span, names: Sequence[str], may_coincide: bool = False) -> Subspace:
    """Makes the line or plane, from the later checkpoints' offsets from the first.

    Two that `may_coincide`, since they were aligned, give a flat line.
    """
    gram = span.gram()
    if gram[0, 0] == 0 and not (may_coincide and span.count == 1):
        raise JobError(
            f"{names[0]} and {names[1]} have identical weights wherever they may move, so no line "
            "passes through them. Give different checkpoints, or widen model.vary."
        )
    if span.count == 1:
        landmarks = [{"name": name, "x": float(x)} for x, name in enumerate(names)]
        label = f"from {names[0]} (0) to {names[1]} (1)"
        facts = {"distance": float(np.sqrt(gram[0, 0]))}
        return span.subspace(
            np.eye(1), Space("checkpoints", [label], [0.0], landmarks, facts=facts)
        )
    positions = plane_positions(gram, names)
    return span.subspace(np.linalg.inv(positions[1:]), plane("checkpoints", names, positions))


def plane_positions(gram: Floats, names: Sequence[str]) -> Floats:
    """Places three points in their plane: the origin, one on the x axis, and one above it."""
    if np.linalg.det(gram) <= _LEAST_SINE**2 * gram[0, 0] * gram[1, 1]:
        raise JobError(
            f"{', '.join(names)} are collinear, so they span no plane. Sweep the line through "
            "two of them, or give a third that is off it."
        )
    return np.vstack([np.zeros(2), np.linalg.cholesky(gram)])


def plane(kind: str, names: Sequence[str], positions: Floats) -> Space:
    """Describes the plane through three named points at these positions."""
    landmarks = [
        {"name": name, "x": x, "y": y}
        for name, (x, y) in zip(names, positions.tolist(), strict=True)
    ]
    labels = [f"distance from {names[0]} towards {names[1]}", f"distance towards {names[2]}"]
    return Space(kind, labels, [0.0, 0.0], landmarks, isometric=True)
