"""The line or plane through the base and the best mix of three or more fine-tunes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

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
from landscape_service.workers.client import Client

_LEAST_SINE = 1e-3  # Between two changes that count as different directions.

log = logging.getLogger(__name__)


def builder(
    context: SpaceContext, paths: Sequence[Path], anchor: Anchor, read: Reader
) -> SubspaceBuilder:
    """The builder that searches for the best mix, and lays the space through it."""
    loaded, names = context.loaded, short_names(paths)
    if len(set(names)) < len(names):
        raise JobError("space.paths names a fine-tune twice. Give each once.")
    splits = deciding_splits(list(loaded.job.data))
    fingerprint = fingerprint_of([context.settings(), splits], paths, read)

    def built(client: Client, found: Mapping[str, Json] | None) -> Subspace:
        """The space through a mix that has been `found`, or else that a search finds."""
        client.try_the_model()
        statistics = moving_statistics(loaded, anchor, client)
        base = {**anchor.parameters, **anchor.buffers(statistics)}
        logarithmic = frozenset(name for name in statistics if name.endswith("_var"))
        states = reachable(client, anchor, read_each(paths, read))
        each = [
            task_vector(base, state, adapter_factors(path), logarithmic)
            for state, path in zip(states, paths, strict=True)
        ]
        for name, vector in zip(names, each, strict=True):
            if anchor.parameters.keys().isdisjoint(vector):
                raise unchanged_error(name)
        vectors = TaskVectors(each, logarithmic)
        goal = Goal.of(client.objective, loaded.job.better)
        if found is None:
            log.info(
                "Searching for the mix of %d fine-tunes with the best %s.", len(names), goal.name
            )
            journal = Journal(context.output, digest([fingerprint, goal.name, goal.sign]))
            with announced("Searching"):
                found = MixSearch(MixScorer(client, vectors), goal, client.objective, journal).run(
                    names
                )
        with span_of(anchor, [], statistics) as span:
            mixes = _Mixes(span, lambda coefficients: vectors.state_at(base, coefficients.tolist()))
            return _space_through(mixes, names, found, context.axes)

    def without_search(client: Client, earlier: Space | None) -> Subspace:
        stand_in = {"coefficients": dict.fromkeys(names, 1 / len(names))}
        return built(client, earlier.facts["search"] if earlier else stand_in)

    return SubspaceBuilder(
        fingerprint,
        lambda client: built(client, None),
        made_from=splits,
        without_search=without_search,
    )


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
