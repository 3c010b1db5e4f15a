"""Finds out how a user's metric combines over batches, by trying it on batches and their parts."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.objective import tree
from landscape_service.objective.batch_format import TARGET_KEYS, at, entry
from landscape_service.objective.objective import Batch, Count, Reduction
from landscape_service.objective.samples import Samples, joined, some, some_of
from landscape_service.objective.scores import repeats
from landscape_service.objective.seeding import seeded

_IGNORED = -100
_MOST_BATCHES = 6
_ENOUGH_SAMPLES = 256  # Of a batch, unless they leave a doubt.
_MOST_DISTURBED = 1 << 24  # Weights.
_TOLERANCE = 2e-5
# In half precision, a GPU rounds part of a batch otherwise than the whole.
_HALF_TOLERANCES = _TOLERANCE, 2e-4, 2e-3, 2e-2
ADVICE = (
    'Say combine = "mean" (each batch weighted by its samples), "sum" or "whole" (once, on all '
    'outputs), or return a dict whose "weight" is the number of items that it averages.'
)


def _labels(targets: Any) -> list[Tensor]:
    """The tensors whose entries a mean might be over: the targets, or those in a whole batch."""
    named = [found for key in TARGET_KEYS if isinstance(found := entry(targets, key), Tensor)]
    tensors = tree.tensors(targets)
    return named[:1] or (tensors[-1:] if len(tensors) <= 2 else tensors)


@dataclass(frozen=True)
class _Labels:
    which: int
    shifted: bool

    def __call__(self, targets: Any) -> Tensor:
        labels = _labels(targets)[self.which]
        return ((labels[:, 1:] if self.shifted else labels) != _IGNORED).sum()

    def __str__(self) -> str:
        return f"labels other than {_IGNORED}" + ", after the shift" * self.shifted


@dataclass(frozen=True)
class _Part:
    values: Mapping[str, float]
    targets: Any


_Case = tuple[_Part, list[_Part]]
Evidence = list[_Case]


@dataclass(frozen=True)
class ReductionProbe:
    """Scores a batch, and then the two parts that it is cut into."""

    forward: Callable[[Any], Any]
    score: Callable[[Any, Any], Mapping[str, Tensor]]
    samples: Samples

    def _is_by_sample(self, batch: Batch, outputs: Any) -> bool:
        rows = self.samples(batch.targets)
        # A distribution keeps its shape apart from its tensors.
        found = tree.flatten(outputs, Tensor | Distribution)[0]
        return all(isinstance(each, Tensor) and each.shape[:1] == (rows,) for each in found)

    def on(self, batch: Batch, outputs: Any, size: int, cut: int) -> _Case:
        """On the first `size` samples."""
        rows, by_sample = self.samples(batch.targets), self._is_by_sample(batch, outputs)

        def part(start: int, stop: int) -> _Part:
            inputs, targets = some_of(batch, rows, start, stop)
            is_known = by_sample or stop - start == rows
            found = some(outputs, rows, slice(start, stop)) if is_known else self.forward(inputs)
            return _Part({k: float(v) for k, v in self.score(found, targets).items()}, targets)

        return part(0, size), [part(0, cut), part(cut, size)]

    def head(self, batch: Batch, outputs: Any = None) -> tuple[Batch, Any]:
        """Its first two samples, with their outputs if those can be cut too."""
        rows = self.samples(batch.targets)
        is_known = outputs is not None and self._is_by_sample(batch, outputs)
        return some_of(batch, rows, 0, 2), some(outputs, rows, slice(2)) if is_known else None

    def across(self, first: tuple[Batch, Any], second: tuple[Batch, Any]) -> _Case:
        """In sorted data, a batch's samples may all weigh the same while two batches' do not."""
        batch = _joined([first[0], second[0]])
        outputs = self.forward(batch.inputs) if first[1] is None else joined([first[1], second[1]])
        return self.on(batch, outputs, self.samples(batch.targets), self.samples(first[0].targets))


def _joined(batches: Sequence[Batch]) -> Batch:
    targets = joined([batch.targets for batch in batches])
    if batches[0].inputs is batches[0].targets:
        return Batch(targets, targets)
    args = tuple(map(joined, zip(*(batch.inputs[0] for batch in batches), strict=True)))
    return Batch((args, joined([batch.inputs[1] for batch in batches])), targets)


def infer_reductions(
    model: nn.Module,
    is_half: bool,
    probe: ReductionProbe,
    names: Sequence[str],
    batches: Sequence[Batch],
    on_device: Callable[[int], Batch],
) -> dict[str, Reduction]:
    """For each name, "sum" or the count that its mean is over. `verify_reductions` must follow."""
    counts = _counts(batches, probe.samples)
    tolerances = _HALF_TOLERANCES if is_half else (_TOLERANCE,)

    def from_samples(most: float) -> dict[str, Reduction]:
        evidence: Evidence = []
        # A trained model's parts can all score alike, which any reduction would explain.
        for noise in (0.1, 1.0, 0.0):
            with disturbed(model, noise):
                for batch in _informative_batches(on_device, counts, probe):
                    with suppress(Exception):
                        evidence += _evidence(probe, batch, most)
            if all(any(_varies(parts, name) for _, parts in evidence) for name in names):
                break
        return {name: _only_reduction(name, evidence, counts, tolerances) for name in names}

    if counts[probe.samples].max() > 2 * _ENOUGH_SAMPLES:
        with suppress(JobError):
            return from_samples(_ENOUGH_SAMPLES)
    return from_samples(math.inf)


def _evidence(probe: ReductionProbe, batch: Batch, most: float) -> Iterator[_Case]:
    if (rows := probe.samples(batch.targets)) > most:
        batch, rows = some_of(batch, rows, 0, int(most)), int(most)
    outputs = probe.forward(batch.inputs)
    # In a large batch, the parts of even a root mean square are too alike to tell.
    for size in {rows, min(rows, 7)} - {1}:
        yield probe.on(batch, outputs, size, max(size // 3, 1))


def verify_reductions(
    probe: ReductionProbe,
    reductions: Mapping[str, Reduction],
    batch: Batch,
    outputs: Any,
    before: tuple[Batch, Any] | None,
    tolerance: float,
    where: str,
) -> None:
    """On one batch, and together with the head of the one `before`."""
    evidence: Evidence = []
    with suppress(Exception):  # Not every batch can be cut, or joined to another.
        if (rows := probe.samples(batch.targets)) > 1:
            evidence.append(probe.on(batch, outputs, rows, rows // 2))
        if before:
            evidence.append(probe.across(before, probe.head(batch, outputs)))
    for name, reduction in reductions.items():
        usable = (case for case in evidence if math.isfinite(case[0].values[name]))
        if not all(
            _explains(reduction, name, *case, tolerance, tolerance / 1000) for case in usable
        ):
            raise JobError(
                f"'{name}' is {describe(reduction)} in the batches that were tried first, but not "
                f"in {where}, so its value over several batches is not defined. {ADVICE}"
            )


def require_joinable(
    score: Callable[[Any, Any], Mapping[str, Tensor]], batches: Sequence[tuple[Any, Any]]
) -> None:
    """Of a number for each batch, such as an auxiliary loss, joining keeps one. Does it matter?"""
    values = []
    for index in {0, len(batches) // 2, len(batches) - 1} if len(batches) > 1 else ():
        with seeded():
            values.append(score(*(joined(side, index) for side in zip(*batches, strict=True))))
    for name in values[0] if values else ():
        if not all(repeats(values[0][name], other[name]) for other in values):
            raise JobError(
                f"'{name}' is to be computed on the whole split, but it reads an output or target "
                "that is one number for each batch, and those cannot be joined. Give it a number "
                'for each sample, use one batch, or say combine = "mean".'
            )


def describe(reduction: Reduction) -> str:
    if callable(reduction):
        return f"a mean over {reduction}"
    return {
        "sum": "a sum",
        "whole": "computed once on the whole split",
        "weight": "a mean over the items that it counts",
    }[reduction]


def _counts(batches: Sequence[Batch], samples: Samples) -> dict[Count, Floats]:
    """The counts that apply to this data, each with its value for every batch."""
    candidates: list[Count] = [samples]
    # The tensors in a list of samples are not fields of the batch.
    if isinstance(at(batches[0].targets, samples.place), Tensor):
        options = itertools.product(range(len(_labels(batches[0].targets))), (False, True))
        candidates += [_Labels(*option) for option in options]
    found: dict[Count, Floats] = {}
    for count in candidates:
        with suppress(IndexError):
            found[count] = np.array([float(count(batch.targets)) for batch in batches])
    return found


def _informative_batches(
    on_device: Callable[[int], Batch], counts: Mapping[Count, Floats], probe: ReductionProbe
) -> Iterator[Batch]:
    """Batches from all over the data, the one with the fewest labels for its size, then a mix."""
    sizes = counts[probe.samples]
    spread = (
        np.linspace(0, len(sizes) - 1, min(len(sizes), _MOST_BATCHES)).round().astype(int).tolist()
    )
    sparsest = int(([*counts.values()][:2][-1] / np.maximum(sizes, 1)).argmin())
    for index in dict.fromkeys([*spread, sparsest]):
        batch = on_device(index)
        if sizes[index] < 3:
            with suppress(Exception):  # Shapes that differ cannot be joined.
                batch = _joined(list(map(on_device, range(len(sizes))[max(index - 2, 0) :][:5])))
        yield batch
    with suppress(Exception):
        yield _joined([probe.head(on_device(index))[0] for index in spread])


def _varies(parts: list[_Part], name: str) -> bool:
    first, second = (part.values[name] for part in parts)
    return math.isfinite(first + second) and not math.isclose(first, second, rel_tol=0.03)


def _explains(
    reduction: Reduction,
    name: str,
    whole: _Part,
    parts: list[_Part],
    tolerance: float,
    slack: float = 0.0,
) -> bool:
    weights = [float(reduction(part.targets)) if callable(reduction) else 1.0 for part in parts]
    total = sum(weights) if callable(reduction) else 1.0
    terms = [w / total * p.values[name] for w, p in zip(weights, parts, strict=True) if w]
    return abs(sum(terms) - whole.values[name]) <= tolerance * sum(map(abs, terms)) + slack


def _only_reduction(
    name: str, evidence: Evidence, counts: Mapping[Count, Floats], tolerances: Sequence[float]
) -> Reduction:
    """The one that explains the evidence, at the tightest tolerance at which any does."""
    usable = [(whole, parts) for whole, parts in evidence if math.isfinite(whole.values[name])]
    candidates: list[Reduction] = [*counts, "sum"]
    for tolerance in tolerances:
        fitting = [r for r in candidates if all(_explains(r, name, *c, tolerance) for c in usable)]
        if fitting:
            break
    # Counts in proportion to each other give the same mean.
    shares = [counts[r] / (counts[r].sum() or 1) if callable(r) else None for r in fitting]
    if usable and fitting and all(_alike(shares[0], other) for other in shares):
        return fitting[0]
    finding = "is neither a sum nor a mean over samples or labels"
    if fitting:
        finding = "could combine in more than one way"
    raise JobError(
        f"'{name}' {finding}, so its value over several batches is not defined. {ADVICE}"
    )


def _alike(first: Floats | None, second: Floats | None) -> bool:
    if first is None or second is None:
        return first is second
    return np.allclose(first, second, rtol=1e-9, atol=0)


@contextmanager
def disturbed(model: nn.Module, noise: float) -> Iterator[None]:
    """Of a large model only the smaller tensors, so that it is not held twice."""
    bound = [(p, p.data) for p in model.parameters() if p.is_floating_point() and p.numel()]
    ordered = sorted((data for _, data in bound), key=Tensor.numel)
    chosen = ordered[: np.searchsorted(np.cumsum([d.numel() for d in ordered]), _MOST_DISTURBED)]
    saved, generator = [d.to("cpu", copy=True) for d in chosen], torch.Generator().manual_seed(0)
    try:
        for data in chosen:
            scale = noise * (float(data.abs().mean()) or 1.0)
            drawn = torch.randn(data.shape, generator=generator, device="cpu")
            data.add_(drawn.to(data), alpha=scale)
        yield
    finally:
        for data, before in zip(chosen, saved, strict=True):
            data.copy_(before)
        for parameter, data in bound:
            parameter.data = data
