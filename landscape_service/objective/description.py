"""What was inferred about a job, in words that a user can confirm at a glance."""

from collections.abc import Mapping

from landscape_service.objective.objective import Objective
from landscape_service.objective.reduction import describe
from landscape_service.objective.samples import find_samples
from landscape_service.objective.scores import ClassLoss


def describe_split(objective: Objective, split: str) -> str:
    form, batches = objective.inferred.formats[split], objective.splits[split]
    targets = [objective.loss_score.own(form(batch).targets) for batch in batches]
    samples = find_samples(batches, targets, None)
    count = f"{sum(map(samples, targets)):,} samples in " if samples else ""
    return f"{count}{len(batches):,} batch{'es' * (len(batches) > 1)}; {form}"


def describe_metrics(objective: Objective, better: Mapping[str, str]) -> dict[str, str]:
    has_several = any(len(split) > 1 for split in objective.splits.values())
    found = {}
    for score in objective.inferred.scores:
        for name, reduction in score.reductions.items():
            how = describe(reduction) if has_several else "of the one batch"
            if isinstance(classes := getattr(score.call, "__self__", score.call), ClassLoss):
                how = classes.describe(is_mean=reduction != "sum")
            way = (
                f"{better[name]} is better"
                if name in better
                else "[better] does not say which way is"
            )
            found[name] = f"{how}; {way}"
    return found
