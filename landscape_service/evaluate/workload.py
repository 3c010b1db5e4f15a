"""The facts about a job that decide which rungs of the ladder apply, and at what size."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from landscape_service.evaluate.feed import Splits, sample_count
from landscape_service.evaluate.model_profile import ModelProfile
from landscape_service.evaluate.output_layer import OutputLayer
from landscape_service.evaluate.plan import Plan
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective

# For a call's largest activation. A CPU's was tuned to its cache on the everyday benchmark, and a
# GPU's is assumed to fill it.
_WORKING_BYTES = {"cpu": 1 << 23, "cuda": 1 << 28}
_BATCHES_SAMPLED = 1024


def power_of_two(limit: float) -> int:
    """The largest that is within `limit`, and at least one."""
    return 1 << math.floor(math.log2(max(limit, 1)))


@dataclass(frozen=True)
class DataSize:
    """How much data there is. With very many batches it is estimated from some."""

    samples: int
    batch_size: int
    forms: float
    """How many shapes of input there are."""
    input_bytes: float

    @classmethod
    def of(cls, objective: Objective, splits: Mapping[str, Sequence[Any]]) -> "DataSize":
        firsts: list[Batch] = []
        samples = size = forms = 0.0
        for name, batches in splits.items():
            numbers = range(0, len(batches), math.ceil(len(batches) / _BATCHES_SAMPLED))
            seen = [objective.inferred.formats[name](batches[number]) for number in numbers]
            stands_for = len(batches) / len(seen)
            firsts.append(seen[0])
            samples += stands_for * sum(map(tree.rows, seen))
            size += stands_for * tree.byte_count([batch.inputs for batch in seen])
            counts = Counter(tree.form(batch.inputs) for batch in seen)
            # A form that was seen only once stands for others that were not seen.
            forms += sum(stands_for if count == 1 else 1 for count in counts.values())
        return cls(round(samples), max(map(tree.rows, firsts)), forms, size)

    def share_of(self, data: Splits) -> float:
        """How much of the work these batches are. A long sequence counts for more."""
        if not self.input_bytes:
            return sample_count(data) / self.samples
        inputs = [batch.inputs for batches in data.values() for batch in batches]
        return max(tree.byte_count(inputs), 1) / self.input_bytes


@dataclass(frozen=True)
class Workload:
    objective: Objective
    profile: ModelProfile
    output_layer: OutputLayer | None
    """That of a language model, if it can be computed apart."""
    moving: Collection[str]
    device: str
    points: int
    size: DataSize
    padding_share: float
    has_graphs: bool
    weight_bytes: int
    """Of the weights that move."""
    is_large: bool
    """Whether those are formed block by block."""
    cache_bytes: float
    """The memory that cached values may take."""

    @property
    def is_on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def share_that_moves(self) -> float:
        """Of the model's weights."""
        sizes = {name: each.numel() for name, each in self.objective.model.named_parameters()}
        return sum(sizes.get(name, 0) for name in self.moving) / sum(sizes.values())

    @property
    def is_repeatable(self) -> bool:
        """Whether a batch's outputs depend on nothing but the batch and the weights."""
        return not (self.objective.inferred.random or self.objective.state == "carry")

    @property
    def may_regroup(self) -> bool:
        return self.is_repeatable and self.profile.is_by_sample

    def slice_size(self, plan: Plan) -> int:
        """Samples for one call. Each reads all the weights, so large weights call for more."""
        layer = self.output_layer if plan.labelled_only else None
        each = self.profile.bytes_per_sample(layer.classes if layer else None)
        room = min(max(_WORKING_BYTES[self.device], self.weight_bytes), self.cache_bytes / 4)
        return power_of_two(min(room / each, 2 * self.size.samples - 1))

    @property
    def points_that_fit(self) -> float:
        """How many points' weights and activations, on all the data, fit into one call."""
        each = self.weight_bytes + self.size.samples * self.profile.bytes_per_sample()
        return _WORKING_BYTES[self.device] / 4 / each

    @property
    def products_fit(self) -> bool:
        """Whether there is room to cache a layer's outputs for the origin and two directions."""
        return 4 * self.size.samples * self.profile.bytes_per_sample() < self.cache_bytes
