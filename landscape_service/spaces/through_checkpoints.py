"""The spaces that are made of checkpoints: lines, planes, merges, trajectories and curves."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from landscape_service.alignment.alignment import Alignment
from landscape_service.alignment.matching import permuted
from landscape_service.checkpoints.curve_file import read_curve
from landscape_service.checkpoints.library_names import is_adapted, merged_adapter
from landscape_service.checkpoints.state_dicts import match_state
from landscape_service.core.errors import JobError, listed
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import (
    statistics_names,
)
from landscape_service.job import schema
from landscape_service.job.loading import LoadedJob
from landscape_service.objective.digests import digest
from landscape_service.spaces.anchor import Anchor, differing_entries
from landscape_service.spaces.builder import SubspaceBuilder
from landscape_service.spaces.checkpoints import checkpoint_space
from landscape_service.spaces.curve import curve_space
from landscape_service.spaces.merge import merge_space
from landscape_service.spaces.pca import pca_space
from landscape_service.spaces.span import Span, span_of
from landscape_service.store import directions, permutations
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment
from landscape_service.workers.client import Client

log = logging.getLogger(__name__)


def checkpoint_recipe(
    loaded: LoadedJob[schema.SweepJob], paths: Sequence[Path], settings: Any
) -> SubspaceBuilder:
    job, names = loaded.job, short_names(paths)
    is_pca, axes = job.space.kind == "pca", len(job.grid.axes)
    if len(paths) <= axes or (not is_pca and len(paths) != axes + 1):
        raise JobError(
            f"space.paths gives {len(paths)} checkpoints, and a grid with {axes} axes needs "
            f"{axes + 1}."
        )
    read, attachments = _reader(loaded), dict[str, Attachment]()
    anchor = _load_anchor(loaded, read(paths[-1 if is_pca else 0]))

    def build(client: Client) -> Subspace:
        moving, alignments = list(anchor.parameters), dict[Path, Alignment]()

        def aligned(path: Path) -> Mapping[str, Tensor]:
            state = read(path)
            if path not in alignments:
                alignments[path] = client.align(state, moving, names[paths.index(path)])
            return permuted(state, alignments[path].orders)

        if is_pca:
            with _span(loaded, anchor, client, _each(paths, read)) as span:
                log.info("Evaluating the trajectory's %d checkpoints.", len(paths))
                values = client.measure(lambda index: read(paths[index]), len(paths))
                return pca_space(span, names, list(values), axes)
        if not getattr(job.space, "align", False):
            with _span(loaded, anchor, client, _each(paths[1:], read)) as span:
                return checkpoint_space(span, names)
        with _span(loaded, anchor, client, _each(paths[1:], aligned)) as span:
            found = checkpoint_space(span, names, may_coincide=alignments[paths[1]].before > 0)
        attachments[permutations.NAME] = permutations.as_attachment(
            [a.orders for a in alignments.values()]
        )
        facts = [each.facts(names[paths.index(path)]) for path, each in alignments.items()]
        return replace(
            found, space=replace(found.space, facts=found.space.facts | {"alignment": facts})
        )

    def fault_in(client: Client, store: Store) -> str | None:
        with suppress(JobError):  # It was not aligned, or what could be aligned then is now pinned.
            for path, name, stored in zip(
                paths[1:], names[1:], permutations.read(store), strict=True
            ):
                orders = client.align(read(path), list(anchor.parameters), name).orders
                if left := [tensor for tensor in orders if tensor not in stored]:
                    return f"an earlier release aligned {name} without {listed(left, 2)}"
        return None

    return SubspaceBuilder(
        digest([settings, digest(map(read, paths))]), build, attachments, fault_in
    )


def merge_recipe(
    loaded: LoadedJob[schema.SweepJob], paths: Sequence[Path], settings: Any, seed: int
) -> SubspaceBuilder:
    axes, read_plain = len(loaded.job.grid.axes), _reader(loaded)
    if len(paths) > axes:
        raise JobError(f"space.paths gives {len(paths)} fine-tunes, and the grid has {axes} axes.")
    if is_adapted(loaded.model):
        raise JobError(
            "The model has a peft adapter, whose factors do not add up as its weights do. Let "
            "[model] give the base model alone, and name the adapters in space.paths."
        )

    anchor = Anchor(loaded.model, loaded.origin())

    def read(path: Path) -> Mapping[str, Tensor]:
        merged = merged_adapter(path, loaded.model)
        return match_state(merged, loaded.model, str(path)) if merged else read_plain(path)

    def build(client: Client) -> Subspace:
        with _span(loaded, anchor, client, _each(paths, read)) as span:
            return merge_space(span, short_names(paths), axes, seed)

    return SubspaceBuilder(digest([settings, digest(map(read, paths))]), build)


def _reader(loaded: LoadedJob[schema.SweepJob]) -> Callable[[Path], Mapping[str, Tensor]]:
    statistics = statistics_names(loaded.model) * (loaded.job.batchnorm == "interpolate")
    return partial(loaded.read_state, also_required=statistics)


def _each(
    paths: Sequence[Path], read: Callable[[Path], Mapping[str, Tensor]]
) -> Iterator[tuple[Path, Mapping[str, Tensor]]]:
    return ((path, read(path)) for path in paths)


@contextmanager
def _span(
    loaded: LoadedJob[Any],
    anchor: Anchor,
    client: Client,
    checkpoints: Iterable[tuple[Path, Mapping[str, Tensor]]],
) -> Iterator[Span]:
    suspects: dict[tuple[str, ...], tuple[Path, Mapping[str, Tensor]]] = {}

    def states() -> Iterator[Mapping[str, Tensor]]:
        for path, state in checkpoints:
            yield state
            if differing := differing_entries(anchor.state, state):
                suspects.setdefault(tuple(differing), (path, state))

    interpolated = anchor.statistics if loaded.job.batchnorm == "interpolate" else []
    if anchor.statistics and loaded.job.batchnorm == "recompute":
        recomputed = client.recomputed_statistics()
        interpolated = [name for name in anchor.statistics if name not in recomputed]
    with span_of(anchor, states(), interpolated) as span:
        for path, state in suspects.values():
            require_reachable(client, anchor.state, state, path)
        yield span


def require_reachable(
    client: Client, start: Mapping[str, Any], state: Mapping[str, Any], path: Path | str
) -> None:
    """Raises if the loss of `state` depends on something that no line from `start` can change.

    A step counter does no harm. A mask would keep the landmark from being its checkpoint.
    """
    if not (discrete := differing_entries(start, state)):
        return
    own, ours = client.measure([state, {**state, **discrete}].__getitem__, 2)
    if not np.allclose(list(own.values()), list(ours.values()), 1e-6, 0, equal_nan=True):
        raise JobError(
            f"{path} differs from the other checkpoints in {listed(discrete)}, and its loss "
            "depends on that. Integers, sparse tensors and extra state cannot change along a "
            "line: multiply masks into the weights, or keep such values in dense float buffers."
        )


def curve_recipe(
    loaded: LoadedJob[Any], given: str, settings: Any, axes: int = 1
) -> SubspaceBuilder:
    curve = read_curve(path := loaded.inputs.path(given), loaded.model)
    if axes == 2 and len(curve.nodes) > 3:
        raise JobError(
            f"{path} has {len(curve.nodes) - 2} bends, and only a curve with one lies in a plane. "
            "Remove grid.y to sweep along it."
        )
    anchor = _load_anchor(loaded, curve.nodes[0])

    def build(client: Client) -> Subspace:
        nodes = [(path, node) for node in curve.nodes[1:]]
        with _span(loaded, anchor, client, nodes) as span:
            return curve_space(span, curve.kind, axes)

    def fault_in(client: Client, store: Store) -> str | None:
        stored = {entry["name"] for entry in directions.layout_of(store)}
        if left := [name for name in build(client).stacks if name not in stored]:
            return f"an earlier release held {listed(left, 2)} still along the curve"
        return None

    return SubspaceBuilder(digest([settings, curve.contents()]), build, fault_in=fault_in)


def _load_anchor(loaded: LoadedJob[Any], state: Mapping[str, Tensor]) -> Anchor:
    """A checkpoint under [model], if there is one, keeps supplying all that does not move."""
    job, model = loaded.job, loaded.model
    fixed: set[str] = set()
    if job.model.checkpoint:
        before = Anchor(model, loaded.origin())
        moving = {id(model.get_parameter(name)) for name in before.parameters}
        parameters = model.named_parameters(remove_duplicate=False)
        fixed = {name for name, parameter in parameters if id(parameter) not in moving}
        fixed.update(before.still, [] if job.batchnorm == "interpolate" else before.statistics)
    loaded.load_state({name: tensor for name, tensor in state.items() if name not in fixed})
    return Anchor(model, loaded.origin())


def short_names(paths: Sequence[Path]) -> list[str]:
    """As few parts from the end of each path as tell them apart."""
    for count in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-count:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names
