"""The facts about a job that decide which rungs of the ladder apply, and at what size."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from landscape_service.evaluate.feed import Splits, UserSplits, sample_count
from landscape_service.evaluate.model_profile import ModelProfile
from landscape_service.evaluate.output_layer import OutputLayer
from landscape_service.evaluate.plan import Plan
from landscape_service.objective import tree
from landscape_service.objective.objective import Objective

# The size to aim at for a call's largest activation. A CPU's was tuned to its cache on the everyday
# benchmark, and a GPU's is assumed to fill it.
_WORKING_BYTES = {"cpu": 1 << 23, "cuda": 1 << 28}
_BATCHES_SAMPLED = 1024  # Of one split. The size of a longer one is estimated.


def power_of_two(limit: float) -> int:
    """The largest power of two that is within `limit`, and at least one."""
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
    def of(cls, objective: Objective, splits: UserSplits) -> "DataSize":
        """Measures each split on evenly spaced batches."""
        first_sizes = []
        samples = input_bytes = forms = 0.0
        for name, batches in splits.items():
            divide = objective.inferred.formats[name]
            step = math.ceil(len(batches) / _BATCHES_SAMPLED)
            seen = [divide(batches[number]) for number in range(0, len(batches), step)]
            stands_for = len(batches) / len(seen)
            first_sizes.append(tree.rows(seen[0]))
            samples += stands_for * sum(map(tree.rows, seen))
            input_bytes += stands_for * tree.byte_count([batch.inputs for batch in seen])
            counts = Counter(tree.form(batch.inputs) for batch in seen)
            # A form that was seen only once stands for others that were not seen.
            forms += sum(stands_for if count == 1 else 1 for count in counts.values())
        return cls(round(samples), max(first_sizes), forms, input_bytes)

    def share_of(self, data: Splits) -> float:
        """How much of the work these batches are. A long sequence counts for more."""
        if not self.input_bytes:
            return sample_count(data) / self.samples
        inputs = [batch.inputs for batches in data.values() for batch in batches]
        return max(tree.byte_count(inputs), 1) / self.input_bytes


@dataclass(frozen=True)
class Workload:
    """What the ladder knows about one run: its model, its data, its device and its length."""

    objective: Objective
    profile: ModelProfile
    output_layer: OutputLayer | None
    """A language model's output layer, if it can be computed apart."""
    moving: Collection[str]
    """The names of the tensors that move."""
    device: str
    points: int
    size: DataSize
    padding_share: float
    """The share of the first batch's positions that trimming could leave out."""
    has_graphs: bool
    weight_bytes: int
    """The size of the weights that move."""
    is_large: bool
    """Whether those weights are formed block by block."""
    cache_bytes: float
    """The memory that cached values may take."""

    @property
    def is_on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def share_that_moves(self) -> float:
        """The share of the model's parameters that move, counted by entries."""
        parameters = self.objective.model.named_parameters()
        sizes = {name: parameter.numel() for name, parameter in parameters}
        return sum(sizes.get(name, 0) for name in self.moving) / sum(sizes.values())

    @property
    def is_repeatable(self) -> bool:
        """Whether a batch's outputs depend on nothing but the batch and the weights."""
        return not (self.objective.inferred.random or self.objective.state == "carry")

    @property
    def may_regroup(self) -> bool:
        """Whether batches may be joined or cut for the model."""
        return self.is_repeatable and self.profile.is_by_sample

    def slice_size(self, plan: Plan) -> int:
        """The number of samples for one call of the model."""
        layer = self.output_layer if plan.labelled_only else None
        sample_bytes = self.profile.bytes_per_sample(layer.classes if layer else None)
        # Each call reads all the weights, so large weights call for more samples.
        wanted_bytes = max(_WORKING_BYTES[self.device], self.weight_bytes)
        room = min(wanted_bytes, self.cache_bytes / 4)
        # The second limit gives the least power of two that holds all the data.
        return power_of_two(min(room / sample_bytes, 2 * self.size.samples - 1))

    @property
    def points_that_fit(self) -> float:
        """How many points' weights and activations, on all the data, fit into one call."""
        point_bytes = self.weight_bytes + self.size.samples * self.profile.bytes_per_sample()
        return _WORKING_BYTES[self.device] / 4 / point_bytes

    @property
    def products_fit(self) -> bool:
        """Whether there is room to cache a layer's outputs for the origin and two directions."""
        return 4 * self.size.samples * self.profile.bytes_per_sample() < self.cache_bytes
