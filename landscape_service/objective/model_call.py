"""Tries each reading of a batch on the model, and takes one only if no other fits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from landscape_service.core.errors import JobError, as_job_error, user_traceback
from landscape_service.objective import tree
from landscape_service.objective.batch_format import BatchFormat, Reading, entries, entry, readings
from landscape_service.objective.memory import is_out_of_memory, suppress_but_memory
from landscape_service.objective.objective import BatchKeys, Objective
from landscape_service.objective.placement import held_by_scores, is_misplacement
from landscape_service.objective.reduction import disturbed
from landscape_service.objective.scores import ClassLoss, own_loss, repeats
from landscape_service.objective.snapshot import working_copy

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
    logits_only: bool = False
    drops_cache: bool = False
    """Whether to let go of a language model's keys and values, which no score can then read."""

    def __call__(self, objective: Objective, inputs: Any) -> Any:
        args, kwargs = inputs
        return self._kept(objective.model(*args, **kwargs))

    def with_labels(self, objective: Objective, inputs: Any, labels: Tensor) -> tuple[Any, Tensor]:
        """The outputs, and the loss that the model computes when it is given the labels."""
        args, kwargs = inputs
        outputs = objective.model(*args, **kwargs | {"labels": labels.clone()})
        return self._kept(outputs), own_loss(outputs)

    def _kept(self, outputs: Any) -> Any:
        if self.logits_only:
            return entry(outputs, "logits")
        if self.drops_cache and isinstance(outputs, Mapping) and _CACHES.intersection(outputs):
            return {name: value for name, value in outputs.items() if name not in _CACHES}
        return outputs


@dataclass(frozen=True)
class _Fit:
    format: BatchFormat
    standing: str
    outputs: Any
    loss: float


class CallSearch:
    def __init__(
        self,
        objective: Objective,
        run: Callable[[Any], Any],
        batches: Sequence[Any],
        first: Any,
        keys: BatchKeys,
    ) -> None:
        """`first` is the first of `batches`, on the model's device."""
        self._objective, self._model = objective, objective.model
        self._run, self._first, self._keys = run, first, keys
        with as_job_error(
            "Dividing the batches into inputs and targets", "Give all batches one form."
        ):
            self._readings = readings(self._model, batches, keys)
        self._model_errors: list[Exception] = []
        self._loss_errors: list[Exception] = []

    def choose(self, loss: Callable[[Any, Any], float]) -> tuple[BatchFormat, Any]:
        """The one format under which `loss(outputs, targets)` has a value, and its outputs."""
        fits = self._fitting(loss, "usual") or self._fitting(loss, "fallback")
        # A decoder may run without its labels, and then decode something else.
        labelled = [fit for fit in fits if "labels" in fit.format(self._first).inputs[1]]
        if labelled and not _is_same(fits[0].loss, labelled[0].loss):
            fits = labelled

        def differing(found: list[_Fit]) -> list[_Fit]:
            return [fit for fit in found if not (fits and _is_same(fits[0].loss, fit.loss))]

        others = differing(fits) or differing(self._fitting(loss, "rival"))
        if not (fits or others):
            raise self._failure()
        if others:
            raise AmbiguousBatch(
                f"The first batch, {tree.sketch(self._first)}, "
                + (
                    "can be read in more than one way:"
                    if fits
                    else "fits only if part is left out:"
                )
                + "".join(f"\n  {fit.format}" for fit in (*fits[:1], *others))
                + f"\nSay which with `inputs` and `targets`, as in {_as_keys(others[0].format)}. "
                "For weights or masks, use [measure]."
            )
        self._require_no_masks(fits[0].format)
        return fits[0].format, fits[0].outputs

    def _fitting(self, loss: Callable[[Any, Any], float], standing: str) -> list[_Fit]:
        fits, tried = [], []
        for reading in (each for each in self._readings if each.standing == standing):
            if not (called := self._called(reading)):
                continue
            form, outputs = called
            given = outputs, form(self._first).targets
            try:
                if form not in tried:
                    value = self._on_the_host(loss, given) if standing == "rival" else loss(*given)
                    fits.append(_Fit(form, standing, outputs, value))
            except Exception as error:
                self._note(error, self._loss_errors)
            tried.append(form)
        return fits

    def _called(self, reading: Reading) -> tuple[BatchFormat, Any] | None:
        for form in reading.formats:
            try:
                return form, self._run(form(self._first).inputs)
            except Exception as error:
                self._note(error, self._model_errors)
        return None

    def _on_the_host(self, loss: Callable[[Any, Any], float], given: tuple[Any, Any]) -> float:
        """For targets that may be no labels: on a GPU, one out of range would end the process."""
        held = held_by_scores(self._objective) if self._is_on_gpu else []
        try:
            with working_copy(held, torch.device("cpu"), widens=False):
                return loss(*tree.mapped(Tensor.cpu, given))
        except Exception as error:
            if not (self._is_on_gpu and is_misplacement(error)):
                raise
        # The loss names the GPU. Every loss takes targets from 0 to 1 without harm.
        outputs, targets = given
        return loss(outputs, tree.mapped(lambda tensor: tensor.clamp(0, 1).to(tensor), targets))

    @property
    def _is_on_gpu(self) -> bool:
        return next(self._model.parameters()).is_cuda

    def _note(self, error: Exception, errors: list[Exception]) -> None:
        """Keeps the reason why a reading failed, unless that says nothing about the reading."""
        if is_out_of_memory(error):
            raise error
        if self._is_on_gpu and is_misplacement(error):
            cause = user_traceback(error.__cause__ or error)
            raise Misplaced(f"Evaluating the first batch on the GPU failed:\n{cause}") from error
        errors.append(error)

    def _failure(self) -> Exception:
        form = tree.sketch(self._first)
        if self._loss_errors:
            return self._loss_errors[0]
        if self._model_errors:
            with as_job_error(f"Calling the model on the first batch, {form},", _FORMS):
                raise self._model_errors[0]
        return JobError(f"The first batch, {form}, does not fit the model's forward(). {_FORMS}")

    def _require_no_masks(self, form: BatchFormat) -> None:
        """A graph's labels cover all its nodes, and a mask says which belong to the split."""
        if (
            isinstance(self._first, Mapping | list | tuple)
            or self._keys.targets
            or form.targets == ((),)
        ):
            return
        if masks := [
            key
            for key in entries(self._first)
            if str(key).endswith(("train_mask", "val_mask", "test_mask"))
        ]:
            raise JobError(
                f"The batch has {', '.join(masks)}, so the loss may be over some nodes or over "
                f"all. Apply the mask in a [measure], or for all of them set {_as_keys(form)}."
            )

    def own_cross_entropy(self) -> tuple[bool, bool]:
        """Whether the model's own loss is its logits' cross-entropy, and shifts the labels."""
        formats = (form(self._first) for reading in self._readings for form in reading.formats)
        if not (labelled := next((each for each in formats if "labels" in each.inputs[1]), None)):
            return False, False
        is_plain = shifted = False
        (args, kwargs), labels = labelled.inputs, labelled.inputs[1]["labels"]
        with suppress_but_memory(), disturbed(self._model, 0.1):
            outputs = self._run((args, kwargs))
            if labels.ndim == 2 and not labels.is_floating_point():
                # Nothing predicts the first label of a causal model.
                other = torch.cat([(labels[:, :1] == 0).to(labels), labels[:, 1:]], 1)
                changed = self._run((args, kwargs | {"labels": other}))
                shifted = repeats(own_loss(changed), own_loss(outputs))
            if (
                not labels.is_floating_point()
                and entry(outputs, "logits").shape[:-1] == labels.shape
            ):
                value = ClassLoss("loss", classes_last=True, shifted=shifted)(None, outputs, labels)
                is_plain = math.isclose(
                    float(value["loss"]), float(own_loss(outputs)), rel_tol=1e-5
                )
        return is_plain, shifted


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5) or (math.isnan(first) and math.isnan(second))


def _as_keys(form: BatchFormat) -> str:
    def keys(places: Sequence[Any]) -> str:
        each = [p[0] if len(p) == 1 else ".".join(map(str, p)) for p in places]
        return repr(each[0] if len(each) == 1 else each).replace("'", '"')

    sides = {"inputs": form.inputs, "targets": form.targets}
    return ", ".join(f"{side} = {keys(places)}" for side, places in sides.items() if all(places))
