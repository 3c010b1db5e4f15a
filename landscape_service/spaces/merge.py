"""Merged models: the base, plus a multiple of what each fine-tune changed."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.errors import JobError
from landscape_service.core.space import Space
from landscape_service.core.stacks import Stack, as_tensors_if_small, values_of
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import as_vector
from landscape_service.spaces.span import Span


def merge_space(span: Span, names: Sequence[str], axes: int, seed: int) -> Subspace:
    """`span` holds each fine-tune's offset from the base."""
    for name, square in zip(names, np.diag(span.gram()), strict=True):
        if not square:
            raise JobError(
                f"{name} equals the base wherever weights may move, so there is nothing to merge. "
                "Give a fine-tune, or widen model.vary."
            )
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
        stacks[name] = origin, step, _noise_like(step, name, seed) * (name in span.parameters)
    return replace(subspace, stacks=as_tensors_if_small(stacks))


def _noise_like(step: Tensor, name: str, seed: int) -> Tensor:
    generator, noise = (
        np.random.default_rng([seed, zlib.crc32(name.encode())]),
        torch.empty_like(step),
    )
    flat = as_vector(noise)
    flat.copy_(torch.from_numpy(generator.standard_normal(len(flat), dtype=np.float32)))
    return noise.mul_(step.norm() / noise.norm())
