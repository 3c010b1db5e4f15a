"""What each fine-tune changed in the base, in no more memory than it was published in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from landscape_service.core.aliases import StateValue
from landscape_service.core.errors import JobError
from landscape_service.core.tensors import Blocks, RowIndex, row_blocks, widened

_BLOCK_ENTRIES = {"cpu": 1 << 17, "cuda": 1 << 22}  # To fit a cache, and to hide a launch.
_ROUNDING = 1e-5  # Of float32 in a merged adapter, relative to its largest weight.

Factors = tuple[Tensor, Tensor]
"""An adapter's two matrices for one weight. Their product, or its transpose, has its shape."""
Place = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _FineTuned:
    """A tensor as a fine-tune has it."""

    values: Tensor

    def change(self, base: Tensor, rows: RowIndex) -> Tensor:
        """The change in these rows, of which `base` has the base's values."""
        values = self.values[rows].to(base)
        return torch.where(values == base, 0, values - base)  # A mask may hold infinities.

    def placed(self, place: Place) -> "_FineTuned":
        return _FineTuned(place(self.values))


@dataclass(frozen=True)
class _LowRank:
    """A change that is a multiple of the product of two matrices."""

    left: Tensor
    right: Tensor
    scale: float

    def change(self, base: Tensor, rows: RowIndex) -> Tensor:
        product = self.left[rows].to(base) @ self.right.to(base)
        return product.mul_(self.scale).reshape(base.shape)

    def placed(self, place: Place) -> "_LowRank":
        return _LowRank(place(self.left), place(self.right), self.scale)


TaskVector = Mapping[str, _FineTuned | _LowRank]
"""One fine-tune's change of each tensor that it changes."""


@dataclass(frozen=True)
class TaskVectors:
    """Forms the weights `base + sum(coefficient * change)`, a block at a time."""

    vectors: Sequence[TaskVector]
    logarithmic: frozenset[str]
    """The variances, which are mixed as logarithms."""

    @property
    def names(self) -> list[str]:
        """The tensors that some fine-tune changes."""
        return list(dict.fromkeys(name for vector in self.vectors for name in vector))

    def placed(self, place: Place) -> "TaskVectors":
        """The same, with each tensor wherever `place` puts it."""
        vectors = [{name: each.placed(place) for name, each in v.items()} for v in self.vectors]
        return replace(self, vectors=vectors)

    def _base_blocks(self, name: str, base: Tensor, device: torch.device) -> Blocks:
        for rows in row_blocks(base, _BLOCK_ENTRIES[device.type]):
            block = widened(base[rows].to(device))
            yield rows, _logarithm(block) if name in self.logarithmic else block

    def mixed(
        self, name: str, base: Tensor, coefficients: Sequence[float], device: torch.device
    ) -> Blocks:
        """One tensor's weights at these coefficients, formed on `device`."""
        for rows, start in self._base_blocks(name, base, device):
            total = start.clone()
            for vector, coefficient in zip(self.vectors, coefficients, strict=True):
                if coefficient and name in vector:
                    total.add_(vector[name].change(start, rows), alpha=coefficient)
            yield rows, total.exp_() if name in self.logarithmic else total

    def slopes(self, name: str, base: Tensor, gradient: Tensor) -> Tensor:
        """What one tensor's gradient adds to the gradient in the coefficients."""
        slopes = torch.zeros(len(self.vectors), dtype=torch.float64, device=gradient.device)
        for rows, start in self._base_blocks(name, base, gradient.device):
            for number, vector in enumerate(self.vectors):
                if name in vector:
                    change = vector[name].change(start, rows)
                    slopes[number] += (change.conj() * gradient[rows]).sum().real
        return slopes

    def state_at(
        self, base: Mapping[str, Tensor], coefficients: Sequence[float]
    ) -> dict[str, Tensor]:
        """Every tensor that changes, at these coefficients, on the host."""
        state = {}
        for name in self.names:
            blocks = [
                block
                for _, block in self.mixed(name, base[name], coefficients, torch.device("cpu"))
            ]
            state[name] = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
        return state


def _logarithm(variance: Tensor) -> Tensor:
    return variance.clamp_min(1e-30).log()


def task_vector(
    base: Mapping[str, Tensor],
    state: Mapping[str, StateValue],
    factors: Mapping[str, Factors],
    logarithmic: frozenset[str],
) -> TaskVector:
    """What a checkpoint changes in `base`. An adapter's `factors` stand in where exact."""
    vector: dict[str, _FineTuned | _LowRank] = {}
    for name in (name for name in base if name in state):
        tuned = _FineTuned(state[name].detach())
        if not _changes(name, tuned, base[name]):
            continue
        if name in logarithmic:
            tuned = _FineTuned(_logarithm(widened(tuned.values)))
        exact = (
            _as_low_rank(tuned, widened(base[name]), factors[name]) if name in factors else iter(())
        )
        vector[name] = next(exact, tuned)
    return vector


def _changes(name: str, tuned: _FineTuned, base: Tensor) -> bool:
    """Whether a fine-tune's tensor differs from the base's. Raises if it is not finite."""
    differs = False
    for rows in row_blocks(base, _BLOCK_ENTRIES["cpu"]):
        change = tuned.change(widened(base[rows]), rows)
        if not change.isfinite().all():
            raise JobError(f"A checkpoint has NaN or infinite values in {name}. Leave it out.")
        differs = differs or bool(change.any())
    return differs


def _as_low_rank(tuned: _FineTuned, base: Tensor, factors: Factors) -> Iterator[_LowRank]:
    """The multiples of the factors' product, or of its transpose, that equal the change."""
    change = tuned.change(base, ...)
    left, right = (factor.flatten(1) for factor in factors)
    allowed = _ROUNDING * float(base.abs().max() + change.abs().max())
    for first, second in ((left, right), (right.T, left.T)):
        if (len(first), second.shape[1]) != tuple(change.flatten(1).shape):
            continue
        product = _LowRank(first, second, 1.0).change(base, ...)
        scale = float(
            (product * change).sum(dtype=torch.float64) / product.square().sum(dtype=torch.float64)
        )
        if (change - scale * product).abs().max() <= allowed:
            yield _LowRank(first, second, scale)
