"""Joins small batches and cuts large ones, for the model. A user's loss sees them as they were."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor

from landscape_service.evaluate.feed import Splits, is_streamed, parts, prefetched
from landscape_service.evaluate.geometric import graphs_in, joined_inputs
from landscape_service.evaluate.padding import Join, evened, slices
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.reference import Prediction, Predictions
from landscape_service.evaluate.replica import Replica
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective

_POOLED_ENTRIES = 1 << 15


@dataclass(frozen=True)
class BatchGroup:
    """One batch, or several of one form, as the slices that go through the model."""

    split: str
    numbers: range
    slices: list[Any]
    join: Join
    targets: list[Any]
    joined_targets: Tensor | None
    """Only if the scores add up over samples."""
    sliced_targets: Sequence[Tensor]
    """Only if, besides, each slice can be scored by itself while it is in the cache."""

    def predictions(self, forward: Callable[[Any], Any], wanted: range) -> Predictions:
        """Runs `forward` on each slice, for those of its batches that are `wanted`."""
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
    """The data in groups. Each is prepared when first needed, and kept while there is room."""

    def __init__(
        self,
        replica: Replica,
        splits: Splits,
        plan: Plan,
        budget: float = math.inf,
        prepare: Callable[[Any], Any] | None = None,
    ) -> None:
        """`prepare` turns a slice's inputs into what is kept of them."""
        self._objective, self._splits, self._plan = replica.objective, splits, plan
        self._budget, self._prepare = budget, prepare
        self._kept: dict[tuple[str, range], list[BatchGroup]] = {}
        self._rows = {name: tree.rows(batches[0]) for name, batches in splits.items()}

    def within(self, span: range | None) -> Iterator[tuple[BatchGroup, range]]:
        """The groups that meet `span`, each with the batches of its split that lie in `span`."""
        for split, wanted in parts(self._splits, span):
            count = len(self._splits[split])
            blocks = _blocks(count, self._rows[split], self._plan.joined_samples, wanted)
            ready = (self._groups(split, block) for block in blocks)
            is_sent = is_streamed(self._splits[split]) and not self._prepare
            for groups in prefetched(ready) if is_sent else ready:
                for group in groups:
                    if group.numbers.start < wanted.stop and wanted.start < group.numbers.stop:
                        yield group, wanted

    def _groups(self, split: str, block: range) -> list[BatchGroup]:
        if (split, block) in self._kept:
            return self._kept[split, block]
        batches = [self._splits[split][number] for number in block]
        batches = evened(self._objective, batches) if self._plan.trimmed else batches
        groups, start = [], block.start
        for members in _joinable(batches, _form):
            groups.append(self._group(split, range(start, start + len(members)), members))
            start += len(members)
        if (size := tree.byte_count(batches)) <= self._budget:
            self._kept[split, block] = groups
            self._budget -= size
        return groups

    def _group(self, split: str, numbers: range, members: list[Batch]) -> BatchGroup:
        inputs, targets = zip(*members, strict=True)
        adds_up = self._objective.has_only_torch_losses and isinstance(targets[0], Tensor)
        together = tree.joined(targets) if adds_up and targets[0].ndim else None
        pieces, join = slices(self._objective, joined_inputs(inputs), together, self._plan)
        rows, by_slice = list(map(tree.rows, pieces)), ()
        if together is not None and len(together) == sum(rows) and not self._plan.trimmed:
            by_slice = together.split(rows)
        pieces = list(map(self._prepare, pieces)) if self._prepare else pieces
        return BatchGroup(split, numbers, pieces, join, list(targets), together, by_slice)


def joined_batches(batches: Sequence[Batch], samples: int | None) -> Iterator[tuple[Any, int]]:
    """The inputs of whole batches of one size, joined up to `samples`, with how many they are."""
    count = len(batches)
    for block in _blocks(count, tree.rows(batches[0]), samples, range(count)):
        for members in _joinable([batches[number] for number in block], tree.form):
            yield joined_inputs([batch.inputs for batch in members]), len(members)


def group_starts(splits: Splits, plan: Plan) -> list[range]:
    """For each split, the batches at which a run of joined ones starts, counted through all."""
    found, start = [], 0
    for batches in splits.values():
        step = _batches_joined(tree.rows(batches[0]), plan.joined_samples)
        found.append(range(start, start + len(batches), step))
        start += len(batches)
    return found


def _batches_joined(rows: int, samples: int | None) -> int:
    return max(1, (samples or 0) // max(rows, 1))


def _blocks(count: int, rows: int, samples: int | None, wanted: range) -> list[range]:
    """The runs of batches that meet `wanted`. Their edges do not depend on it."""
    size = _batches_joined(rows, samples)
    starts = range(wanted.start // size * size, wanted.stop, size) if wanted else ()
    return [range(start, min(start + size, count)) for start in starts]


def _joinable(batches: list[Batch], form: Callable[[Batch], Hashable]) -> Iterator[list[Batch]]:
    """Divides batches into runs that can go through the model together."""
    for _, run in groupby(batches, form if len(batches) > 1 else id):
        alike = list(run)
        lengths = {tensor.shape[:1] for tensor in tree.tensors(alike[0].inputs)}
        if graphs_in(alike[0].inputs) is not None or (len(lengths) == 1 and lengths != {()}):
            yield alike
        else:
            yield from ([batch] for batch in alike)


def _form(batch: Batch) -> Hashable:
    """Graphs of any sizes can be joined."""
    return tree.form(batch if graphs_in(batch.inputs) is None else batch.targets)


def _divided(outputs: Any, count: int) -> list[Any]:
    """Each of `count` equal batches' share."""
    if count == 1:
        return [outputs]
    leaves, build = tree.flatten(outputs)
    if any(not leaf.ndim or len(leaf) % count for leaf in leaves):
        raise PathRefused("its outputs do not have a row for each sample")
    return list(map(build, zip(*(leaf.chunk(count) for leaf in leaves), strict=True)))


def pooled(objective: Objective, predictions: Predictions) -> Iterator[Prediction]:
    """Scoring small outputs costs more in calls than in arithmetic, so they are scored together."""
    if not objective.has_only_torch_losses:
        yield from predictions
        return
    pool: list[tuple[Tensor, Tensor]] = []
    kind: Any = None
    size = 0
    for split, outputs, targets, _ in predictions:
        is_small = all(isinstance(t, Tensor) and t.ndim for t in (outputs, targets))
        is_small = is_small and outputs.numel() < _POOLED_ENTRIES
        own = (split, outputs.shape[1:], targets.shape[1:]) if is_small else None
        if pool and (own != kind or size >= _POOLED_ENTRIES):
            yield Prediction(kind[0], *tree.joined(pool))
            pool, size = [], 0
        if kind := own:
            pool.append((outputs, targets))
            size += outputs.numel()
        else:
            yield Prediction(split, outputs, targets)
    if pool:
        yield Prediction(kind[0], *tree.joined(pool))
