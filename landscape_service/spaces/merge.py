"""The `merge` space: the base, plus a multiple of what each fine-tune changed."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from landscape_service.checkpoints.library_names import is_adapted, merged_adapter
from landscape_service.checkpoints.state_dicts import match_state
from landscape_service.core.errors import JobError
from landscape_service.core.space import Space
from landscape_service.core.stacks import Stack, as_tensors_if_small, values_of
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import as_vector
from landscape_service.job.space_tables import MOST_FINE_TUNES, MergeSpace
from landscape_service.spaces.anchor import Anchor
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder
from landscape_service.spaces.mixes import plane
from landscape_service.spaces.span import Span
from landscape_service.spaces.through_checkpoints import (
    StateDict,
    fingerprint_of,
    read_each,
    reader_of,
    short_names,
    spanned,
    unchanged_error,
)
from landscape_service.workers.client import Client


def builder(table: MergeSpace, context: SpaceContext) -> SubspaceBuilder:
    """The builder of the merges of the job's model with fine-tunes or peft adapters."""
    loaded, axes = context.loaded, context.axes
    paths = loaded.inputs.paths(table.paths)
    if len(paths) > MOST_FINE_TUNES:
        raise JobError(
            f"space.paths gives {len(paths)} fine-tunes, and the limit is {MOST_FINE_TUNES}."
        )
    if len(paths) == 2 and axes == 1:
        raise JobError(f"space.paths gives {len(paths)} fine-tunes, and the grid has {axes} axes.")
    if is_adapted(loaded.model):
        raise JobError(
            "The model has a peft adapter, whose factors do not add up as its weights do. Let "
            "[model] give the base model alone, and name the adapters in space.paths."
        )
    anchor, read_checkpoint = Anchor(loaded.model, loaded.origin()), reader_of(loaded)

    def read(path: Path) -> StateDict:
        merged = merged_adapter(path, loaded.model)
        return match_state(merged, loaded.model, str(path)) if merged else read_checkpoint(path)

    if len(paths) > 2:
        return plane.builder(context, paths, anchor, read)

    def build(client: Client) -> Subspace:
        with spanned(loaded, anchor, client, read_each(paths, read)) as span:
            return merge_space(span, short_names(paths), axes, table.seed)

    return SubspaceBuilder(fingerprint_of(context.settings(), paths, read), build)


def merge_space(span: Span, names: Sequence[str], axes: int, seed: int) -> Subspace:
    """Makes an axis of each fine-tune's offset from the base. A spare axis is random."""
    for name, square in zip(names, np.diag(span.gram()), strict=True):
        if not square:
            raise unchanged_error(name)
    places = np.eye(axes + 1, axes, -1).tolist()
    landmarks = [
        {"name": name, **dict(zip("xy", at, strict=False))}
        for name, at in zip(["base", *names], places, strict=False)
    ]
    labels = [f"coefficient of {name}" for name in names]
    space = Space(
        "merge", [*labels, "random direction of the same size"][:axes], [0.0] * axes, landmarks
    )
    subspace = span.subspace(np.eye(span.count), space)
    if len(names) == axes:
        return subspace
    stacks: dict[str, Stack] = {}
    for name, stack in subspace.stacks.items():
        origin, step = map(values_of, stack)
        noise = _noise_like(step, name, seed) if name in span.parameters else torch.zeros_like(step)
        stacks[name] = origin, step, noise
    return replace(subspace, stacks=as_tensors_if_small(stacks))


def _noise_like(step: Tensor, name: str, seed: int) -> Tensor:
    """Seeded Gaussian noise with the shape and the norm of `step`."""
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    noise = torch.empty_like(step)
    flat = as_vector(noise)
    flat.copy_(torch.from_numpy(generator.standard_normal(len(flat), dtype=np.float32)))
    return noise.mul_(step.norm() / noise.norm())
