"""Runs a model on a few batches, to find how it is called and how each score combines."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, as_job_error, listed
from landscape_service.core.tensors import widened
from landscape_service.objective import lightning, tree
from landscape_service.objective.batch_format import BatchFormat, entries, entry, places_of
from landscape_service.objective.batches import on_device
from landscape_service.objective.model_call import CallSearch, ModelCall, NoLoss
from landscape_service.objective.objective import (
    Batch,
    BatchKeys,
    Better,
    Combine,
    ModelConventions,
    Objective,
    Placement,
    Reduction,
    Score,
    weight_of,
)
from landscape_service.objective.reduction import ADVICE, ReductionProbe, infer_reductions
from landscape_service.objective.samples import Samples, find_samples
from landscape_service.objective.scores import UserLoss, as_torch_loss, own_loss, repeats, scalars
from landscape_service.objective.seeding import random_state, seed_all
from landscape_service.objective.snapshot import StateWatch
from landscape_service.objective.torch_losses import torch_scores

_OWN_LOSS = (
    'Name the loss under [loss], with combine = "whole" if it needs all the batches at once.'
)


@dataclass(frozen=True)
class _WholeBatch:
    receiver: str

    def __call__(self, batch: Any) -> Batch:
        return Batch(batch, batch)

    def __str__(self) -> str:
        return f"{self.receiver}, on the whole batch"


class ModelTrial:
    def __init__(
        self,
        objective: Objective,
        device: torch.device,
        placement: Placement,
        watch: StateWatch,
        shortened: Callable[[Any], Any],
    ) -> None:
        """It tries what `shortened` leaves of a split's first batch."""
        self.watch = watch
        self.objective, self.scoring, self.placement = objective, objective.scoring, placement
        self.placed = partial(on_device, device=device, on_host=placement.on_host)
        self.split, self.batches = next(iter(objective.splits.items()))
        self._shortened = shortened
        self.first = self.placed(shortened(self.batches[0]))
        may_read_cache = any(
            function is not own_loss and as_torch_loss(function) is None
            for function in (metric.function for metric in self.scoring.metrics.values())
        )
        self.forward: Callable[[Objective, Any], Any] = ModelCall(drops_cache=not may_read_cache)
        self.formats: dict[str, Callable[[Any], Batch]] = {}
        self.is_random, self.notes = False, list[str]()
        self.on_rewind: Callable[[nn.Module], None] = lambda _: None

    def run(self, inputs: Any, forward: Callable[[Objective, Any], Any] | None = None) -> Any:
        """Each time from the same state and seed, so that two runs can be compared."""
        self.watch.rewind()  # Not afterwards: a loss may read what the pass has left behind.
        self.on_rewind(self.objective.model)
        seed_all(0)
        before = random_state()
        with torch.set_grad_enabled(self.scoring.gradients):
            outputs = (forward or self.forward)(self.objective, tree.cloned(inputs))
        self.is_random |= random_state() != before
        return tree.mapped(lambda output: widened(output.detach()), outputs)

    def _keys(self, split: str) -> BatchKeys:
        return self.objective.keys.get(split, BatchKeys())

    def _result(self, scores: Sequence[Score]) -> ModelConventions:
        return ModelConventions(
            self.formats, self.forward, scores, self.is_random, self.placement, self.notes
        )

    def _on_whole_batch(self, who: str, advice: str) -> Any:
        self.formats = dict.fromkeys(self.objective.splits, _WholeBatch(who))
        marks = [tensor.requires_grad for tensor in tree.tensors(self.batches[0])]
        name = "measure" if "loss" in self.scoring.metrics else "loss"
        self.forward = partial(_measure, name, marks if any(marks) else [])
        with as_job_error(f"Evaluating {who} at the model's own weights", advice):
            return self.run(self.first)

    def measured(self) -> ModelConventions:
        measure = self.scoring.measure
        assert measure
        advice = "" if self.scoring.gradients else "If it needs autograd, set gradients = true."
        found = self._on_whole_batch("the measure", advice)
        combine = "sum" if measure.combine == "whole" else measure.combine
        return self._result([self._score("measure", _as_they_are, found, combine)])

    def stepped(self) -> ModelConventions:
        """By a Lightning module's step, which says how each of its metrics combines."""
        model, self.on_rewind = self.objective.model, lightning.start
        who = str(lightning.step_of(model))
        advice = "No Trainer is attached. If the step or its hooks need one, use a [measure]."
        found = self._on_whole_batch(who, advice)
        logged = self.run(self.first, lambda _, batch: lightning.run_step(model, batch))
        names, numbered = logged.stored_names(), self._by_batch_number(found)
        if "loss" in numbered:
            raise JobError(
                f"The loss of {who} depends on the batch's index. Put the index in each batch, "
                "and use a [measure]."
            )
        if not names:
            raise JobError(f"{who} neither logs nor returns a number for each batch. {_OWN_LOSS}")
        kept = {name: stored for name, stored in names.items() if stored not in numbered}
        said: dict[str, Reduction] = {n: "weight" for n in kept.values() if weight_of(n) in found}
        said |= {stored: "sum" for name, stored in kept.items() if name in logged.summed}
        combine: Combine = "sum" if said.keys() == set(kept.values()) else "mean"
        score = self._score("measure", _as_they_are, {n: found[n] for n in kept.values()}, combine)
        score = replace(score, reductions={**score.reductions, **said})
        result = replace(self._result([score]), is_lightning_step=True)
        left_out = [*logged.left_out, *(name for name in names if name not in kept)]
        if logged.is_loss_returned or "loss" not in found:
            self._require_loss_as_logged(result, logged)
        if left_out:
            self.notes.append(f"Not measured: {listed(left_out)}. Add each under [metrics].")
        return result

    def _by_batch_number(self, found: Mapping[str, Tensor]) -> set[str]:
        """The metrics that the step logs otherwise, or not at all, for another batch index."""
        count, differing = max(map(len, self.objective.splits.values())), set()
        is_used = lightning.uses_batch_index(self.objective.model)
        for number in set(range(count) if is_used else [0, count - 1]) - {1}:
            with suppress(Exception):  # Such as a picture for a logger.
                other = self.run(self.first, partial(_step, number))
                differing |= {n for n in found if n not in other or not repeats(found[n], other[n])}
        return differing

    def _require_loss_as_logged(self, inferred: ModelConventions, step: lightning.Logged) -> None:
        """Raises if the loss that is logged after an epoch is not what the steps add up to."""
        model, objective = self.objective.model, replace(self.objective, tried=inferred)
        some = sorted({0, min(1, len(self.batches) - 1), len(self.batches) - 1})
        batches = [self.placed(self.batches[number]) for number in some]
        try:
            logged = self.run(batches, lambda _, each: lightning.logged_at_the_end(model, each))
        except Exception:  # It may need a Trainer.
            logged = {"loss": math.nan} if lightning.may_log_a_loss_at_the_end(model, step) else {}
        if "loss" not in logged:
            return
        if objective.loss == "loss":
            shares = [objective.loss_share(self.run(batch), batch) for batch in batches]
            total, count = (float(sum(column)) for column in zip(*shares, strict=True))
            ours = total / count if objective.is_loss_a_mean else total
            if math.isclose(ours, logged["loss"], rel_tol=1e-5):
                return
        raise JobError(
            f"The module logs its loss only after an epoch, and that is not the mean of what "
            f"{lightning.step_of(model)} returns, or cannot be run without a Trainer. {_OWN_LOSS}"
        )

    def supervised(self, with_loss: bool = True) -> ModelConventions:
        given, is_plain, shifted = self.scoring.metrics, False, False
        names = list(dict.fromkeys(["loss", *given] if with_loss else given))
        search = CallSearch(
            self.objective, self.run, self.batches, self.first, self._keys(self.split)
        )
        if "loss" not in given or isinstance(given["loss"].function, torch.nn.CrossEntropyLoss):
            # Computed by us, it brings accuracy with it, and batches can be split.
            is_plain, shifted = search.own_cross_entropy()

        def scores_of(
            name: str, outputs: Any, targets: Any, classes_last: bool | None = None
        ) -> list[Score]:
            """With no reductions where those are still to be found."""
            function = self.objective.function(name)
            is_torch_loss = is_plain if function is None else as_torch_loss(function) is function
            if is_torch_loss and not (name in given and given[name].combine):
                return torch_scores(name, function, outputs, targets, shifted, classes_last)
            if (function is None or function is own_loss) and own_loss(outputs) is None:
                raise NoLoss(
                    "The job names no loss, and the model returns no `loss` of its own. Add a "
                    "[loss] with a `call`, or a [measure], or put `labels` in the batches of a "
                    "Hugging Face model."
                )
            return [Score(name, _fitting(UserLoss(name), function, outputs, targets), {})]

        def first_value(outputs: Any, targets: Any) -> float:
            with self._blamed(names[0], targets):
                score = scores_of(names[0], outputs, targets, classes_last=True)[0]
                found = score.call(self.objective.function(names[0]), outputs, targets)
                return float(next(iter(found.values()), 0))

        form, outputs = search.choose(first_value)
        self._settle_formats(form, first_value)
        (inputs, targets), scores = form(self.first), []
        classes_last = True if is_plain else self._classes_last(form, outputs)
        for name in names:
            with self._blamed(name, targets):
                outputs = self.run(inputs) if self.watch.has_seen_state else outputs
                before = random_state()
                score, *accuracy = scores_of(name, outputs, targets, classes_last)
                found = score.call(self.objective.function(name), outputs, targets)
                self.is_random |= random_state() != before
                combine = given[name].combine if name in given else None
                scores.append(
                    score if score.reductions else self._score(name, score.call, found, combine)
                )
                scores += accuracy if name == "loss" and "accuracy" not in given else []
        customs = [score.call for score in scores if isinstance(score.call, UserLoss)]
        if all(custom.on_logits for custom in customs) and entry(outputs, "logits") is not None:
            # Whatever else the model returns, such as a cache of keys, need not be kept.
            self.forward = ModelCall(logits_only=True)
            scores = [
                replace(s, call=replace(s.call, on_logits=False))
                if isinstance(s.call, UserLoss)
                else s
                for s in scores
            ]
        return self._result(scores)

    def _blamed(self, name: str, targets: Any) -> Any:
        advice = (
            f"The first batch is {tree.sketch(self.first)}, and its targets were taken to be "
            f"{tree.sketch(targets)}. If they are not, name the batch's `inputs` and `targets`. "
            "A single batch goes in a list: [(inputs, targets)]."
        )
        return as_job_error(f"Evaluating '{name}' at the model's own weights", advice)

    def _settle_formats(self, form: BatchFormat, loss: Callable[[Any, Any], float]) -> None:
        """A split with other keys, or another form, than the first is read for itself."""
        for split, batches in self.objective.splits.items():
            self.formats[split], keys = form, self._keys(split)
            is_alike = entries(batches[0]).keys() == entries(self.first).keys()
            if not is_alike or keys not in (BatchKeys(), self._keys(self.split)):
                search = CallSearch(
                    self.objective,
                    self.run,
                    batches,
                    self.placed(self._shortened(batches[0])),
                    keys,
                )
                self.formats[split] = search.choose(loss)[0]
            is_positional = isinstance(batches[0], list | tuple) and ((),) not in (
                form.inputs,
                form.targets,
            )
            with as_job_error(
                f"Dividing data.{split} into inputs and targets", "Give all batches one form."
            ):
                for number, batch in enumerate(batches):
                    self.formats[split](batch)
                    if is_positional and len(batch) != len(batches[0]):
                        raise JobError(
                            f"Batch {number} of data.{split} is {tree.sketch(batch)}, and the "
                            f"first is {tree.sketch(batches[0])}. Give all batches one form."
                        )

    def _classes_last(self, form: BatchFormat, outputs: Any) -> bool | None:
        """Where the first batch fits either axis, another length of input may tell."""
        logits = outputs if isinstance(outputs, Tensor) else entry(outputs, "logits")
        if not isinstance(logits, Tensor) or logits.ndim < 3 or len(set(logits.shape[1:])) > 1:
            return None
        size, inputs = logits.shape[1], form(self.first).inputs
        others = (
            b
            for b in map(form, self.batches)
            if isinstance(b.targets, Tensor) and b.targets.shape[1:2] != (size,)
        )
        trials = [tree.mapped(lambda t: t.to(logits.device), b.inputs) for b in list(others)[:1]]
        for dim in (1, -1):
            shorten = partial(_shortened, dim=dim, size=size)
            trials.append(tree.mapped(shorten, inputs))
        for trial in trials:
            with suppress(Exception):
                found = self.run(trial)
                shape = (found if isinstance(found, Tensor) else entry(found, "logits")).shape
                if (shape[1] == size) != (shape[-1] == size):
                    return bool(shape[-1] == size)
        return None

    def _score(
        self, key: str, call: Any, found: Mapping[str, Tensor], combine: Combine | None
    ) -> Score:
        names = [name for name in found if name != "weight"]
        if not names:
            raise JobError("The loss or measure returned no metric. Return a scalar or a dict.")
        function = self.objective.function(key)
        higher = getattr(function, "higher_is_better", None)  # As torchmetrics says it.
        better: dict[str, Better] = (
            {} if higher is None else dict.fromkeys(names, "higher" if higher else "lower")
        )
        score = Score(key, call, {}, better | ({"loss": "lower"} if "loss" in names else {}))
        several = [name for name, split in self.objective.splits.items() if len(split) > 1]
        reduction: Reduction
        if combine in ("sum", "whole"):
            reduction = "sum" if combine == "sum" else "whole"
        elif "weight" in found:
            reduction = "weight"
        elif not several:
            reduction = "sum"
        elif combine == "mean":
            reduction = self._samples(key, several)
        else:
            try:
                return self._by_trial(score, names, several)
            except JobError:
                is_torchmetric = hasattr(function, "higher_is_better")
                if self.is_random and not is_torchmetric:
                    raise JobError(
                        f"{listed(names)}: random numbers are drawn, so parts of a batch cannot "
                        f"show how its value combines over several batches. {ADVICE}"
                    ) from None
                if not is_torchmetric:
                    raise
                reduction = "whole"  # Which is what its own `compute` means.
        return replace(score, reductions=dict.fromkeys(names, reduction))

    def _samples(self, key: str, splits: Sequence[str]) -> Samples:
        given = [(name, batch) for name in splits for batch in self.objective.splits[name]]
        targets = [self.formats[name](batch).targets for name, batch in given]
        named = (
            places_of(self.first, "targets", self._keys(self.split).targets)
            if key == "measure"
            else ()
        )
        if samples := find_samples(
            [batch for _, batch in given], targets, named[0] if named else None
        ):
            return samples
        raise JobError(
            f"A batch such as {tree.sketch(self.first)} has entries of several lengths, so its "
            "number of samples is not clear. Name an entry with one item a sample as `targets`, "
            'return that number as "weight" in a dict, or set combine = "sum" or "whole".'
        )

    def _by_trial(self, score: Score, names: Sequence[str], splits: Sequence[str]) -> Score:
        given = [
            (self.formats[name], batch) for name in splits for batch in self.objective.splits[name]
        ]
        samples = self._samples(score.key, splits)
        probe = ReductionProbe(
            self.run, partial(score.call, self.objective.function(score.key)), samples
        )
        reductions = infer_reductions(
            self.objective.model,
            bool(self.objective.half_weights),
            probe,
            names,
            [divide(batch) for divide, batch in given],
            lambda index: given[index][0](self.placed(given[index][1])),
        )
        return replace(score, reductions=reductions, tried_on=samples)


def _shortened(tensor: Tensor, dim: int, size: int) -> Tensor:
    return (
        tensor.narrow(dim, 0, size - 1) if tensor.ndim > 1 and tensor.shape[dim] == size else tensor
    )


def _measure(name: str, requires_grad: list[bool], objective: Objective, batch: Any) -> Any:
    if requires_grad:  # Copying a batch clears these marks.
        for tensor in compress(tree.tensors(batch), requires_grad):
            tensor.requires_grad_()
    measure = objective.scoring.measure
    return scalars(
        (measure.function if measure else lightning.step_values)(objective.model, batch), name
    )


def _step(number: int, objective: Objective, batch: Any) -> Any:
    return scalars(lightning.run_step(objective.model, batch, number).values(), "loss")


def _as_they_are(function: Any, outputs: Any, targets: Any) -> Any:
    return outputs


def _fitting(custom: UserLoss, function: Any, outputs: Any, targets: Any) -> UserLoss:
    """`custom` on the model's outputs or, if it cannot take those, on their logits."""
    try:
        custom(function, outputs, targets)
    except Exception:
        if entry(outputs, "logits") is None:
            raise
        return replace(custom, on_logits=True)
    return custom
