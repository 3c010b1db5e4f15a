"""Joins small batches and cuts large ones, for the model. A user's loss sees them as they were."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor

from landscape_service.evaluate.feed import Splits, parts
from landscape_service.evaluate.geometric import graphs_in, joined_inputs
from landscape_service.evaluate.padding import evened
from landscape_service.evaluate.path import Refusal
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.reference import Predictions
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective

_POOLED_ENTRIES = 1 << 15


@dataclass(frozen=True)
class Block:
    """Neighbouring batches. It does not depend on the range that a worker is asked for."""

    split: str
    numbers: range


@dataclass(frozen=True)
class BatchGroup:
    """One batch, or several of one form that go through the model together."""

    split: str
    numbers: range
    targets: list[Any]
    joined_targets: Any
    """If the scores cannot tell the difference, else None."""

    def predictions(self, outputs: Any, wanted: range) -> Iterator[tuple[str, Any, Any]]:
        numbers = self.numbers
        if len(numbers) == 1:
            yield self.split, outputs, self.targets[0]
        elif self.joined_targets is not None and self.lies_in(wanted):
            yield self.split, outputs, self.joined_targets
        else:
            leaves, build = tree.flatten(outputs)
            shares = zip(*(_divided(leaf, len(numbers)) for leaf in leaves), strict=True)
            for number, share, targets in zip(numbers, shares, self.targets, strict=True):
                if number in wanted:
                    yield self.split, build(share), targets

    def targets_of(self, slices: Sequence[Any]) -> Sequence[Tensor]:
        """For each slice of the inputs, or none unless the scores add up over them."""
        rows, targets = list(map(tree.rows, slices)), self.joined_targets
        return targets.split(rows) if targets is not None and len(targets) == sum(rows) else ()

    def lies_in(self, wanted: range) -> bool:
        return self.numbers[0] in wanted and self.numbers[-1] in wanted

    def meets(self, wanted: range) -> bool:
        return self.numbers.start < wanted.stop and wanted.start < self.numbers.stop


def _divided(output: Tensor, count: int) -> Sequence[Tensor]:
    if not output.ndim or len(output) % count:
        raise Refusal("its outputs do not have a row for each sample")
    return output.chunk(count)


def blocks(
    splits: Splits, span: range | None, samples: int | None
) -> Iterator[tuple[Block, range]]:
    """Those that meet `span`, each with its split's batches that lie in `span`."""
    for split, wanted in parts(splits, span):
        batches = splits[split]
        size = max(1, (samples or 0) // max(tree.rows(batches[0]), 1))
        for start in range(wanted.start // size * size, wanted.stop, size) if wanted else ():
            yield Block(split, range(start, min(start + size, len(batches)))), wanted


def groups(
    splits: Splits, block: Block, objective: Objective, plan: Plan | None = None
) -> Iterator[tuple[BatchGroup, Any]]:
    """Each with its inputs. Without a `plan`, only batches of one size are joined."""
    start, batches = block.numbers.start, [splits[block.split][n] for n in block.numbers]
    batches = evened(objective, batches) if plan and plan.trimmed else batches
    form = _form if plan else tree.form
    for _, run in groupby(batches, form if len(batches) > 1 else id):
        alike = list(run)
        for members in [alike] if _can_be_joined(alike) else [[batch] for batch in alike]:
            inputs, targets = zip(*members, strict=True)
            together = tree.joined(targets) if _is_additive(objective, members) else None
            numbers = range(start, start := start + len(members))
            yield BatchGroup(block.split, numbers, list(targets), together), joined_inputs(inputs)


def _form(batch: Batch) -> Hashable:
    """Graphs of any sizes can be joined."""
    return tree.form(batch if graphs_in(batch.inputs) is None else batch.targets)


def _can_be_joined(batches: Sequence[Batch]) -> bool:
    if graphs_in(batches[0].inputs) is not None:
        return True
    lengths = {tensor.shape[:1] for tensor in tree.tensors(batches[0].inputs)}
    return len(lengths) == 1 and lengths != {()}


def _is_additive(objective: Objective, batches: Sequence[Batch]) -> bool:
    """Torch's own losses give the same total for joined batches."""
    targets = batches[0].targets
    return objective.has_only_torch_losses and isinstance(targets, Tensor) and targets.ndim > 0


def pooled(objective: Objective, predictions: Predictions) -> Predictions:
    """Scoring small outputs costs more in calls than in arithmetic, so they are scored together."""
    if not objective.has_only_torch_losses:
        yield from predictions
        return
    pool: list[tuple[Tensor, Tensor]] = []
    kind: Any = None
    size = 0
    for split, outputs, targets in predictions:
        is_small = all(isinstance(t, Tensor) and t.ndim for t in (outputs, targets))
        is_small = is_small and outputs.numel() < _POOLED_ENTRIES
        own = (split, outputs.shape[1:], targets.shape[1:]) if is_small else None
        if pool and (own != kind or size >= _POOLED_ENTRIES):
            yield kind[0], *tree.joined(pool)
            pool, size = [], 0
        if kind := own:
            pool.append((outputs, targets))
            size += outputs.numel()
        else:
            yield split, outputs, targets
    if pool:
        yield kind[0], *tree.joined(pool)
