"""Matches an optimiser's nameless parameters to a model's, by their shapes and their order."""

from collections import Counter
from collections.abc import Sequence

Shape = tuple[int, ...]
Matching = dict[tuple[int, int], int]
"""For a group's number and a place in it, the number of the model's parameter."""

_MOST_PARTIAL_MATCHINGS = 2000
_Pairs = tuple[tuple[tuple[int, int], int], ...]


def matchings(
    groups: Sequence[Sequence[Shape | None]], model: Sequence[Shape]
) -> list[Matching] | None:
    """Up to two different ways in which the groups fit the model, or None if there are very many.

    Each group is taken to list its parameters in the model's order, unless their shapes alone tell
    them apart. A shape of None is not known, and fits any parameter.
    """
    known = {
        (g, s): shape
        for g, group in enumerate(groups)
        for s, shape in enumerate(group)
        if shape is not None
    }
    counts = Counter(model)
    if all(counts[shape] == 1 for shape in known.values()) and len({*known.values()}) == len(known):
        return [{place: model.index(shape) for place, shape in known.items()}]
    spare = len(model) - sum(map(len, groups))
    # By how many of each group's parameters have been placed: up to two ways to get there.
    ways: dict[tuple[int, ...], set[_Pairs]] = {(0,) * len(groups): {()}}
    for number, shape in enumerate(model):
        following: dict[tuple[int, ...], set[_Pairs]] = {}
        for placed, earlier in ways.items():
            if number - sum(placed) < spare:  # The optimiser may lack this parameter.
                following.setdefault(placed, set()).update(earlier)
            for group, slot in enumerate(placed):
                if slot < len(groups[group]) and groups[group][slot] in (shape, None):
                    pair = (((group, slot), number),) if (group, slot) in known else ()
                    after = (*placed[:group], slot + 1, *placed[group + 1 :])
                    following.setdefault(after, set()).update(way + pair for way in earlier)
        if len(following) > _MOST_PARTIAL_MATCHINGS:
            return None
        ways = {placed: set(sorted(found)[:2]) for placed, found in following.items()}
    return [dict(way) for way in ways.get(tuple(map(len, groups)), ())]
