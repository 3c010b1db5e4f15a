"""Turns a large space through half-precision checkpoints back into those checkpoints.

They take half the memory of their directions in float32, and give the same weights.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.core.scratch import scratch_array
from landscape_service.core.stacks import Endpoint, LargeStack, Stack, formed_rows
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import row_blocks, wide

_ROUNDING = 1e-6  # Of float32, relative to the terms of a sum.


def with_endpoints(subspace: Subspace, own: Mapping[str, Tensor]) -> Subspace:
    """Replaces each stack for which that loses nothing. `own` are the model's tensors."""
    halves = {
        name: stack
        for name, stack in subspace.stacks.items()
        if isinstance(stack, tuple) and wide(own[name].dtype) != own[name].dtype
    }
    if not halves or (places := _places(subspace)) is None:
        return subspace
    sizes = [own[name].numel() for name in halves]
    memory = torch.from_numpy(scratch_array((len(places), sum(sizes)), np.dtype(np.int16)))
    loadings = torch.from_numpy(np.linalg.inv(places).T).float()
    stacks: dict[str, Stack] = dict(subspace.stacks)
    for (name, stack), part in zip(halves.items(), memory.split(sizes, 1), strict=True):
        ends = [row.view(own[name].dtype).view(own[name].shape) for row in part]
        if all(_fill(end, stack, place) for end, place in zip(ends, places, strict=True)):
            stacks[name] = stack[0], *map(Endpoint, ends, loadings)
    return replace(subspace, stacks=stacks)


def _places(subspace: Subspace) -> Floats | None:
    """The coefficients of each checkpoint but the origin, if there is one for each direction."""
    count = subspace.directions
    if subspace.space.curve:
        return np.eye(count)
    places = np.array([point for _, point in subspace.space.checkpoints if any(point)])
    return places if places.shape == (count, count) else None


def _fill(end: Tensor, stack: LargeStack, place: Floats) -> bool:
    """Writes the weights at `place` into `end`. Says whether its dtype holds them."""
    coefficients = torch.from_numpy(place).float()
    for rows in row_blocks(end, 1 << 20):
        exact = formed_rows(stack, coefficients, rows)
        end[rows] = exact
        # The terms of a small weight may be large ones that cancel.
        scale = max(float(exact.abs().max()), float(stack[0][rows].abs().max()))
        if not torch.allclose(end[rows].float(), exact, 0, _ROUNDING * scale):
            return False
    return True
