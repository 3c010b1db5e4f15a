"""Tries each reading of a batch on the model, and takes one only if no other fits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from landscape_service.core.aliases import ModelInputs, Outputs, Targets, UserBatch
from landscape_service.core.errors import JobError, as_job_error, user_traceback
from landscape_service.objective import tree
from landscape_service.objective.batch_format import (
    WHOLE_BATCH,
    BatchFormat,
    Place,
    Places,
    Reading,
    Standing,
    entries,
    entry,
    readings,
)
from landscape_service.objective.memory import is_out_of_memory, suppress_but_memory
from landscape_service.objective.objective import BatchKeys, Key, Objective
from landscape_service.objective.placement import held_by_scores, is_misplacement
from landscape_service.objective.reduction import disturbed
from landscape_service.objective.scores import ClassLoss, own_loss, repeats
from landscape_service.objective.snapshot import working_copy

LossValue = Callable[[Outputs, Targets], float]
"""The loss of some outputs against some targets. It raises if they do not fit it."""

_CACHES = {"past_key_values", "cache_params", "cache"}  # As transformers has named it.
_FORMS = (
    "A batch is (inputs, targets), or a dict of the model's arguments and `labels`. For another "
    "form, name its `inputs` and `targets`, or use [measure]. Single samples need a DataLoader."
)


class NoLoss(JobError):
    """The model runs, and gives no loss of its own."""


class AmbiguousBatch(JobError):
    """A batch can be read in more than one way."""


class Misplaced(JobError):
    """A reading failed only because a tensor is on the wrong device, so it may well fit."""


@dataclass(frozen=True)
class ModelCall:
    """Calls the model on a batch's (args, kwargs), and keeps what the scores need."""

    logits_only: bool = False
    drops_cache: bool = False
    """Whether to let go of a language model's keys and values, which no score can then read."""

    def __call__(self, objective: Objective, inputs: ModelInputs) -> Outputs:
        args, kwargs = inputs
        return self._kept(objective.model(*args, **kwargs))

    def with_labels(
        self, objective: Objective, inputs: ModelInputs, labels: Tensor
    ) -> tuple[Outputs, Tensor]:
        """The outputs, and the loss that the model computes when it is given the labels."""
        args, kwargs = inputs
        kwargs = kwargs | {"labels": labels.clone()}
        outputs = objective.model(*args, **kwargs)
        return self._kept(outputs), own_loss(outputs)

    def _kept(self, outputs: Outputs) -> Outputs:
        """The part of the outputs that the scores may read."""
        if self.logits_only:
            return entry(outputs, "logits")
        if self.drops_cache and isinstance(outputs, Mapping) and _CACHES.intersection(outputs):
            return {name: value for name, value in outputs.items() if name not in _CACHES}
        return outputs


class OwnLoss(NamedTuple):
    """What is known about the loss that a model computes when it is given `labels`."""

    is_cross_entropy: bool = False
    """Whether it equals the plain cross-entropy of the model's logits."""
    is_shifted: bool = False
    """Whether each position predicts the next label."""


@dataclass(frozen=True)
class _Fit:
    """A format under which both the model and the loss run, with what they gave."""

    format: BatchFormat
    outputs: Outputs
    loss: float


class CallSearch:
    """Finds how a split's batches are to be read, by running the model on the first."""

    def __init__(
        self,
        objective: Objective,
        run: Callable[[ModelInputs], Outputs],
        batches: Sequence[UserBatch],
        first: UserBatch,
        keys: BatchKeys,
    ) -> None:
        """`first` is the first of `batches`, on the model's device."""
        self._objective = objective
        self._model = objective.model
        self._run = run
        self._first = first
        self._keys = keys
        with as_job_error(
            "Dividing the batches into inputs and targets", "Give all batches one form."
        ):
            self._readings = readings(self._model, batches, keys)
        self._model_errors: list[Exception] = []
        self._loss_errors: list[Exception] = []

    def choose(self, loss: LossValue) -> tuple[BatchFormat, Outputs]:
        """The one format under which `loss(outputs, targets)` has a value, and its outputs.

        Formats that give the same value count as one.
        """
        fits = self._fitting(loss, "usual") or self._fitting(loss, "fallback")
        if not fits:
            rivals = self._fitting(loss, "rival")
            if rivals:
                raise self._ambiguity(None, rivals)
            raise self._failure()
        # A decoder may run without its labels, and then decode something else.
        labelled = [fit for fit in fits if self._passes_labels(fit.format)]
        if labelled and not _is_same(fits[0].loss, labelled[0].loss):
            fits = labelled
        likeliest = fits[0]
        others = _differing(likeliest, fits) or _differing(likeliest, self._fitting(loss, "rival"))
        if others:
            raise self._ambiguity(likeliest, others)
        self._require_no_masks(likeliest.format)
        return likeliest.format, likeliest.outputs

    def _passes_labels(self, form: BatchFormat) -> bool:
        _, kwargs = form(self._first).inputs
        return "labels" in kwargs

    def _fitting(self, loss: LossValue, standing: Standing) -> list[_Fit]:
        """Tries the readings of this standing, and returns those for which the loss has a value."""
        fits = []
        tried = []
        for reading in self._readings:
            if reading.standing != standing:
                continue
            called = self._first_that_runs(reading)
            if called is None:
                continue
            form, outputs = called
            if form in tried:
                continue
            tried.append(form)
            targets = form(self._first).targets
            try:
                if standing == "rival":
                    value = self._loss_on_the_host(loss, outputs, targets)
                else:
                    value = loss(outputs, targets)
            except Exception as error:
                self._note(error, self._loss_errors)
            else:
                fits.append(_Fit(form, outputs, value))
        return fits

    def _first_that_runs(self, reading: Reading) -> tuple[BatchFormat, Outputs] | None:
        """The first of a reading's formats that the model accepts, with its outputs."""
        for form in reading.formats:
            try:
                return form, self._run(form(self._first).inputs)
            except Exception as error:
                self._note(error, self._model_errors)
        return None

    def _loss_on_the_host(self, loss: LossValue, outputs: Outputs, targets: Targets) -> float:
        """The loss for targets that may be no labels. On a GPU, one out of range ends a process."""
        held = held_by_scores(self._objective) if self._is_on_gpu else []
        try:
            with working_copy(held, torch.device("cpu"), widens=False):
                return loss(tree.mapped(Tensor.cpu, outputs), tree.mapped(Tensor.cpu, targets))
        except Exception as error:
            if not (self._is_on_gpu and is_misplacement(error)):
                raise
        # The loss names the GPU. Every loss takes targets from 0 to 1 without harm.
        return loss(outputs, tree.mapped(lambda tensor: tensor.clamp(0, 1).to(tensor), targets))

    @property
    def _is_on_gpu(self) -> bool:
        return next(self._model.parameters()).is_cuda

    def _note(self, error: Exception, errors: list[Exception]) -> None:
        """Keeps the reason why a reading failed, or raises if it says nothing about the reading."""
        if is_out_of_memory(error):
            raise error
        if self._is_on_gpu and is_misplacement(error):
            cause = user_traceback(error.__cause__ or error)
            raise Misplaced(f"Evaluating the first batch on the GPU failed:\n{cause}") from error
        errors.append(error)

    def _ambiguity(self, likeliest: _Fit | None, others: list[_Fit]) -> AmbiguousBatch:
        """The error that lists the readings between which the user must choose."""
        if likeliest:
            finding = "can be read in more than one way:"
            fits = [likeliest, *others]
        else:
            finding = "fits only if part is left out:"
            fits = others
        lines = "".join(f"\n  {fit.format}" for fit in fits)
        return AmbiguousBatch(
            f"The first batch, {tree.sketch(self._first)}, {finding}{lines}"
            f"\nSay which with `inputs` and `targets`, as in {_as_keys(others[0].format)}. "
            "For weights or masks, use [measure]."
        )

    def _failure(self) -> Exception:
        """Why no reading fits: the loss's first error, or the model's, which is raised here."""
        form = tree.sketch(self._first)
        if self._loss_errors:
            return self._loss_errors[0]
        if self._model_errors:
            with as_job_error(f"Calling the model on the first batch, {form},", _FORMS):
                raise self._model_errors[0]
        return JobError(f"The first batch, {form}, does not fit the model's forward(). {_FORMS}")

    def _require_no_masks(self, form: BatchFormat) -> None:
        """Raises if a graph has a mask for a split, since its labels cover all its nodes."""
        is_container = isinstance(self._first, Mapping | list | tuple)
        if is_container or self._keys.targets or form.targets == WHOLE_BATCH:
            return
        endings = ("train_mask", "val_mask", "test_mask")
        masks = [key for key in entries(self._first) if str(key).endswith(endings)]
        if masks:
            raise JobError(
                f"The batch has {', '.join(masks)}, so the loss may be over some nodes or over "
                f"all. Apply the mask in a [measure], or for all of them set {_as_keys(form)}."
            )

    def inspect_own_loss(self) -> OwnLoss:
        """Runs the model with its `labels`, if it takes them, to see what its own loss is."""
        formats = (form for reading in self._readings for form in reading.formats)
        labelled = next(filter(self._passes_labels, formats), None)
        if labelled is None:
            return OwnLoss()
        args, kwargs = labelled(self._first).inputs
        labels = kwargs["labels"]
        is_cross_entropy = is_shifted = False
        with suppress_but_memory(), disturbed(self._model, 0.1):
            outputs = self._run((args, kwargs))
            are_classes = not labels.is_floating_point()
            if are_classes and labels.ndim == 2:
                # Nothing predicts the first label of a causal model.
                other_first = (labels[:, :1] == 0).to(labels)
                other_labels = torch.cat([other_first, labels[:, 1:]], 1)
                other_outputs = self._run((args, kwargs | {"labels": other_labels}))
                is_shifted = repeats(own_loss(other_outputs), own_loss(outputs))
            if are_classes and entry(outputs, "logits").shape[:-1] == labels.shape:
                cross_entropy = ClassLoss("loss", classes_last=True, shifted=is_shifted)
                expected = float(cross_entropy(None, outputs, labels)["loss"])
                is_cross_entropy = math.isclose(expected, float(own_loss(outputs)), rel_tol=1e-5)
        return OwnLoss(is_cross_entropy, is_shifted)


def _is_same(first: float, second: float) -> bool:
    """Whether two losses agree up to rounding, or are both NaN."""
    return math.isclose(first, second, rel_tol=1e-5) or (math.isnan(first) and math.isnan(second))


def _differing(chosen: _Fit, fits: list[_Fit]) -> list[_Fit]:
    """Those fits whose loss is not the chosen one's."""
    return [fit for fit in fits if not _is_same(chosen.loss, fit.loss)]


def _as_keys(form: BatchFormat) -> str:
    """A format as a job file would state it, such as `inputs = 0, targets = [1, 2]`."""

    def key(place: Place) -> Key:
        return place[0] if len(place) == 1 else ".".join(map(str, place))

    def as_toml(places: Places) -> str:
        keys = [key(place) for place in places]
        return repr(keys[0] if len(keys) == 1 else keys).replace("'", '"')

    sides = {"inputs": form.inputs, "targets": form.targets}
    # No key names the whole batch, whose place is empty.
    return ", ".join(f"{side} = {as_toml(places)}" for side, places in sides.items() if all(places))
