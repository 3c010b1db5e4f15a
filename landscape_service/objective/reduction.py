"""Finds out how a user's metric combines over batches, by trying it on batches and their parts."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError
from landscape_service.objective import tree
from landscape_service.objective.batch_format import TARGET_KEYS, entry
from landscape_service.objective.objective import Batch, Count, Reduction

_IGNORED = -100
_MOST_BATCHES = 6
_TOLERANCE = 2e-5


def _labels(targets: Any) -> list[Tensor]:
    """The tensors whose entries a mean might be over: the targets, or those in a whole batch."""
    named = [found for key in TARGET_KEYS if isinstance(found := entry(targets, key), Tensor)]
    tensors = tree.tensors(targets)
    return named[:1] or (tensors[-1:] if len(tensors) <= 2 else tensors)


def _unpadded(which: int, shifted: bool, targets: Any) -> Tensor:
    labels = _labels(targets)[which]
    return ((labels[:, 1:] if shifted else labels) != _IGNORED).sum()


@dataclass(frozen=True)
class _Part:
    values: Mapping[str, float]
    targets: Any


Evidence = list[tuple[_Part, list[_Part]]]


def infer_reductions(
    model: nn.Module,
    place: Callable[[Batch], Batch],
    forward: Callable[[Any], Any],
    score: Callable[[Any, Any], Mapping[str, Tensor]],
    names: Sequence[str],
    splits: Sequence[Sequence[Batch]],
) -> dict[str, Reduction]:
    """For each name, "sum" or the count that its mean is over."""
    batches = [batch for split in splits if len(split) > 1 for batch in split]
    counts = _counts(batches)
    evidence: Evidence = []
    # A trained model's parts can all score alike, which any rule would explain.
    for noise in (0.1, 1.0, 0.0):
        with disturbed(model, noise):
            for whole in _informative_batches(batches, counts):
                with suppress(Exception):
                    evidence += _experiments(forward, score, place(whole))
        if all(any(_varies(parts, name) for _, parts in evidence) for name in names):
            break
    return {name: _only_reduction(name, evidence, counts) for name in names}


def _counts(batches: Sequence[Batch]) -> dict[Count, Tensor]:
    """The counts that apply to this data, each with its value for every batch."""
    found: dict[Count, Tensor] = {}
    options = itertools.product(range(len(_labels(batches[0].targets))), (False, True))
    candidates: list[Count] = [tree.rows, *(partial(_unpadded, *option) for option in options)]
    for count in candidates:
        with suppress(IndexError):
            found[count] = torch.tensor(
                [float(count(b.targets)) for b in batches], device="cpu"
            ).double()
    return found


def _informative_batches(
    batches: Sequence[Batch], counts: Mapping[Count, Tensor]
) -> Iterator[Batch]:
    """Batches from all over the data, the one with the fewest labels for its size, then a mix."""
    spread = (
        torch.linspace(0, len(batches) - 1, min(len(batches), _MOST_BATCHES), device="cpu")
        .round()
        .long()
    )
    sparsest = ([*counts.values()][:2][-1] / counts[tree.rows]).argmin()
    for index in dict.fromkeys([*spread.tolist(), int(sparsest)]):
        batch = batches[index]
        if tree.rows(batch) < 3:
            with suppress(RuntimeError):  # Shapes that differ cannot be joined.
                batch = tree.joined(batches[max(index - 2, 0) :][:5])
        if tree.rows(batch) > 1:
            yield batch
    # In sorted data, a batch's samples may all weigh the same while those of two batches do not.
    with suppress(RuntimeError):
        yield tree.joined([tree.sliced(batches[index], 0, 2) for index in spread.tolist()])


def _experiments(forward: Callable[[Any], Any], score: Any, batch: Batch) -> Evidence:
    rows, outputs = tree.rows(batch), forward(batch.inputs)
    by_sample = all(tensor.shape[:1] == (rows,) for tensor in tree.tensors(outputs))

    def part(start: int, stop: int) -> _Part:
        inputs, targets = tree.sliced(batch, start, stop)
        found = tree.sliced(outputs, start, stop) if by_sample else forward(inputs)
        return _Part({name: float(value) for name, value in score(found, targets).items()}, targets)

    # In a large batch, the parts of even a root mean square are too alike to tell.
    return [
        (part(0, size), [part(0, cut := max(size // 3, 1)), part(cut, size)])
        for size in {rows, min(rows, 7)}
    ]


def _varies(parts: list[_Part], name: str) -> bool:
    first, second = (part.values[name] for part in parts)
    return math.isfinite(first + second) and not math.isclose(first, second, rel_tol=0.03)


def _explains(rule: Reduction, name: str, whole: _Part, parts: list[_Part]) -> bool:
    weights = [float(rule(part.targets)) if callable(rule) else 1.0 for part in parts]
    total = sum(weights) if callable(rule) else 1.0
    terms = [w / total * p.values[name] for w, p in zip(weights, parts, strict=True) if w]
    return abs(sum(terms) - whole.values[name]) <= _TOLERANCE * sum(map(abs, terms))


def _only_reduction(name: str, evidence: Evidence, counts: Mapping[Count, Tensor]) -> Reduction:
    usable = [(whole, parts) for whole, parts in evidence if math.isfinite(whole.values[name])]
    candidates: list[Reduction] = [*counts, "sum"]
    rules = [r for r in candidates if all(_explains(r, name, *case) for case in usable)]
    # Counts in proportion to each other give the same mean.
    shares = [counts[r] / counts[r].sum() if callable(r) else None for r in rules]
    if usable and rules and all(_alike(shares[0], other) for other in shares):
        return rules[0]
    finding = "is neither a sum nor a mean over samples or labels"
    if rules:
        finding = "could combine in more than one way"
    raise JobError(
        f"'{name}' {finding}, so its value over several batches is not defined. Say "
        'combine = "mean" (each batch weighted by len(targets)), "sum" or "whole" (once, on all '
        'outputs), or return a dict whose "weight" is the number of items that it averages.'
    )


def _alike(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.allclose(first, second, rtol=1e-9, atol=0)


@contextmanager
def disturbed(model: nn.Module, noise: float) -> Iterator[None]:
    saved = [(p, p.data) for p in model.parameters() if p.is_floating_point()]
    generator = torch.Generator().manual_seed(0)
    try:
        for parameter, data in saved:
            scale = noise * (float(data.abs().mean()) or 1.0)
            parameter.data = (
                torch.randn(data.shape, generator=generator, device="cpu")
                .to(data)
                .mul_(scale)
                .add_(data)
            )
        yield
    finally:
        for parameter, data in saved:
            parameter.data = data
