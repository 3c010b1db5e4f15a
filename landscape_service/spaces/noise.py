"""Makes one Gaussian direction from a seed, and scales it to the weights."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError
from landscape_service.core.execution import usable_cores
from landscape_service.core.stacks import ScaledNoise
from landscape_service.core.tensors import as_vector, kind_of, wide, widened
from landscape_service.spaces.directions import (
    Direction,
)
from landscape_service.torch_internals import ConvTranspose

Normalize = Literal["filter", "layer", "unit", "none"]

_BLOCK_ENTRIES = 1 << 18  # They fit a CPU's cache.
_LARGEST_PIECE = 1 << 22
_NOISE_STEP = 1 / 24  # Standard deviations. Eight bits then reach 5.3 of them.

Fill = Callable[[str, Tensor], int]
"""Writes a direction's part for the tensor of that name, and returns its noise's checksum."""
Allocate = Callable[[Sequence[int], Direction, Fill], dict[str, Tensor]]
"""From a direction's seed and tensors like its parts, to those parts, filled."""


def in_own_memory(seed: Sequence[int], like: Direction, fill: Fill) -> dict[str, Tensor]:
    """Allocates a direction's parts in this process, and fills them."""
    parts = {name: torch.empty_like(each, device="cpu") for name, each in like.items()}
    for name, part in parts.items():
        fill(name, part)
    return parts


def random_direction(
    model: nn.Module,
    origin: Direction,
    normalize: Normalize,
    biases: bool,
    seed: Sequence[int],
    allocate: Allocate = in_own_memory,
) -> dict[str, Tensor]:
    """Makes a direction in float32 at least. `allocate` provides its memory."""
    layers = dict(model.named_modules())

    def fill(name: str, part: Tensor) -> int:
        checksum = _write_noise(part, seed, name)
        if normalize != "none":
            units = _units(_owner(layers, name), origin[name], normalize)
            wanted = 1 if normalize == "unit" else _norms(origin[name].reshape(units))
            parts = part.view(units)
            parts *= (wanted / _norms(parts).clamp_min(1e-30)).to(part.dtype)
        return checksum

    moving = _moving(layers, origin, normalize, biases)
    return allocate(seed, {n: _like(w, wide(w.dtype)) for n, w in moving.items()}, fill)


def compact_direction(
    model: nn.Module,
    origin: Direction,
    normalize: Normalize,
    biases: bool,
    seed: Sequence[int],
    allocate: Allocate,
) -> dict[str, ScaledNoise]:
    """Makes a direction of the same noise rounded to 8 bits, with scales that normalise that."""
    layers = dict(model.named_modules())

    def scale(name: str, noise: Tensor) -> Tensor:
        weight = origin[name]
        if normalize == "none":
            return torch.tensor(_NOISE_STEP, dtype=wide(weight.dtype), device="cpu")
        units = _units(_owner(layers, name), weight, normalize)
        wanted = 1 if normalize == "unit" else _exact_norms(weight.reshape(units))
        ratio = wanted / _exact_norms(noise.view(units)).clamp_min(1)
        return _broadcasting(ratio.to(wide(weight.dtype)), units, weight.ndim)

    moving = _moving(layers, origin, normalize, biases)
    like = {name: _like(weight, torch.int8) for name, weight in moving.items()}
    noises = allocate(seed, like, lambda name, part: _write_noise(part, seed, name))
    with ThreadPoolExecutor(usable_cores()) as pool:
        scales = pool.map(scale, noises, noises.values())
    return {
        name: ScaledNoise(noises[name], each) for name, each in zip(noises, scales, strict=True)
    }


def _like(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor with the weight's shape and this dtype, which takes no memory."""
    return torch.empty(weight.shape, dtype=dtype, device="meta")


def _moving(
    layers: Mapping[str, nn.Module], origin: Direction, normalize: Normalize, biases: bool
) -> Direction:
    """Picks the weights that a direction moves. Biases and normalisation layers may stay."""
    if normalize not in get_args(Normalize):
        raise JobError(
            f"normalize is '{normalize}'. Choose from: {', '.join(get_args(Normalize))}."
        )
    if biases or normalize in ("unit", "none"):
        return origin

    def stays(name: str, weight: Tensor) -> bool:
        is_bias = weight.ndim < 2 or name.rpartition(".")[2] == "bias"
        return is_bias or _normalises(_owner(layers, name))

    return {name: weight for name, weight in origin.items() if not stays(name, weight)}


def _write_noise(part: Tensor, seed: Sequence[int], name: str) -> int:
    """Fills `part` with Gaussian noise, and returns its checksum."""
    # NumPy's stream is the same on every machine; one per name makes `vary` only a mask.
    generator, checksum = np.random.default_rng([*seed, zlib.crc32(name.encode())]), 0
    for block in as_vector(part).split(_BLOCK_ENTRIES):
        noise = generator.standard_normal(len(block), dtype=np.float32)
        checksum = zlib.crc32(noise.data, checksum)
        values = torch.from_numpy(noise)
        if part.dtype == torch.int8:
            values.mul_(round(1 / _NOISE_STEP)).round_().clamp_(-127, 127)
        block.copy_(values)
    return checksum


def _units(layer: nn.Module, weight: Tensor, normalize: Normalize) -> tuple[int, ...]:
    """A shape for `weight` in which dimensions 0 and 2 number the parts that are scaled apart."""
    return _filters(layer, weight) if normalize == "filter" and weight.ndim > 1 else (1, 1, 1, -1)


def _broadcasting(scales: Tensor, units: Sequence[int], ndim: int) -> Tensor:
    """A scale for each of `units`, in a shape that broadcasts against the weight."""
    groups, rows_in_a_group, columns, _ = units
    by_row = scales.expand(groups, rows_in_a_group, columns, 1) if groups > 1 else scales
    return by_row.reshape([-1, columns, *[1] * ndim][:ndim]).contiguous()


def _norms(parts: Tensor) -> Tensor:
    """The norms over dimensions 1 and 3, in float32 at least."""
    dim = max(range(4), key=parts.size)
    pieces = parts.chunk(parts.numel() // _LARGEST_PIECE + 1, dim)
    sums = torch.cat([widened(p).abs().square().sum((1, 3), keepdim=True) for p in pieces], dim)
    return sums.sum((1, 3), keepdim=True).sqrt()


def _exact_norms(parts: Tensor) -> Tensor:
    """The same norms in float64, whose sums round to one float32 on any machine."""
    dim = max(range(4), key=parts.size)
    count = parts.numel() // _BLOCK_ENTRIES + 1
    # Added up in place: a list of small sums would keep the allocator from reusing the blocks.
    squares = parts.new_zeros(len(parts), 1, parts.size(2), 1, dtype=torch.float64)
    targets = squares.chunk(count, dim) if dim in (0, 2) else repeat(squares)
    for piece, target in zip(parts.chunk(count, dim), targets, strict=False):
        target += piece.double().square().sum((1, 3), keepdim=True)
    return squares.sqrt()


def _owner(layers: Mapping[str, nn.Module], name: str) -> nn.Module:
    """The layer that a parameter belongs to, also under a parametrization."""
    return layers[f".{name}".rpartition(".")[0].partition(".parametrizations")[0][1:]]


def _normalises(layer: nn.Module) -> bool:
    """Whether this is a normalisation layer."""
    is_named_so = re.search(
        r"(Layer|RMS|Group|Batch|Instance|Response)Norm\w{0,2}$", kind_of(layer)
    )
    is_leaf = not any(True for _ in layer.children())
    return isinstance(layer, nn.LayerNorm | nn.RMSNorm) or bool(is_named_so and is_leaf)


def _filters(layer: nn.Module, weight: Tensor) -> tuple[int, ...]:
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
