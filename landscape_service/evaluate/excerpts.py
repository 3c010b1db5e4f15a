"""Takes a few entries of every sample's outputs, by which a fast path is verified."""

from collections.abc import Iterator

import torch
from torch import Tensor

from landscape_service.evaluate.padding import labels_by_position
from landscape_service.evaluate.reference import Prediction
from landscape_service.objective import tree
from landscape_service.objective.objective import Objective

CLASSES_SHOWN = 8
"""How many classes' logits an excerpt holds at each position of a sequence."""
_ENTRIES_PER_SAMPLE = 128


def excerpts_of(objective: Objective, prediction: Prediction) -> Iterator[Tensor]:
    """A flat excerpt of each tensor in a prediction's outputs."""
    labelled = labels_by_position(objective, prediction.targets)
    for output in tree.tensors(prediction.outputs):
        if labelled and output.ndim == 3:
            classes = shown_classes(output.shape[2])
            yield _at_labelled_positions(labelled.is_counted, output[..., classes])
        else:
            yield _evenly_spaced(output)


def shown_classes(count: int) -> slice:
    """The few evenly spaced classes, out of `count`, whose logits an excerpt holds."""
    step = max(count // CLASSES_SHOWN, 1)
    return slice(0, step * CLASSES_SHOWN, step)


def _evenly_spaced(output: Tensor) -> Tensor:
    """Some evenly spaced entries from every sample."""
    if output.numel() < _ENTRIES_PER_SAMPLE:
        return output.flatten().clone()
    by_sample = output.reshape(len(output), -1)
    step = by_sample.shape[1] // _ENTRIES_PER_SAMPLE + 1
    return by_sample[:, ::step].clone().flatten()


def _at_labelled_positions(is_labelled: Tensor, logits: Tensor) -> Tensor:
    """The logits at some evenly spaced labelled positions of every sample.

    A sample with no label gives zeros. No shape depends on a value, so nothing waits for the GPU.
    """
    count = _ENTRIES_PER_SAMPLE // CLASSES_SHOWN
    labels_so_far = is_labelled.cumsum(1)
    labels_in_all = labels_so_far[:, -1:]
    wanted_ranks = torch.arange(count, device=labels_so_far.device) * labels_in_all // count + 1
    last_position = labels_so_far.shape[1] - 1
    positions = torch.searchsorted(labels_so_far, wanted_ranks).clamp_max(last_position)
    chosen = logits.take_along_dim(positions[:, :, None], 1)
    return chosen.where(labels_in_all[:, :, None] > 0, 0).flatten()
