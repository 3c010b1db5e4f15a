"""The ways to evaluate a job, as plain data."""

from dataclasses import dataclass, replace

_SLICES_SORTED = 4


@dataclass(frozen=True)
class Plan:
    """The defaults are the reference: the model itself, one point and one whole batch a call."""

    standing: bool = False
    """Write only what a point changes, in place of restoring the whole model first."""
    traced: bool = False
    points: int = 1
    samples: int | None = None
    """Larger batches are cut to this, and smaller ones joined."""
    channels_last: bool = False
    linear: bool = False
    onednn: bool = False
    native: bool = False
    """Use the kernels in `native`, and fuse what can be."""
    winograd: bool = False
    trimmed: bool = False
    """Sort padded sequences by length, and leave out the padding that a slice has in common."""
    compiled: bool = False
    cuda_graph: bool = False

    def __str__(self) -> str:
        if self == Plan():
            return "reference"
        traits = {
            "traced" if self.traced else "eager": True,
            "standing weights": self.standing and not self.traced,
            f"{self.points} points a call": self.points > 1,
            f"{self.samples} samples a call": self.samples,
            "channels-last": self.channels_last,
            "linear caching": self.linear,
            "oneDNN": self.onednn,
            "own kernels": self.native,
            "Winograd": self.winograd,
            "padding trimmed": self.trimmed,
            "compiled": self.compiled,
            "CUDA graph": self.cuda_graph,
        }
        return ", ".join(trait for trait, present in traits.items() if present)

    @property
    def joined_samples(self) -> int | None:
        """Sequences are sorted among those of several slices."""
        return self.samples and self.samples * (_SLICES_SORTED if self.trimmed else 1)

    def halved(self, batch_size: int) -> "Plan | None":
        """A plan that needs less memory, if there is one."""
        if self.points > 1:
            return replace(self, points=self.points // 2)
        if (samples := self.samples or batch_size) > 1:
            return replace(self, samples=samples // 2)
        return Plan(samples=1) if self.traced or self.standing else None


@dataclass(frozen=True)
class Choice:
    plan: Plan
    reason: str
    seconds_per_point: float
    """An estimate, from part of the data."""
