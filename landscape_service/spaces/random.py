"""Gaussian directions, scaled to the weights as in Li et al. (2018)."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace, kind_of
from landscape_service.spaces.selection import Direction, cosine, stacked
from landscape_service.torch_internals import ConvTranspose

Normalize = Literal["filter", "layer", "unit"]

_MOST_COSINE = 0.5
_MOST_DRAWS = 200


def random_space(
    model: nn.Module,
    origin: Direction,
    axes: int,
    seed: int = 0,
    normalize: Normalize = "filter",
    biases: bool = False,
) -> Subspace:
    directions = [random_direction(model, origin, normalize, biases, [seed, 0])]
    facts: dict[str, Any] = {}
    if still := [name for name, part in directions[0].items() if not part.any()]:
        facts["zero_weights"] = still
    if axes == 2:
        for draw in range(1, _MOST_DRAWS):
            second = random_direction(model, origin, normalize, biases, [seed, draw])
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
    labels = [f"random direction {n} ({normalize}-normalised)" for n in range(1, axes + 1)]
    space = Space("random", labels, [0.0] * axes, isometric=True, facts=facts)
    return Subspace(stacked(origin, directions, cause), space)


def random_direction(
    model: nn.Module, origin: Direction, normalize: Normalize, biases: bool, seed: Sequence[int]
) -> dict[str, Tensor]:
    if normalize not in ("filter", "layer", "unit"):
        raise JobError(f"normalize is '{normalize}'. Choose from: filter, layer, unit.")
    direction, layers = {}, dict(model.named_modules())
    for name, weight in origin.items():
        layer = _owner(layers, name)
        is_bias = weight.ndim < 2 or name.rpartition(".")[2] == "bias" or _normalises(layer)
        if is_bias and normalize != "unit" and not biases:
            continue
        # NumPy's stream is the same on every machine; one per name makes `vary` only a mask.
        generator = np.random.default_rng([*seed, zlib.crc32(name.encode())])
        shape = (*weight.shape, 2) if weight.is_complex() else tuple(weight.shape)
        noise = torch.from_numpy(generator.standard_normal(shape, dtype=np.float32))
        noise = (torch.view_as_complex(noise) if weight.is_complex() else noise).to(weight.dtype)
        by_filter = normalize == "filter" and weight.ndim > 1
        units = _filters(layer, weight) if by_filter else (1, 1, 1, -1)
        wanted = 1 if normalize == "unit" else _norms(weight.reshape(units))
        parts = noise.view(units)
        parts *= (wanted / _norms(parts).clamp_min(1e-30)).to(weight.dtype)
        direction[name] = noise
    return direction


def _norms(parts: Tensor) -> Tensor:
    return parts.abs().square().sum((1, 3), keepdim=True).sqrt()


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
