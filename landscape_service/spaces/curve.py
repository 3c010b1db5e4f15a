"""The `curve` space: along a trained curve, or over the plane through its ends and its bend."""

from dataclasses import replace

import numpy as np

from landscape_service.checkpoints.curve_file import read_curve
from landscape_service.core.curves import CurveKind, blend
from landscape_service.core.errors import JobError, listed
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.job.file import Kind
from landscape_service.job.loading import LoadedJob
from landscape_service.job.space_tables import CurveSpace
from landscape_service.objective.digests import digest
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder
from landscape_service.spaces.checkpoints import plane, plane_positions
from landscape_service.spaces.span import Span
from landscape_service.spaces.through_checkpoints import load_anchor, spanned
from landscape_service.store import directions
from landscape_service.store.store import Store
from landscape_service.workers.client import Client


def builder(table: CurveSpace, context: SpaceContext) -> SubspaceBuilder:
    """The builder of a sweep's curve, or of its plane."""
    return builder_of_file(context.loaded, table.path, context.settings(), context.axes)


def builder_of_file(
    loaded: LoadedJob[Kind], address: str, settings: object, axes: int
) -> SubspaceBuilder:
    """The builder of the curve that `train` left at `address`, for any kind of job."""
    path = loaded.inputs.path(address)
    curve = read_curve(path, loaded.model)
    if axes == 2 and len(curve.nodes) > 3:
        raise JobError(
            f"{path} has {len(curve.nodes) - 2} bends, and only a curve with one lies in a plane. "
            "Remove grid.y to sweep along it."
        )
    anchor = load_anchor(loaded, curve.nodes[0])

    def build(client: Client) -> Subspace:
        nodes = [(path, node) for node in curve.nodes[1:]]
        with spanned(loaded, anchor, client, nodes) as span:
            return curve_space(span, curve.kind, axes)

    def fault_in(client: Client, store: Store) -> str | None:
        stored = {entry["name"] for entry in directions.layout_of(store)}
        if left_out := [name for name in build(client).stacks if name not in stored]:
            return f"an earlier release held {listed(left_out, 2)} still along the curve"
        return None

    return SubspaceBuilder(digest([settings, curve.contents()]), build, fault_in=fault_in)


def curve_space(span: Span, kind: CurveKind, axes: int) -> Subspace:
    """Makes the curve or its plane, from the offsets of the bends and then of the second end."""
    gram = span.gram()
    if axes == 1:
        ends = [{"name": "start", "x": 0.0}, {"name": "end", "x": 1.0}]
        space = Space(
            "curve",
            [f"t along the {kind} curve"],
            [0.0],
            ends,
            curve=kind,
            facts={"gram": gram.tolist()},
        )
        return span.subspace(np.eye(span.count), space)
    names = ["start", "end", "bend"]
    start, end, bend = positions = plane_positions(gram[::-1, ::-1], names)
    path = blend(kind, 3, np.linspace(0, 1, 101)) @ np.array([start, bend, end])
    paths = {"curve": path.tolist(), "segment": positions[:2].tolist()}
    space = replace(plane("curve", names, positions), paths=paths)
    return span.subspace(np.linalg.inv([bend, end]), space)
