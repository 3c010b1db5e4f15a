"""One formula for every slice, plane and curve: weights = origin + coefficients @ directions."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from landscape_service.core.grid import Floats
from landscape_service.core.space import Space


@dataclass(frozen=True)
class Subspace:
    stacks: Mapping[str, Tensor]
    """For each tensor of the model that moves: its origin, then its part of each direction."""
    space: Space
    logarithmic: frozenset[str] = frozenset()
    """Stacks that hold the logarithm of their tensor."""

    @property
    def directions(self) -> int:
        return len(next(iter(self.stacks.values()))) - 1

    def coefficients(self, points: Floats) -> Floats:
        return self.space.coefficients(points, self.directions)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tied tensor appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def widened(tensor: Tensor) -> Tensor:
    """Half precision as float32, in which a small step is not rounded away."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def batchnorm_layers(model: nn.Module) -> dict[str, nn.modules.batchnorm._BatchNorm]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats
    }


def statistics_names(model: nn.Module) -> list[str]:
    return [
        f"{layer}.{statistic}".removeprefix(".")
        for layer in batchnorm_layers(model)
        for statistic in ("running_mean", "running_var")
    ]
