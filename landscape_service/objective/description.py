"""What was inferred about a job, in words that a user can confirm at a glance."""

from collections.abc import Mapping

from landscape_service.objective.objective import Objective
from landscape_service.objective.reduction import describe
from landscape_service.objective.samples import find_samples
from landscape_service.objective.scores import class_loss_of


def describe_split(objective: Objective, split: str) -> str:
    """Says how many samples and batches a split has, and how the model is called on them."""
    divide = objective.inferred.formats[split]
    batches = objective.splits[split]
    targets = [objective.loss_score.own(divide(batch).targets) for batch in batches]
    samples = find_samples(batches, targets, None)
    count = f"{sum(map(samples, targets)):,} samples in " if samples else ""
    noun = "batches" if len(batches) > 1 else "batch"
    return f"{count}{len(batches):,} {noun}; {divide}"


def describe_metrics(objective: Objective, better: Mapping[str, str]) -> dict[str, str]:
    """Says of each metric how its batches combine, and which way is better."""
    has_several_batches = any(len(split) > 1 for split in objective.splits.values())
    descriptions = {}
    for score in objective.inferred.scores:
        classes = class_loss_of(score)
        for name, reduction in score.reductions.items():
            if classes is not None:
                how = classes.describe(is_mean=reduction != "sum")
            elif has_several_batches:
                how = describe(reduction)
            else:
                how = "of the one batch"
            if name in better:
                descriptions[name] = f"{how}; {better[name]} is better"
            else:
                descriptions[name] = f"{how}; [better] does not say which way is"
    return descriptions
