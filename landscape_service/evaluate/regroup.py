"""Joins small batches and cuts large ones, for the model. A user's loss sees them as they were."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from landscape_service.core.aliases import ModelInputs, Outputs, Targets
from landscape_service.evaluate.feed import ByteBudget, Splits, is_streamed, parts, prefetched
from landscape_service.evaluate.geometric import graphs_in, joined_inputs
from landscape_service.evaluate.padding import Join, evened, slices
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.reference import Prediction, Predictions
from landscape_service.evaluate.replica import Replica
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective

_POOLED_ENTRIES = 1 << 15  # Smaller outputs are scored together, until they have this many.


@dataclass(frozen=True)
class BatchGroup:
    """One batch, or several of one form, as the slices that go through the model."""

    split: str
    numbers: range
    slices: list[ModelInputs]
    """The inputs of each call, or what `prepare` made of them."""
    join: Join
    targets: list[Targets]
    """The targets of each batch."""
    joined_targets: Tensor | None
    """The targets of the whole group, if the scores add up over samples."""
    sliced_targets: Sequence[Tensor]
    """The targets of each slice, if it can also be scored by itself while it is in the cache."""

    def predictions(self, forward: Callable[[ModelInputs], Outputs], wanted: range) -> Predictions:
        """Runs `forward` on each slice, and yields predictions for the batches in `wanted`."""
        is_all_wanted = self.numbers[0] in wanted and self.numbers[-1] in wanted
        if is_all_wanted and self.sliced_targets:
            for piece, targets in zip(self.slices, self.sliced_targets, strict=True):
                yield Prediction(self.split, forward(piece), targets)
            return
        outputs = self.join([forward(piece) for piece in self.slices])
        if is_all_wanted and self.joined_targets is not None:
            yield Prediction(self.split, outputs, self.joined_targets)
            return
        shares = _divided(outputs, len(self.numbers))
        for number, share, targets in zip(self.numbers, shares, self.targets, strict=True):
            if number in wanted:
                yield Prediction(self.split, share, targets)


class Regrouped:
    """The data in groups. Each is prepared when first needed, and kept while there is room.

    A block is a run of batches with about the plan's number of samples. It makes one group,
    or several if its batches differ in form.
    """

    def __init__(
        self,
        replica: Replica,
        splits: Splits,
        plan: Plan,
        budget: float = math.inf,
        prepare: Callable[[ModelInputs], object] | None = None,
    ) -> None:
        """`budget` is in bytes. `prepare` turns a slice's inputs into what is kept of them."""
        self._objective = replica.objective
        self._splits = splits
        self._plan = plan
        self._budget = ByteBudget(budget)
        self._prepare = prepare
        self._kept: dict[tuple[str, range], list[BatchGroup]] = {}
        self._batch_sizes = {name: tree.rows(batches[0]) for name, batches in splits.items()}

    def within(self, span: range | None) -> Iterator[tuple[BatchGroup, range]]:
        """The groups that meet `span`, each with the batches of its split that lie in `span`."""
        for split, wanted in parts(self._splits, span):
            count = len(self._splits[split])
            blocks = _blocks(count, self._batch_sizes[split], self._plan.joined_samples, wanted)
            groups_by_block: Iterator[list[BatchGroup]]
            groups_by_block = (self._groups(split, block) for block in blocks)
            if is_streamed(self._splits[split]) and not self._prepare:
                groups_by_block = prefetched(groups_by_block)
            for groups in groups_by_block:
                for group in groups:
                    if group.numbers.start < wanted.stop and wanted.start < group.numbers.stop:
                        yield group, wanted

    def _groups(self, split: str, block: range) -> list[BatchGroup]:
        """The groups that one block of batches makes."""
        if (split, block) in self._kept:
            return self._kept[split, block]
        batches = [self._splits[split][number] for number in block]
        if self._plan.trimmed:
            batches = evened(self._objective, batches)
        groups = []
        start = block.start
        for members in _joinable(batches, _form):
            groups.append(self._group(split, range(start, start + len(members)), members))
            start += len(members)
        if self._budget.take(tree.byte_count(batches)):
            self._kept[split, block] = groups
        return groups

    def _group(self, split: str, numbers: range, members: list[Batch]) -> BatchGroup:
        """Joins batches of one form, and cuts them into slices."""
        inputs = [batch.inputs for batch in members]
        targets = [batch.targets for batch in members]
        joined_targets = None
        if self._objective.has_only_torch_losses and _has_rows(targets[0]):
            joined_targets = tree.joined(targets)
        pieces, join = slices(self._objective, joined_inputs(inputs), joined_targets, self._plan)
        sizes = list(map(tree.rows, pieces))
        sliced_targets: Sequence[Tensor] = ()
        is_in_order = not self._plan.trimmed
        if is_in_order and joined_targets is not None and len(joined_targets) == sum(sizes):
            sliced_targets = joined_targets.split(sizes)
        if self._prepare:
            pieces = list(map(self._prepare, pieces))
        return BatchGroup(split, numbers, pieces, join, targets, joined_targets, sliced_targets)


def joined_batches(
    batches: Sequence[Batch], samples: int | None
) -> Iterator[tuple[ModelInputs, int]]:
    """Joins whole batches of one size up to `samples`. Yields their inputs, and their number."""
    count = len(batches)
    for block in _blocks(count, tree.rows(batches[0]), samples, range(count)):
        for members in _joinable([batches[number] for number in block], tree.form):
            yield joined_inputs([batch.inputs for batch in members]), len(members)


def group_starts(splits: Splits, plan: Plan) -> list[range]:
    """For each split, the batches at which a block starts, counted through all the splits."""
    starts = []
    offset = 0
    for batches in splits.values():
        step = _batches_per_block(tree.rows(batches[0]), plan.joined_samples)
        starts.append(range(offset, offset + len(batches), step))
        offset += len(batches)
    return starts


def _batches_per_block(batch_size: int, samples: int | None) -> int:
    if not samples:
        return 1
    return max(1, samples // max(batch_size, 1))


def _blocks(count: int, batch_size: int, samples: int | None, wanted: range) -> list[range]:
    """The blocks of `count` batches that meet `wanted`. Their edges do not depend on it."""
    if not wanted:
        return []
    size = _batches_per_block(batch_size, samples)
    first = wanted.start // size * size
    return [range(start, min(start + size, count)) for start in range(first, wanted.stop, size)]


def _joinable(batches: list[Batch], form: Callable[[Batch], Hashable]) -> Iterator[list[Batch]]:
    """Divides batches into runs that can go through the model together."""
    if len(batches) == 1:
        yield batches
        return
    for _, run in groupby(batches, form):
        alike = list(run)
        if _can_be_joined(alike[0].inputs):
            yield alike
        else:
            yield from ([batch] for batch in alike)


def _can_be_joined(inputs: ModelInputs) -> bool:
    """Whether these are graphs, or tensors that all have the same number of rows."""
    if graphs_in(inputs) is not None:
        return True
    lengths = {tensor.shape[:1] for tensor in tree.tensors(inputs)}
    return len(lengths) == 1 and lengths != {()}


def _form(batch: Batch) -> Hashable:
    """What batches must have in common to be joined. Graphs may be of any sizes."""
    return tree.form(batch if graphs_in(batch.inputs) is None else batch.targets)


def _has_rows(value: object) -> bool:
    """Whether it is a tensor, and not a scalar."""
    return isinstance(value, Tensor) and value.ndim > 0


def _divided(outputs: Outputs, count: int) -> list[Outputs]:
    """Divides the outputs of `count` equal batches into those of each."""
    if count == 1:
        return [outputs]
    leaves, rebuild = tree.flatten(outputs)
    if any(leaf.ndim == 0 or len(leaf) % count != 0 for leaf in leaves):
        raise PathRefused("its outputs do not have a row for each sample")
    chunks_by_leaf = [leaf.chunk(count) for leaf in leaves]
    return [rebuild(chunks) for chunks in zip(*chunks_by_leaf, strict=True)]


def pooled(objective: Objective, predictions: Predictions) -> Iterator[Prediction]:
    """Joins runs of small predictions, whose scoring costs more in calls than in arithmetic."""
    if not objective.has_only_torch_losses:
        yield from predictions
        return
    pool: list[tuple[Tensor, Tensor]] = []
    pool_split = ""
    pool_kind: Hashable = None
    pool_entries = 0
    for split, outputs, targets, _ in predictions:
        is_small = _has_rows(outputs) and _has_rows(targets) and outputs.numel() < _POOLED_ENTRIES
        kind = (split, outputs.shape[1:], targets.shape[1:]) if is_small else None
        if pool and (kind != pool_kind or pool_entries >= _POOLED_ENTRIES):
            yield Prediction(pool_split, *tree.joined(pool))
            pool = []
            pool_entries = 0
        if is_small:
            pool.append((outputs, targets))
            pool_split = split
            pool_kind = kind
            pool_entries += outputs.numel()
        else:
            yield Prediction(split, outputs, targets)
    if pool:
        yield Prediction(pool_split, *tree.joined(pool))
