"""Leaves out padding at the end of sequences, where an `attention_mask` hides it from the model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from landscape_service.evaluate.geometric import graphs_in
from landscape_service.evaluate.plan import Plan
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.scores import ClassLoss

Join = Callable[[Sequence[Any]], Any]
"""From each slice's outputs to those of all the samples."""


def _lengths(marks: Tensor) -> Tensor:
    """Up to the last mark in each row, and at least one."""
    places = torch.arange(1, marks.shape[1] + 1, device=marks.device)
    return (marks * places).amax(1).clamp_min(1)


def labels_by_position(objective: Objective, targets: Any) -> tuple[Tensor, Tensor] | None:
    """With a label for each position of a sequence: those labels, and which of them count."""
    call = objective.loss_score.call
    if not (objective.has_only_torch_losses and isinstance(call, ClassLoss) and call.classes_last):
        return None
    if targets.ndim != 2:
        return None
    labels = call.labels(targets)
    return labels, labels != call.ignore_index


def scored_lengths(objective: Objective, targets: Any) -> Tensor | None:
    """With a label at each position: how many of each sample's positions the scores can read."""
    found = labels_by_position(objective, targets)
    return _lengths(found[1]) if found else None


def _needed(objective: Objective, inputs: Any, targets: Any) -> tuple[Tensor, int] | None:
    """The length that each sample needs, and the one that it has."""
    if not (objective.has_only_torch_losses and isinstance(targets, Tensor)):
        return None
    keywords: Mapping[str, Any] = inputs[1]
    if not (isinstance(mask := keywords.get("attention_mask"), Tensor) and mask.ndim == 2):
        return None
    if (scored := scored_lengths(objective, targets)) is None:
        return _lengths(mask != 0), mask.shape[1]
    is_aligned = targets.shape == mask.shape
    return (_lengths(mask != 0).maximum(scored), mask.shape[1]) if is_aligned else None


def padding_share(objective: Objective, inputs: Any, targets: Any) -> float:
    needed = _needed(objective, inputs, targets)
    return 1 - float(needed[0].double().mean()) / needed[1] if needed else 0.0


def evened(objective: Objective, batches: list[Batch]) -> list[Batch]:
    """Padded to the longest, if they can then be joined. Only with one label for a sequence."""
    if not all(_needed(objective, *each) and each.targets.ndim == 1 for each in batches):
        return batches
    masks = [each.inputs[1]["attention_mask"] for each in batches]
    longest, columns = max(mask.shape[1] for mask in masks), []
    for column in zip(*(tree.tensors(each.inputs) for each in batches), strict=True):
        pairs = list(zip(column, masks, strict=True))
        if len({tensor.shape[1:] for tensor in column}) == 1:
            columns.append(list(column))
            continue
        if not all(t.shape == mask.shape + column[0].shape[2:] for t, mask in pairs):
            return batches
        filler = torch.cat([tensor[mask == 0][:1] for tensor, mask in pairs])[:1]  # The pad token.
        if not len(filler):
            return batches
        columns.append([_padded(tensor, filler, longest) for tensor in column])
    return [
        Batch(tree.flatten(inputs)[1](tensors), targets)
        for (inputs, targets), *tensors in zip(batches, *columns, strict=True)
    ]


def _padded(sequences: Tensor, filler: Tensor, length: int) -> Tensor:
    count, given, *entry = sequences.shape
    return torch.cat([sequences, filler.expand(count, length - given, *entry)], 1)


def slices(objective: Objective, inputs: Any, targets: Any, plan: Plan) -> tuple[list[Any], Join]:
    """The inputs of each call to the model."""
    if graphs_in(inputs) is not None:
        return [inputs], tree.joined
    if not (needed := plan.trimmed and _needed(objective, inputs, targets)):
        return tree.pieces(inputs, plan.samples), tree.joined
    lengths, full = needed
    step = max(8, 1 << full.bit_length() >> 4)  # Each length is traced, so there are few.
    chosen = lengths.argsort(stable=True).split(plan.samples or len(lengths))
    kept = [min(-(-int(lengths[rows].max()) // step) * step, full) for rows in chosen]
    if min(kept) == full:
        return tree.pieces(inputs, plan.samples), tree.joined

    def trimmed(rows: Tensor, length: int, tensor: Tensor) -> Tensor:
        tensor = tensor[:, :length] if tensor.shape[1:2] == (full,) else tensor
        return tensor[rows] if tensor.shape[:1] == lengths.shape else tensor

    pieces = [
        tree.mapped(partial(trimmed, *each), inputs) for each in zip(chosen, kept, strict=True)
    ]
    is_by_position = scored_lengths(objective, targets) is not None
    return pieces, partial(_restored, chosen, full if is_by_position else None)


def _restored(chosen: Sequence[Tensor], full: int | None, outputs: Sequence[Any]) -> Any:
    """In their own order, and padded with zeros to `full` positions."""

    def restored(parts: Sequence[Tensor]) -> Tensor:
        shape = (full, *parts[0].shape[2:]) if full else parts[0].shape[1:]
        whole = parts[0].new_zeros(sum(map(len, chosen)), *shape)
        for rows, part in zip(chosen, parts, strict=True):
            (whole[:, : part.shape[1]] if full else whole)[rows] = part
        return whole

    build = tree.flatten(outputs[0])[1]
    return build([restored(parts) for parts in zip(*map(tree.tensors, outputs), strict=True)])
