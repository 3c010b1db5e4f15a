"""A way to evaluate a job, as plain data: which rungs of the ladder it stands on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

_SLICES_SORTED = 4  # Padded sequences are sorted by length among this many slices' worth.

ColumnErrors = dict[str, float]
"""The largest relative error in each column."""


def _rung(text: str, off: int | None = False, needs: str | None = None) -> Any:
    """A field of `Plan`, with its description, its value when unused, and a rung it needs."""
    return field(default=off, metadata={"text": text, "needs": needs})


@dataclass(frozen=True)
class Plan:
    """The rungs in use. With none it is the reference.

    When a plan fails, its last field is the first to be dropped. `RUNGS` has the order of trying.
    """

    in_place: bool = _rung("weights in place")
    cudnn_benchmark: bool = _rung("cuDNN's benchmark")
    labelled_only: bool = _rung("output layer at labelled positions", needs="in_place")
    samples: int | None = _rung("{} samples a call", off=None)
    """Larger batches are cut to this, and smaller ones joined."""
    trimmed: bool = _rung("padding trimmed", needs="samples")
    channels_last: bool = _rung("channels-last")
    traced: bool = _rung("traced", needs="in_place")
    cached_products: bool = _rung("products cached", needs="traced")
    points: int = _rung("{} points a call", off=1, needs="traced")
    cuda_graph: bool = _rung("CUDA graph", needs="in_place")
    tf32: bool = _rung("TF32")
    compiled: bool = _rung("compiled")

    def __str__(self) -> str:
        return ", ".join(self.rungs.values()) or "reference"

    @property
    def rungs(self) -> dict[str, str]:
        """The name of each rung in use, with its description."""
        descriptions = {}
        for rung in fields(self):
            value = getattr(self, rung.name)
            if value != rung.default:
                descriptions[rung.name] = rung.metadata["text"].format(value)
        return descriptions

    def beyond(self, lower: "Plan") -> str:
        """Describes the rungs that `lower` lacks."""
        return ", ".join(text for text in self.rungs.values() if text not in lower.rungs.values())

    def without(self, name: str) -> "Plan":
        """Leaves out one rung, and those that need it."""
        switched_off: dict[str, Any] = {}
        for rung in fields(self):
            if rung.name == name or rung.metadata["needs"] in switched_off:
                switched_off[rung.name] = rung.default
        return replace(self, **switched_off)

    def fallbacks(self) -> Iterator["Plan"]:
        """The plans to try if this one fails: each lacks one rung, the highest first."""
        return (self.without(name) for name in reversed(self.rungs))

    def lighter(self, batch_size: int) -> Iterator["Plan"]:
        """The plans to try if this one runs out of memory: each needs less than the one before."""
        plan = self
        while plan.points > 1:
            plan = replace(plan, points=plan.points // 2)
            yield plan
        for holds_memory in ("cached_products", "traced", "cuda_graph"):
            if holds_memory in plan.rungs:
                plan = plan.without(holds_memory)
                yield plan
        samples = plan.samples or batch_size
        while samples > 1:
            samples //= 2
            yield replace(plan, samples=samples)

    @property
    def joined_samples(self) -> int | None:
        """How many samples are joined before they are cut into slices."""
        if self.samples and self.trimmed:
            return self.samples * _SLICES_SORTED
        return self.samples


@dataclass(frozen=True)
class PlanChoice:
    """A plan, and what is known about it."""

    plan: Plan
    reason: str
    seconds_per_point: float
    """An estimate, from part of the data."""
    tf32_errors: ColumnErrors = field(default_factory=dict)
    """With TF32, the largest relative error that was measured in each column."""
