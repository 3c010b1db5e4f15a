"""What a job has in common with an older store: its directions, and which of its values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from landscape_service.core.errors import AnotherJob, JobError
from landscape_service.job.file import validated
from landscape_service.job.identity import (
    RUN_AFRESH,
    SCORES,
    Identity,
    scores_digest,
)
from landscape_service.job.loading import LoadedJob, described
from landscape_service.job.schema import SweepJob
from landscape_service.objective.objective import Objective
from landscape_service.spaces.builder import SubspaceBuilder
from landscape_service.store.store import Store

_WITHOUT_REUSE = "Undo the change, or run the job without reusing that store."


class NotReusable(JobError):
    """An older store is of another model, space or numerics, or has no split in common."""


@dataclass(frozen=True)
class Overlap:
    """An older store of the same model, space and numerics."""

    store: Store
    splits: list[str]
    """The splits whose values still hold."""
    scores: list[str]
    """The keys of the loss, the measure and the metrics that are the same."""
    has_directions: bool
    """Whether its directions still hold. They do not if what they were made from has changed."""
    has_curvature: bool
    """Whether its curvature is the one that the job asks for."""
    has_all: bool
    """Whether it has every split and every score of the job."""

    def columns(self, objective: Objective, curvature: Sequence[str]) -> list[str]:
        """The job's columns that the store holds. `curvature` names those of the curvature."""
        scores = objective.inferred.scores
        metrics = [
            name for score in scores if score.key in self.scores for name in score.reductions
        ]
        names = [f"{split}_{metric}" for split in self.splits for metric in metrics]
        names += curvature if self.has_curvature else []
        return [name for name in names if name in self.store.header.metrics]


def obstacles(loaded: LoadedJob[SweepJob], identity: Identity, older: Store) -> list[str]:
    """The differences for which the job can take nothing from this store."""
    stored = older.header.fingerprints
    found = identity.obstacles_to_reuse(stored)
    if len(older.grid.axes) != len(loaded.job.grid.axes):
        found.append("the number of axes")
    same = [key for key in _same_tables(loaded, identity, older) if key in ("loss", "measure")]
    if calls := [key for key in same if key in loaded.job.calls]:
        found += identity.changed_code(stored, calls)
    return list(dict.fromkeys(found))


def refusal(older: Store, differences: Sequence[str]) -> NotReusable:
    return NotReusable(
        f"{older.location} cannot be reused; these differ: {', '.join(differences)}. "
        f"{_WITHOUT_REUSE}"
    )


@contextmanager
def refused_as_reuse() -> Iterator[None]:
    """Rewords the refusals of a resume, for a store that is only read."""
    try:
        yield
    except AnotherJob as error:
        text = str(error).replace("belongs to a different job", "cannot be reused")
        raise JobError(text.replace(RUN_AFRESH, _WITHOUT_REUSE)) from None


def overlap_with(
    older: Store,
    loaded: LoadedJob[SweepJob],
    identity: Identity,
    objective: Objective,
    builder: SubspaceBuilder,
    unrepeatable: Sequence[str],
) -> Overlap:
    """Compares a job with a store that has no `obstacles`."""
    job, stored = loaded.job, older.header.fingerprints
    changed = identity.changed_parts(stored)
    before = _job_of(older, job)

    def is_same_split(name: str) -> bool:
        key = f"data.{name}"
        if name in unrepeatable and identity.changed_code(stored, [key]):
            return False  # Its contents differ each time, so only its code can tell.
        return key not in changed and _keys_of(job, name) == _keys_of(before, name)

    splits = list(filter(is_same_split, job.data))
    scores = [
        key
        for key in _same_tables(loaded, identity, older)
        if key not in job.metrics or not identity.changed_code(stored, [f"metrics.{key}"])
    ]
    is_same_loss = "loss" in scores and (job.loss is not None or "measure" in scores)
    has_statistics = objective.batchnorm_split in (None, *splits)
    has_directions = not builder.made_from or (
        is_same_loss and has_statistics and set(builder.made_from) <= set(splits)
    )
    has_directions = has_directions and builder.still_holds(older, scores)
    keys = {*job.metrics, *(["measure"] if job.measure else [])}
    if not (has_directions and has_statistics and (is_same_loss or keys.intersection(scores))):
        splits = []
    is_curved_alike = False
    if job.curvature and "curvature" not in changed:
        # Its split may be the default, which a new split can change. The columns then differ.
        is_curved_alike = job.curved_split(job.curvature.split, "curvature") in splits
    has_all = is_same_loss and keys <= set(scores) and len(splits) == len(job.data)
    return Overlap(older, splits, scores, has_directions, is_curved_alike and is_same_loss, has_all)


def _job_of(older: Store, otherwise: SweepJob) -> SweepJob:
    """The job that made a store. One of live objects records none, and counts as `otherwise`."""
    document = older.header.job
    return validated(document, SweepJob, f"the job in {older.location}") if document else otherwise


def _keys_of(job: SweepJob, split: str) -> object:
    table = job.data.get(split)
    return table and (table.inputs, table.targets)


def _same_tables(loaded: LoadedJob[SweepJob], identity: Identity, older: Store) -> list[str]:
    """The keys of the scores whose tables are those of the store's job, or are absent in both.

    Live functions have no tables, so only their values can tell whether they are the same.
    """
    job, stored = loaded.job, older.header.fingerprints
    if SCORES not in identity.changed_parts(stored):
        return list({"loss", "measure", *loaded.given.scoring.metrics})
    before = _job_of(older, job)
    if scores_digest(before) != stored.get(SCORES):  # A file among its arguments has changed.
        return []
    tables = [
        {"loss": each.loss, "measure": each.measure, **each.metrics} for each in (job, before)
    ]
    now, then = map(described, tables)
    return [key for key in now if key in then and now[key] == then[key]]
