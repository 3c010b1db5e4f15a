"""Finds out how a user's metric combines over batches, by trying it on batches and their parts."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from landscape_service.core.aliases import ModelInputs, Outputs, Targets
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.objective import tree
from landscape_service.objective.batch_format import TARGET_KEYS, at, entry
from landscape_service.objective.objective import Batch, Count, Reduction
from landscape_service.objective.samples import Samples, joined, some, some_of
from landscape_service.objective.scores import describe_labels, repeats
from landscape_service.objective.seeding import seeded

_IGNORED = -100  # The label that torch's losses skip by default.
_MOST_BATCHES = 6  # How many are tried, spread over the data.
_ENOUGH_SAMPLES = 256  # How many of a large batch are tried, unless they leave a doubt.
_FEW_SAMPLES = 7  # In a large batch, the parts of even a root mean square are too alike to tell.
_MOST_DISTURBED = 1 << 24  # How many weights are disturbed, each of which needs a copy.
_TOLERANCE = 2e-5  # Relative, between a batch's value and what its parts add up to.
# In half precision, a GPU rounds part of a batch otherwise than the whole.
_HALF_TOLERANCES = _TOLERANCE, 2e-4, 2e-3, 2e-2
ADVICE = (
    'Say combine = "mean" (each batch weighted by its samples), "sum" or "whole" (once, on all '
    'outputs), or return a dict whose "weight" is the number of items that it averages.'
)


BatchScore = Callable[[Outputs, Targets], Mapping[str, Tensor]]
"""A score with its criterion bound: named scalars for some outputs and targets."""

Head = tuple[Batch, Outputs]
"""The first samples of a batch, with their outputs, or None if the outputs cannot be cut."""

Counts = Mapping[Count, Floats]
"""What a mean might be over, each with its value for every batch."""


def _label_tensors(targets: Targets) -> list[Tensor]:
    """The tensors whose entries a mean might be over: the targets, or those in a whole batch."""
    for key in TARGET_KEYS:
        labels = entry(targets, key)
        if isinstance(labels, Tensor):
            return [labels]
    tensors = tree.tensors(targets)
    return tensors[-1:] if len(tensors) <= 2 else tensors


@dataclass(frozen=True)
class _Labels:
    """Counts the labels that are not ignored, in one of the `_label_tensors`."""

    which: int
    shifted: bool

    def __call__(self, targets: Targets) -> Tensor:
        labels = _label_tensors(targets)[self.which]
        if self.shifted:
            labels = labels[:, 1:]
        return (labels != _IGNORED).sum()

    def __str__(self) -> str:
        return describe_labels(_IGNORED, self.shifted)


@dataclass(frozen=True)
class _Part:
    """Some samples of a batch: the value of each metric on them, and their targets."""

    values: Mapping[str, float]
    targets: Targets


class _Case(NamedTuple):
    """Some samples scored together, and scored in two parts. A reduction must link the two."""

    whole: _Part
    parts: list[_Part]


@dataclass(frozen=True)
class ReductionProbe:
    """Scores a batch, and then the two parts that it is cut into."""

    forward: Callable[[ModelInputs], Outputs]
    score: BatchScore
    samples: Samples

    def _is_by_sample(self, batch: Batch, outputs: Outputs) -> bool:
        """Whether every output has a row for each sample, so that the outputs can be cut."""
        rows = self.samples(batch.targets)
        # A distribution keeps its shape apart from its tensors.
        leaves, _ = tree.flatten(outputs, Tensor | Distribution)
        return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) for leaf in leaves)

    def on(self, batch: Batch, outputs: Outputs, size: int, cut: int) -> _Case:
        """Scores the first `size` samples together, and in two parts that meet at `cut`."""
        rows = self.samples(batch.targets)
        is_by_sample = self._is_by_sample(batch, outputs)

        def part(start: int, stop: int) -> _Part:
            inputs, targets = some_of(batch, rows, start, stop)
            if is_by_sample or stop - start == rows:
                its_outputs = some(outputs, rows, slice(start, stop))
            else:
                its_outputs = self.forward(inputs)
            scalars = self.score(its_outputs, targets)
            return _Part({name: float(value) for name, value in scalars.items()}, targets)

        return _Case(part(0, size), [part(0, cut), part(cut, size)])

    def head(self, batch: Batch, outputs: Outputs = None) -> Head:
        """A batch's first two samples, with their outputs if those can be cut too."""
        rows = self.samples(batch.targets)
        head = some_of(batch, rows, 0, 2)
        if outputs is None or not self._is_by_sample(batch, outputs):
            return head, None
        return head, some(outputs, rows, slice(2))

    def across(self, first: Head, second: Head) -> _Case:
        """Scores the heads of two batches together, and each alone.

        In sorted data, a batch's samples may all weigh the same while two batches' do not.
        """
        first_batch, first_outputs = first
        second_batch, second_outputs = second
        batch = _joined([first_batch, second_batch])
        if first_outputs is None:
            outputs = self.forward(batch.inputs)
        else:
            outputs = joined([first_outputs, second_outputs])
        size = self.samples(batch.targets)
        return self.on(batch, outputs, size, cut=self.samples(first_batch.targets))


def _joined(batches: Sequence[Batch]) -> Batch:
    """The samples of several divided batches as one."""
    targets = joined([batch.targets for batch in batches])
    if batches[0].inputs is batches[0].targets:  # As a measure has it.
        return Batch(targets, targets)
    by_argument = zip(*(batch.inputs[0] for batch in batches), strict=True)
    args = tuple(map(joined, by_argument))
    kwargs = joined([batch.inputs[1] for batch in batches])
    return Batch((args, kwargs), targets)


def infer_reductions(
    model: nn.Module,
    is_half: bool,
    probe: ReductionProbe,
    names: Sequence[str],
    batches: Sequence[Batch],
    on_device: Callable[[int], Batch],
) -> dict[str, Reduction]:
    """Finds for each name "sum", or the count that its mean is over.

    `on_device` returns one of `batches` on the model's device. `verify_reductions` must follow.
    """
    counts = _counts(batches, probe.samples)
    tolerances = _HALF_TOLERANCES if is_half else (_TOLERANCE,)

    def from_samples(most_samples: float) -> dict[str, Reduction]:
        evidence: list[_Case] = []
        # A trained model's parts can all score alike, which any reduction would explain.
        for noise in (0.1, 1.0, 0.0):
            with disturbed(model, noise):
                for batch in _informative_batches(on_device, counts, probe):
                    with suppress(Exception):
                        evidence += _cases(probe, batch, most_samples)
            if all(_varies(evidence, name) for name in names):
                break
        return {name: _only_reduction(name, evidence, counts, tolerances) for name in names}

    if counts[probe.samples].max() > 2 * _ENOUGH_SAMPLES:
        with suppress(JobError):
            return from_samples(_ENOUGH_SAMPLES)
    return from_samples(math.inf)


def _cases(probe: ReductionProbe, batch: Batch, most_samples: float) -> Iterator[_Case]:
    """Yields a case for the batch, and one for its first few samples. Each is cut unevenly."""
    rows = probe.samples(batch.targets)
    if rows > most_samples:
        batch = some_of(batch, rows, 0, int(most_samples))
        rows = int(most_samples)
    outputs = probe.forward(batch.inputs)
    for size in {rows, min(rows, _FEW_SAMPLES)} - {1}:
        yield probe.on(batch, outputs, size, cut=max(size // 3, 1))


def verify_reductions(
    probe: ReductionProbe,
    reductions: Mapping[str, Reduction],
    batch: Batch,
    outputs: Outputs,
    before: Head | None,
    tolerance: float,
    where: str,
) -> None:
    """Raises unless the reductions hold within a batch, and across it and the one `before`."""
    evidence: list[_Case] = []
    with suppress(Exception):  # Not every batch can be cut, or joined to another.
        rows = probe.samples(batch.targets)
        if rows > 1:
            evidence.append(probe.on(batch, outputs, rows, rows // 2))
        if before:
            evidence.append(probe.across(before, probe.head(batch, outputs)))
    for name, reduction in reductions.items():
        cases = _finite_cases(evidence, name)
        if not _explains(reduction, name, cases, tolerance, slack=tolerance / 1000):
            raise JobError(
                f"'{name}' is {describe(reduction)} in the batches that were tried first, but not "
                f"in {where}, so its value over several batches is not defined. {ADVICE}"
            )


def require_joinable(score: BatchScore, batches: Sequence[tuple[Outputs, Targets]]) -> None:
    """Raises if a score of the whole split reads something that is one number for each batch.

    Joining keeps only one such number, such as an auxiliary loss, so which one must not matter.
    """
    if len(batches) < 2:
        return
    outputs, targets = zip(*batches, strict=True)
    results = []
    for kept in {0, len(batches) // 2, len(batches) - 1}:
        with seeded():
            results.append(score(joined(outputs, kept), joined(targets, kept)))
    for name, value in results[0].items():
        if not all(repeats(value, other[name]) for other in results):
            raise JobError(
                f"'{name}' is to be computed on the whole split, but it reads an output or target "
                "that is one number for each batch, and those cannot be joined. Give it a number "
                'for each sample, use one batch, or say combine = "mean".'
            )


def describe(reduction: Reduction) -> str:
    """A reduction in words, such as "a mean over samples"."""
    if callable(reduction):
        return f"a mean over {reduction}"
    return {
        "sum": "a sum",
        "whole": "computed once on the whole split",
        "weight": "a mean over the items that it counts",
    }[reduction]


def _counts(batches: Sequence[Batch], samples: Samples) -> Counts:
    """The counts that apply to this data: its samples first, and then any labels."""
    candidates: list[Count] = [samples]
    first_targets = batches[0].targets
    # The tensors in a list of samples are not fields of the batch.
    if isinstance(at(first_targets, samples.place), Tensor):
        for which in range(len(_label_tensors(first_targets))):
            candidates += [_Labels(which, shifted=False), _Labels(which, shifted=True)]
    counts: dict[Count, Floats] = {}
    for count in candidates:
        with suppress(IndexError):  # Such as labels with no second axis to shift.
            counts[count] = np.array([float(count(batch.targets)) for batch in batches])
    return counts


def _informative_batches(
    on_device: Callable[[int], Batch], counts: Counts, probe: ReductionProbe
) -> Iterator[Batch]:
    """Batches from all over the data, the one with the fewest labels for its size, then a mix."""
    sizes = counts[probe.samples]
    positions = np.linspace(0, len(sizes) - 1, min(len(sizes), _MOST_BATCHES))
    spread = positions.round().astype(int).tolist()
    label_counts = [values for count, values in counts.items() if isinstance(count, _Labels)]
    labels = label_counts[0] if label_counts else sizes
    sparsest = int((labels / np.maximum(sizes, 1)).argmin())
    for index in dict.fromkeys([*spread, sparsest]):
        batch = on_device(index)
        if sizes[index] < 3:  # It cannot be cut unevenly, so it is joined to its neighbours.
            start = max(index - 2, 0)
            neighbours = range(start, min(start + 5, len(sizes)))
            with suppress(Exception):  # Shapes that differ cannot be joined.
                batch = _joined([on_device(number) for number in neighbours])
        yield batch
    with suppress(Exception):
        yield _joined([probe.head(on_device(index))[0] for index in spread])


def _varies(evidence: Sequence[_Case], name: str) -> bool:
    """Whether the two parts of any case score differently enough to tell reductions apart."""
    for case in evidence:
        first, second = (part.values[name] for part in case.parts)
        if math.isfinite(first + second) and not math.isclose(first, second, rel_tol=0.03):
            return True
    return False


def _finite_cases(evidence: Sequence[_Case], name: str) -> list[_Case]:
    return [case for case in evidence if math.isfinite(case.whole.values[name])]


def _explains(
    reduction: Reduction, name: str, cases: Sequence[_Case], tolerance: float, slack: float = 0.0
) -> bool:
    """Whether, in every case, the parts' values combine to the whole's under this reduction.

    `tolerance` is relative, and `slack` absolute.
    """
    for whole, parts in cases:
        terms = _terms(reduction, name, parts)
        error = abs(sum(terms) - whole.values[name])
        is_close = error <= tolerance * sum(map(abs, terms)) + slack
        if not is_close:
            return False
    return True


def _terms(reduction: Reduction, name: str, parts: list[_Part]) -> list[float]:
    """What each part adds to the whole. In a mean, a part with nothing to count adds nothing."""
    if not callable(reduction):
        return [part.values[name] for part in parts]
    weights = [float(reduction(part.targets)) for part in parts]
    total = sum(weights)
    weighted = zip(weights, parts, strict=True)
    return [weight / total * part.values[name] for weight, part in weighted if weight]


def _only_reduction(
    name: str, evidence: Sequence[_Case], counts: Counts, tolerances: Sequence[float]
) -> Reduction:
    """The one reduction that explains the evidence, at the tightest tolerance at which any does."""
    cases = _finite_cases(evidence, name)
    candidates: list[Reduction] = [*counts, "sum"]
    for tolerance in tolerances:
        fitting = [each for each in candidates if _explains(each, name, cases, tolerance)]
        if fitting:
            break
    if cases and fitting and all(_are_equivalent(fitting[0], other, counts) for other in fitting):
        return fitting[0]
    if fitting:
        finding = "could combine in more than one way"
    else:
        finding = "is neither a sum nor a mean over samples or labels"
    raise JobError(
        f"'{name}' {finding}, so its value over several batches is not defined. {ADVICE}"
    )


def _are_equivalent(first: Reduction, second: Reduction, counts: Counts) -> bool:
    """Whether two reductions give one value on this data, as counts in proportion do."""
    if not (callable(first) and callable(second)):
        return first == second
    first_shares = counts[first] / (counts[first].sum() or 1)
    second_shares = counts[second] / (counts[second].sum() or 1)
    return np.allclose(first_shares, second_shares, rtol=1e-9, atol=0)


@contextmanager
def disturbed(model: nn.Module, noise: float) -> Iterator[None]:
    """Adds seeded noise to the weights for a block, relative to each tensor's mean magnitude.

    Of a large model only the smaller tensors are disturbed, so that it is not held twice.
    """
    memories = [(p, p.data) for p in model.parameters() if p.is_floating_point() and p.numel()]
    by_size = sorted((data for _, data in memories), key=Tensor.numel)
    running_sizes = np.cumsum([data.numel() for data in by_size])
    chosen = by_size[: np.searchsorted(running_sizes, _MOST_DISTURBED)]
    saved = [data.to("cpu", copy=True) for data in chosen]
    generator = torch.Generator().manual_seed(0)
    try:
        for data in chosen:
            magnitude = float(data.abs().mean()) or 1.0
            drawn = torch.randn(data.shape, generator=generator, device="cpu")
            data.add_(drawn.to(data), alpha=noise * magnitude)
        yield
    finally:
        for data, before in zip(chosen, saved, strict=True):
            data.copy_(before)
        for parameter, data in memories:  # A forward pass may have pointed it elsewhere.
            parameter.data = data
