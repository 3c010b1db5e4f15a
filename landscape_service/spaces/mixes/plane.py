"""The line or plane through the base and the best mix of three or more fine-tunes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from landscape_service.checkpoints.library_names import adapter_factors
from landscape_service.console.progress import announced
from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.objective.digests import digest
from landscape_service.spaces.anchor import Anchor
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder
from landscape_service.spaces.mixes.scoring import MixScorer
from landscape_service.spaces.mixes.search import (
    BASE,
    BEST_MIX,
    EQUAL_MIX,
    Goal,
    MixSearch,
    deciding_splits,
)
from landscape_service.spaces.mixes.task_vectors import TaskVectors, task_vector
from landscape_service.spaces.span import Span, span_of
from landscape_service.spaces.through_checkpoints import (
    Reader,
    StateDict,
    fingerprint_of,
    moving_statistics,
    reachable,
    read_each,
    short_names,
    unchanged_error,
)
from landscape_service.store.journal import Journal
from landscape_service.store.location import Location
from landscape_service.store.store import Store
from landscape_service.workers.client import Client

_LEAST_SINE = 1e-3  # Between two changes that count as different directions.


def builder(
    context: SpaceContext, paths: Sequence[Path], anchor: Anchor, read: Reader
) -> SubspaceBuilder:
    """The builder that searches for the best mix, and lays the space through it."""
    merge = _Merge(context, paths, anchor, read, fingerprint_of(context.settings(), paths, read))
    if len(set(merge.names)) < len(paths):
        raise JobError("space.paths names a fine-tune twice. Give each once.")
    return SubspaceBuilder(
        merge.fingerprint,
        merge.searched,
        made_from=deciding_splits(list(context.loaded.job.data)),
        still_holds=merge.has_goal_of,
        remeasured=merge.remeasured,
        without_search=merge.without_search,
    )


@dataclass(frozen=True)
class _Merge:
    """The fine-tunes of one job, and the ways to make its space."""

    context: SpaceContext
    paths: Sequence[Path]
    anchor: Anchor
    read: Reader
    fingerprint: str

    @property
    def names(self) -> list[str]:
        return short_names(self.paths)

    def searched(self, client: Client) -> Subspace:
        """The space through the best mix that a search finds."""
        vectors = self._task_vectors(client)
        search = self._search(client, vectors, self.context.output)
        with announced("Searching"):
            found = search.run()
        return self._through(client, vectors, found)

    def without_search(self, client: Client, earlier: Space | None) -> Subspace:
        """The space through an `earlier` one's mix, or else through the equal mix."""
        stand_in = {"coefficients": dict.fromkeys(self.names, 1 / len(self.paths))}
        found = earlier.facts["search"] if earlier else stand_in
        return self._through(client, self._task_vectors(client), found)

    def has_goal_of(self, older: Store, same_scores: Sequence[str]) -> bool:
        """Whether an older store's search was by the same metric, on the same splits."""
        job, parts = self.context.loaded.job, older.header.fingerprints
        splits = [part.removeprefix("data.") for part in parts if part.startswith("data.")]
        had_own_accuracy = "accuracy" in (older.header.job or {}).get("metrics", {})
        if ("accuracy" in job.metrics or had_own_accuracy) and "accuracy" not in same_scores:
            return False
        ways = (
            (older.header.better.get(f"{splits[0]}_{name}", way), way)
            for name, way in job.better.items()
        )
        is_same_way = all(before == now for before, now in ways)
        return is_same_way and {*deciding_splits(splits)} == {*deciding_splits(list(job.data))}

    def remeasured(self, client: Client, space: Space) -> Space:
        """The space, with its best mix and the baselines measured on this job's splits."""
        found = space.facts["search"]
        search = self._search(client, self._task_vectors(client), None)
        mixes = search.comparison(np.array(list(found["coefficients"].values())))
        return replace(space, facts=space.facts | {"search": found | {"mixes": mixes}})

    def _statistics(self, client: Client) -> list[str]:
        client.try_the_model()
        return moving_statistics(self.context.loaded, self.anchor, client)

    def _base(self, statistics: Sequence[str]) -> dict[str, Tensor]:
        return {**self.anchor.parameters, **self.anchor.buffers(statistics)}

    def _task_vectors(self, client: Client) -> TaskVectors:
        """Reads the fine-tunes, one at a time."""
        statistics = self._statistics(client)
        base = self._base(statistics)
        logarithmic = frozenset(name for name in statistics if name.endswith("_var"))
        states = reachable(client, self.anchor, read_each(self.paths, self.read))
        vectors = []
        for state, path, name in zip(states, self.paths, self.names, strict=True):
            vectors.append(task_vector(base, state, adapter_factors(path), logarithmic))
            if self.anchor.parameters.keys().isdisjoint(vectors[-1]):
                raise unchanged_error(name)
        return TaskVectors(vectors, logarithmic)

    def _search(self, client: Client, vectors: TaskVectors, output: Location | None) -> MixSearch:
        goal = Goal.of(client.objective, self.context.loaded.job.better)
        journal = Journal(output, digest([self.fingerprint, goal.metric, goal.splits, goal.sign]))
        return MixSearch(MixScorer(client, vectors), self.names, goal, client.objective, journal)

    def _through(self, client: Client, vectors: TaskVectors, found: Mapping[str, Json]) -> Subspace:
        """The space through a mix that has been `found`."""
        statistics = self._statistics(client)
        base = self._base(statistics)
        with span_of(self.anchor, [], statistics) as span:
            mixes = _Mixes(span, lambda coefficients: vectors.state_at(base, coefficients.tolist()))
            return _space_through(mixes, self.names, found, self.context.axes)


class _Mixes:
    """Some mixes, as offsets from the base in weight space."""

    def __init__(self, span: Span, state_at: Callable[[Floats], StateDict]) -> None:
        self.span, self._state_at = span, state_at
        self.names: list[str] = []
        self.coefficients: list[Floats] = []

    def add(self, name: str, coefficients: Floats) -> int:
        """Adds a mix, and returns its number."""
        self.span.add(self._state_at(coefficients))
        self.names.append(name)
        self.coefficients.append(coefficients)
        return len(self.names) - 1

    def are_independent(self, *numbers: int) -> bool:
        """Whether these mixes span as many dimensions as there are of them."""
        gram = self.span.gram()[np.ix_(numbers, numbers)]
        return bool(np.linalg.det(gram) > _LEAST_SINE**2 * np.diag(gram).prod())


def _space_through(
    mixes: _Mixes, names: Sequence[str], found: Mapping[str, Json], axes: int
) -> Subspace:
    """Lays x through the best mix, and y at a right angle to it, towards the equal mix."""
    best = mixes.add(BEST_MIX, np.array(list(found["coefficients"].values())))
    equal = mixes.add(EQUAL_MIX, np.full(len(names), 1 / len(names)))
    chosen = _axis_mixes(mixes, names, best, equal)[:axes]
    if len(chosen) < axes:
        raise JobError("The fine-tunes all change the base along one line. Sweep x alone.")
    gram = mixes.span.gram()
    # In units of the first one's length, so that a step is equally long on both axes.
    positions = np.linalg.cholesky(gram[np.ix_(chosen, chosen)] / gram[chosen[0], chosen[0]])
    mixing = np.linalg.solve(positions, np.eye(len(gram))[chosen])
    places = gram @ mixing.T / gram[chosen[0], chosen[0]]
    landmarks = [{"name": BASE, **dict.fromkeys("xy"[:axes], 0.0)}]
    for number, name in enumerate(mixes.names):
        length, within = (
            gram[number, number],
            (places[number] ** 2).sum() * gram[chosen[0], chosen[0]],
        )
        if length - within <= _LEAST_SINE**2 * length:
            _mark(landmarks, name, (places[number].round(9) + 0.0).tolist())
    first, *second = (_with_article(mixes.names[number]) for number in chosen)
    labels = [f"from the base (0) to {first} (1)", *(f"towards {name}" for name in second)]
    along_axes = (mixing @ np.array(mixes.coefficients)).tolist()
    facts = {"search": {**found, "axes": along_axes}}
    space = Space("merge", labels, [0.0] * axes, landmarks, isometric=True, facts=facts)
    return mixes.span.subspace(mixing, space)


def _axis_mixes(mixes: _Mixes, names: Sequence[str], best: int, equal: int) -> list[int]:
    """Up to two independent mixes for x and y. A fine-tune stands in for one that is not."""
    chosen = [best] if mixes.are_independent(best) else []
    if mixes.are_independent(*chosen, equal):
        chosen.append(equal)
    for name, unit in zip(names, np.eye(len(names)), strict=True):
        if len(chosen) < 2 and mixes.are_independent(*chosen, number := mixes.add(name, unit)):
            chosen.insert(0 if chosen == [equal] else len(chosen), number)
    return chosen


def _with_article(name: str) -> str:
    return f"the {name}" if name in (BEST_MIX, EQUAL_MIX) else name


def _mark(landmarks: list[dict[str, Json]], name: str, place: Sequence[float]) -> None:
    """Adds a landmark, or its name to one that lies there already."""
    at = dict(zip("xy", place, strict=False))
    for landmark in landmarks:
        if all(abs(landmark[axis] - value) < 1e-6 for axis, value in at.items()):
            landmark["name"] += f" = {name}"
            return
    landmarks.append({"name": name, **at})
