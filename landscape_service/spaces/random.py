"""Gaussian directions, scaled to the weights as in Li et al. (2018)."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import as_vector, is_zero, kind_of, wide, widened
from landscape_service.spaces.selection import Direction, cosine, stacked
from landscape_service.torch_internals import ConvTranspose

Normalize = Literal["filter", "layer", "unit", "none"]

_BLOCK_ENTRIES = 1 << 22
_MOST_COSINE = 0.5
_MOST_DRAWS = 200

Fill = Callable[[str, Tensor], int]
"""Writes a direction's part for the tensor of that name, and returns its noise's checksum."""
Allocate = Callable[[Sequence[int], Direction, Fill], dict[str, Tensor]]
"""From a direction's seed and the weights that it moves, to its filled parts."""


def random_space(
    model: nn.Module,
    origin: Direction,
    axes: int,
    seed: int = 0,
    normalize: Normalize = "filter",
    biases: bool = False,
    allocate: Allocate | None = None,
) -> Subspace:
    def drawn(number: int) -> Direction:
        return random_direction(model, origin, normalize, biases, [seed, number], allocate)

    directions = [drawn(0)]
    facts: dict[str, Any] = {}
    if still := [name for name, part in directions[0].items() if is_zero(part)]:
        facts["zero_weights"] = still
    if axes == 2:
        for draw in range(1, _MOST_DRAWS):
            second = drawn(draw)
            facts["cosine"] = cosine(directions[0], second)
            if not abs(facts["cosine"]) > _MOST_COSINE:
                break
        else:
            raise JobError(
                "Too few weights move for two independent random directions. Sweep a line, set "
                'biases = true, or use kind = "parameters".'
            )
        directions.append(second)
    cause = (
        f'Under normalize = "{normalize}", weights that are all zero stay put, and so do biases '
        'and other 1-dimensional tensors. Set biases = true or normalize = "unit", or widen vary.'
    )
    scale = "standard deviations" if normalize == "none" else f"{normalize}-normalised"
    labels = [f"random direction {n} ({scale})" for n in range(1, axes + 1)]
    space = Space("random", labels, [0.0] * axes, isometric=True, facts=facts)
    return Subspace(stacked(origin, directions, cause), space)


def random_direction(
    model: nn.Module,
    origin: Direction,
    normalize: Normalize,
    biases: bool,
    seed: Sequence[int],
    allocate: Allocate | None = None,
) -> dict[str, Tensor]:
    if normalize not in get_args(Normalize):
        raise JobError(
            f"normalize is '{normalize}'. Choose from: {', '.join(get_args(Normalize))}."
        )
    layers = dict(model.named_modules())

    def moves(name: str, weight: Tensor) -> bool:
        is_bias = weight.ndim < 2 or name.rpartition(".")[2] == "bias"
        return (
            biases
            or normalize in ("unit", "none")
            or not (is_bias or _normalises(_owner(layers, name)))
        )

    def fill(name: str, part: Tensor) -> int:
        # NumPy's stream is the same on every machine; one per name makes `vary` only a mask.
        generator, weight = np.random.default_rng([*seed, zlib.crc32(name.encode())]), origin[name]
        checksum = 0
        for block in as_vector(part).split(_BLOCK_ENTRIES):
            noise = generator.standard_normal(len(block), dtype=np.float32)
            block.copy_(torch.from_numpy(noise))
            checksum = zlib.crc32(noise.data, checksum)
        if normalize != "none":
            by_filter = normalize == "filter" and weight.ndim > 1
            units = _filters(_owner(layers, name), weight) if by_filter else (1, 1, 1, -1)
            wanted = 1 if normalize == "unit" else _norms(weight.reshape(units))
            parts = part.view(units)
            parts *= (wanted / _norms(parts).clamp_min(1e-30)).to(part.dtype)
        return checksum

    moving = {name: weight for name, weight in origin.items() if moves(name, weight)}
    return (allocate or _in_own_memory)(seed, moving, fill)


def _in_own_memory(seed: Sequence[int], weights: Direction, fill: Fill) -> dict[str, Tensor]:
    parts = {n: w.new_empty(w.shape, dtype=wide(w.dtype)) for n, w in weights.items()}
    for name, part in parts.items():
        fill(name, part)
    return parts


def _norms(parts: Tensor) -> Tensor:
    dim = max(range(4), key=parts.size)
    pieces = parts.chunk(parts.numel() // _BLOCK_ENTRIES + 1, dim)
    sums = torch.cat([widened(p).abs().square().sum((1, 3), keepdim=True) for p in pieces], dim)
    return sums.sum((1, 3), keepdim=True).sqrt()


def _owner(layers: Mapping[str, nn.Module], name: str) -> nn.Module:
    return layers[f".{name}".rpartition(".")[0].partition(".parametrizations")[0][1:]]


def _normalises(layer: nn.Module) -> bool:
    is_named_so = re.search(
        r"(Layer|RMS|Group|Batch|Instance|Response)Norm\w{0,2}$", kind_of(layer)
    )
    is_leaf = not any(True for _ in layer.children())
    return isinstance(layer, nn.LayerNorm | nn.RMSNorm) or bool(is_named_so and is_leaf)


def _filters(layer: Any, weight: Tensor) -> tuple[int, ...]:
    """A shape for `weight` in which dimensions 0 and 2 together number its output units."""
    is_transposed = isinstance(layer, ConvTranspose) or kind_of(layer).startswith("ConvTranspose")
    if is_transposed and len(weight) == getattr(layer, "in_channels", len(weight)):
        groups = getattr(layer, "groups", 1)
        return groups, len(weight) // groups, weight.shape[1], -1
    if kind_of(layer) == "Conv1D" and getattr(layer, "nf", None) == weight.shape[1]:
        return 1, len(weight), weight.shape[1], -1  # GPT-2's, which stores [inputs, outputs].
    is_per_output = isinstance(layer, nn.Conv1d | nn.Bilinear) or re.search(
        "Conv|Bilinear", kind_of(layer)
    )
    if weight.ndim == 3 and not is_per_output:  # Stacked matrices, such as experts or heads.
        return len(weight), 1, weight.shape[1], -1
    return len(weight), 1, 1, -1
