"""Leaves out padding at the end of sequences, where an `attention_mask` hides it from the model."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from landscape_service.core.aliases import ModelInputs, Outputs, Targets
from landscape_service.evaluate.geometric import graphs_in
from landscape_service.evaluate.plan import Plan
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.scores import ClassLoss

# Each length is traced, so slices are trimmed to few: at most this many, this far apart or more.
_MOST_LENGTHS = 16
_LEAST_LENGTH_STEP = 8

Join = Callable[[Sequence[Outputs]], Outputs]
"""Turns each slice's outputs into those of all the samples."""


class PositionLabels(NamedTuple):
    """The label for each position of each sequence, and whether the scores count it."""

    labels: Tensor
    is_counted: Tensor


class _Lengths(NamedTuple):
    """The length that each sample needs, and the one that they are all padded to."""

    needed: Tensor
    padded: int


def labels_by_position(objective: Objective, targets: Targets) -> PositionLabels | None:
    """The labels in `targets`, if torch's own class loss reads one for each position."""
    call = objective.loss_score.call
    if not (objective.has_only_torch_losses and isinstance(call, ClassLoss) and call.classes_last):
        return None
    if targets.ndim != 2:
        return None
    labels = call.labels(targets)
    return PositionLabels(labels, labels != call.ignore_index)


def _up_to_last_mark(marks: Tensor) -> Tensor:
    """The length of each row up to its last true entry, and at least one."""
    places = torch.arange(1, marks.shape[1] + 1, device=marks.device)
    return (marks * places).amax(1).clamp_min(1)


def _lengths(objective: Objective, inputs: ModelInputs, targets: Targets) -> _Lengths | None:
    """How much of each sample the model and the scores read, or None if it cannot be trimmed."""
    if not (objective.has_only_torch_losses and isinstance(targets, Tensor)):
        return None
    mask = inputs[1].get("attention_mask")
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        return None
    labelled = labels_by_position(objective, targets)
    if labelled and targets.shape != mask.shape:
        return None
    needed = _up_to_last_mark(mask != 0)
    if labelled:
        needed = needed.maximum(_up_to_last_mark(labelled.is_counted))
    return _Lengths(needed, mask.shape[1])


def padding_share(objective: Objective, inputs: ModelInputs, targets: Targets) -> float:
    """The share of a batch's positions that trimming could leave out."""
    lengths = _lengths(objective, inputs, targets)
    if lengths is None:
        return 0.0
    return 1 - float(lengths.needed.double().mean()) / lengths.padded


def evened(objective: Objective, batches: list[Batch]) -> list[Batch]:
    """Pads batches to the longest so that they can be joined, or else returns them as they are.

    It applies only where each sequence has one label.
    """
    if not all(_lengths(objective, *batch) and batch.targets.ndim == 1 for batch in batches):
        return batches
    masks = [batch.inputs[1]["attention_mask"] for batch in batches]
    tensors_by_batch = [tree.tensors(batch.inputs) for batch in batches]
    columns = []
    for column in zip(*tensors_by_batch, strict=True):
        even_column = _evened_column(column, masks)
        if even_column is None:
            return batches
        columns.append(even_column)
    even_batches = []
    for batch, *tensors in zip(batches, *columns, strict=True):
        _, rebuild = tree.flatten(batch.inputs)
        even_batches.append(Batch(rebuild(tensors), batch.targets))
    return even_batches


def _evened_column(column: Sequence[Tensor], masks: Sequence[Tensor]) -> list[Tensor] | None:
    """One input of each batch, padded to the longest mask. None if that cannot be done."""
    if len({tensor.shape[1:] for tensor in column}) == 1:
        return list(column)
    pairs = list(zip(column, masks, strict=True))
    entry_shape = column[0].shape[2:]
    if any(tensor.shape != mask.shape + entry_shape for tensor, mask in pairs):
        return None
    pad_tokens = torch.cat([tensor[mask == 0][:1] for tensor, mask in pairs])
    if len(pad_tokens) == 0:
        return None
    longest = max(mask.shape[1] for mask in masks)
    return [_padded(tensor, pad_tokens[:1], longest) for tensor in column]


def _padded(sequences: Tensor, pad_token: Tensor, length: int) -> Tensor:
    count, old_length, *entry_shape = sequences.shape
    return torch.cat([sequences, pad_token.expand(count, length - old_length, *entry_shape)], 1)


def slices(
    objective: Objective, inputs: ModelInputs, targets: Targets, plan: Plan
) -> tuple[list[ModelInputs], Join]:
    """Divides inputs among calls to the model. Returns each call's, and how to join the outputs."""
    if graphs_in(inputs) is not None:
        return [inputs], tree.joined
    lengths = _lengths(objective, inputs, targets) if plan.trimmed else None
    if lengths is None:
        return tree.pieces(inputs, plan.samples), tree.joined
    needed, padded = lengths
    rows_by_slice = needed.argsort(stable=True).split(plan.samples or len(needed))
    slice_lengths = [_rounded_up(int(needed[rows].max()), padded) for rows in rows_by_slice]
    if min(slice_lengths) == padded:
        return tree.pieces(inputs, plan.samples), tree.joined

    def trimmed(rows: Tensor, length: int, tensor: Tensor) -> Tensor:
        if tensor.shape[1:2] == (padded,):
            tensor = tensor[:, :length]
        if tensor.shape[:1] == needed.shape:
            tensor = tensor[rows]
        return tensor

    pieces = [
        tree.mapped(partial(trimmed, rows, length), inputs)
        for rows, length in zip(rows_by_slice, slice_lengths, strict=True)
    ]
    output_length = padded if labels_by_position(objective, targets) else None
    return pieces, partial(_restored, rows_by_slice, output_length)


def _rounded_up(length: int, padded: int) -> int:
    """The shortest of the few lengths in use that holds `length` positions."""
    next_power_of_two = 1 << padded.bit_length()
    step = max(_LEAST_LENGTH_STEP, next_power_of_two // _MOST_LENGTHS)
    return min(math.ceil(length / step) * step, padded)


def _restored(
    rows_by_slice: Sequence[Tensor], length: int | None, outputs: Sequence[Outputs]
) -> Outputs:
    """Joins slices' outputs in the samples' own order, padded with zeros to any `length`."""
    samples = sum(map(len, rows_by_slice))

    def restored(parts: Sequence[Tensor]) -> Tensor:
        shape = (length, *parts[0].shape[2:]) if length else parts[0].shape[1:]
        whole = parts[0].new_zeros(samples, *shape)
        for rows, part in zip(rows_by_slice, parts, strict=True):
            destination = whole[:, : part.shape[1]] if length else whole
            destination[rows] = part
        return whole

    _, rebuild = tree.flatten(outputs[0])
    return rebuild([restored(parts) for parts in zip(*map(tree.tensors, outputs), strict=True)])
