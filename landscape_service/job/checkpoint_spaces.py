"""The spaces that are made of checkpoints: lines, planes, merges, trajectories and curves."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from landscape_service.core.errors import JobError, listed
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import (
    named_tensors,
    statistics_names,
)
from landscape_service.evaluate.align.alignment import Alignment
from landscape_service.evaluate.align.matching import permuted
from landscape_service.job import schema
from landscape_service.job.loading import LoadedJob
from landscape_service.job.recipe import Recipe
from landscape_service.objective.digests import digest
from landscape_service.spaces.checkpoints import checkpoint_space
from landscape_service.spaces.curve import curve_space
from landscape_service.spaces.curve_file import Curve, read_curve
from landscape_service.spaces.library_names import is_adapted, merged_adapter
from landscape_service.spaces.merge import merge_space
from landscape_service.spaces.pca import pca_space
from landscape_service.spaces.span import Span, differing_integers, span_of
from landscape_service.spaces.state_dicts import match_state
from landscape_service.store import permutations
from landscape_service.store.writable import Attachment
from landscape_service.workers.client import Client

log = logging.getLogger(__name__)


def checkpoint_recipe(
    loaded: LoadedJob[schema.SweepJob], paths: Sequence[Path], settings: Any
) -> Recipe:
    job, names = loaded.job, short_names(paths)
    is_pca, axes = job.space.kind == "pca", len(job.grid.axes)
    if len(paths) <= axes or (not is_pca and len(paths) != axes + 1):
        raise JobError(
            f"space.paths gives {len(paths)} checkpoints, and a grid with {axes} axes needs "
            f"{axes + 1}."
        )
    read, attachments = _reader(loaded), dict[str, Attachment]()
    _load_anchor(loaded, read(paths[-1 if is_pca else 0]))

    def build(client: Client) -> Subspace:
        moving, alignments = list(loaded.origin()), dict[Path, Alignment]()

        def aligned(path: Path) -> Mapping[str, Tensor]:
            state = read(path)
            if path not in alignments:
                alignments[path] = client.align(state, moving, names[paths.index(path)])
            return permuted(state, alignments[path].orders)

        if is_pca:
            with _span(loaded, client, paths, read) as span:
                log.info("Evaluating the trajectory's %d checkpoints.", len(paths))
                values = client.measure(lambda index: read(paths[index]), len(paths))
                return pca_space(span, names, list(values), axes)
        if not getattr(job.space, "align", False):
            with _span(loaded, client, paths[1:], read) as span:
                return checkpoint_space(span, names)
        with _span(loaded, client, paths[1:], aligned) as span:
            found = checkpoint_space(span, names, may_coincide=alignments[paths[1]].before > 0)
        attachments[permutations.NAME] = permutations.as_attachment(
            [a.orders for a in alignments.values()]
        )
        facts = [each.facts(names[paths.index(path)]) for path, each in alignments.items()]
        return replace(
            found, space=replace(found.space, facts=found.space.facts | {"alignment": facts})
        )

    return Recipe(digest([settings, digest(map(read, paths))]), build, attachments)


def merge_recipe(
    loaded: LoadedJob[schema.SweepJob], paths: Sequence[Path], settings: Any, seed: int
) -> Recipe:
    axes, read_plain = len(loaded.job.grid.axes), _reader(loaded)
    if len(paths) > axes:
        raise JobError(f"space.paths gives {len(paths)} fine-tunes, and the grid has {axes} axes.")
    if is_adapted(loaded.model):
        raise JobError(
            "The model has a peft adapter, whose factors do not add up as its weights do. Let "
            "[model] give the base model alone, and name the adapters in space.paths."
        )

    def read(path: Path) -> Mapping[str, Tensor]:
        merged = merged_adapter(path, loaded.model)
        return match_state(merged, loaded.model, str(path)) if merged else read_plain(path)

    def build(client: Client) -> Subspace:
        with _span(loaded, client, paths, read) as span:
            return merge_space(span, short_names(paths), axes, seed)

    return Recipe(digest([settings, digest(map(read, paths))]), build)


def _reader(loaded: LoadedJob[schema.SweepJob]) -> Callable[[Path], Mapping[str, Tensor]]:
    statistics = statistics_names(loaded.model) * (loaded.job.batchnorm == "interpolate")
    return partial(loaded.read_state, also_required=statistics)


@contextmanager
def _span(
    loaded: LoadedJob[schema.SweepJob],
    client: Client,
    paths: Sequence[Path],
    read: Callable[[Path], Mapping[str, Tensor]],
) -> Iterator[Span]:
    """Of some checkpoints around the model's weights."""
    anchor = {name: tensor.detach() for name, tensor in named_tensors(loaded.model).items()}
    suspects: dict[tuple[str, ...], tuple[Path, Mapping[str, Tensor]]] = {}

    def states() -> Iterator[Mapping[str, Tensor]]:
        for path in paths:
            yield (state := read(path))
            if differing := differing_integers(loaded.model, anchor, state):
                suspects.setdefault(tuple(differing), (path, state))

    with span_of(
        loaded.model, loaded.origin(), states(), loaded.job.batchnorm == "interpolate"
    ) as span:
        for differing, (path, state) in suspects.items():
            _require_unused(client, state, {name: anchor[name] for name in differing}, path)
        yield span


def _require_unused(
    client: Client, state: Mapping[str, Tensor], integers: Mapping[str, Tensor], path: Path
) -> None:
    """A step counter does no harm. A mask would keep the landmark from being its checkpoint."""
    own, ours = client.measure([state, {**state, **integers}].__getitem__, 2)
    if not np.allclose(list(own.values()), list(ours.values()), 1e-6, 0, equal_nan=True):
        raise JobError(
            f"{path} differs from the other checkpoints in {listed(integers)}, and its loss "
            "depends on that. Integers cannot change along a line: multiply masks into the "
            "weights, or store them as floats."
        )


def load_curve(loaded: LoadedJob[Any], given: str, axes: int = 1) -> Curve:
    curve = read_curve(path := loaded.inputs.path(given), loaded.model)
    if axes == 2 and len(curve.nodes) > 3:
        raise JobError(
            f"{path} has {len(curve.nodes) - 2} bends, and only a curve with one lies in a plane. "
            "Remove grid.y to sweep along it."
        )
    _load_anchor(loaded, curve.nodes[0])
    return curve


def curve_subspace(loaded: LoadedJob[Any], curve: Curve, axes: int = 1) -> Subspace:
    interpolate = loaded.job.batchnorm == "interpolate"
    with span_of(loaded.model, loaded.origin(), curve.nodes[1:], interpolate) as span:
        return curve_space(span, curve.kind, axes)


def _load_anchor(loaded: LoadedJob[Any], anchor: Mapping[str, Tensor]) -> None:
    """A checkpoint under [model], if there is one, keeps supplying all that does not move."""
    job, model = loaded.job, loaded.model
    fixed: set[str] = set()
    if job.model.checkpoint:
        moving = {id(model.get_parameter(name)) for name in loaded.origin()}
        parameters = model.named_parameters(remove_duplicate=False)
        fixed = {name for name, parameter in parameters if id(parameter) not in moving}
        fixed.update([] if job.batchnorm == "interpolate" else statistics_names(model))
    loaded.load_state({name: tensor for name, tensor in anchor.items() if name not in fixed})


def short_names(paths: Sequence[Path]) -> list[str]:
    """As few parts from the end of each path as tell them apart."""
    for count in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-count:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names
