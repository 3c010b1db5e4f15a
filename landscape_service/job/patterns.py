"""Paths with `{fields}`, such as `ck/{optimiser}/step_{step}.pt`, and the files that they match."""

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.job.fetching import Inputs, natural_order
from landscape_service.job.fields import FIELD
from landscape_service.store.matrix import Label, Labels
from landscape_service.store.urls import is_url

MAX_MEMBERS = 10_000
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?(e[-+]?\d{1,2})?", re.ASCII)

FieldTexts = dict[str, str]
"""What each field of a pattern stands for in one path."""


@dataclass(frozen=True)
class PathPatterns:
    """The keys of a matrix whose paths have fields, and the combinations that exist on disk."""

    by_key: Mapping[str, Json]
    """Each key's pattern, or its list of them."""
    labels: dict[str, list[Label]]
    """Each field's labels, in order."""
    found: Mapping[tuple[Label, ...], FieldTexts]
    """The texts of each combination of labels for which every path exists."""

    def values_at(self, labels: Labels) -> dict[str, Json] | None:
        """Each key's value for one member, or None if there is no such combination."""
        texts = self.found.get(tuple(labels[field] for field in self.labels))
        if texts is None:
            return None

        def filled(value: Json) -> Json:
            if isinstance(value, list):
                return list(map(filled, value))
            return FIELD.sub(lambda field: texts[field[1]], value)

        return {key: filled(value) for key, value in self.by_key.items()}


def path_patterns(by_key: Mapping[str, Json], inputs: Inputs) -> PathPatterns:
    """Finds what these keys' patterns match. A field that several have is the same in all."""
    matches = []
    for key, value in by_key.items():
        patterns = value if isinstance(value, list) else [value]
        matches += [_matches(key, pattern, inputs) for pattern in patterns if FIELD.search(pattern)]
    rows = reduce(_joined, matches, [FieldTexts()])
    if not rows:
        raise JobError(
            f"The paths of matrix.{' and matrix.'.join(by_key)} have no fields in common."
        )
    labels = {field: _labels(field, {row[field] for row in rows}) for field in rows[0]}
    found = {tuple(labels[field][row[field]] for field in labels): row for row in rows}
    return PathPatterns(by_key, {field: [*each.values()] for field, each in labels.items()}, found)


def as_glob(pattern: str) -> str:
    """The pattern with a `*` for each field."""
    return FIELD.sub("*", pattern)


def _matches(key: str, pattern: str, inputs: Inputs) -> list[FieldTexts]:
    """What the fields stand for, in each path that the pattern matches."""
    if re.search("[{}]", as_glob(pattern)):
        raise JobError(f"matrix.{key}: a field is a plain name in braces, such as {{step}}.")
    normal = pattern if is_url(pattern) else os.path.normpath(os.path.expanduser(pattern))
    longest, shortest = _expression(normal, "+"), _expression(normal, "+?")
    rows = {}
    for path in inputs.matches(re.sub(r"\*+", "*", as_glob(normal))):
        if not (match := longest.fullmatch(path)):
            continue
        other = shortest.fullmatch(path)
        if other and other.groupdict() != match.groupdict():
            raise JobError(
                f"matrix.{key}: {path} can be read as {match.groupdict()} or as "
                f"{other.groupdict()}. Write out more of the path between the fields."
            )
        rows[match.groups()] = match.groupdict()
    if not rows:
        raise JobError(f"matrix.{key}: no file matches {pattern}. Check the pattern.")
    return list(rows.values())


def _expression(pattern: str, repeat: str) -> re.Pattern[str]:
    """A regular expression with a group for each field, which takes letters by this quantifier."""
    parts, seen = [], set()
    for number, part in enumerate(FIELD.split(pattern)):
        if number % 2 == 0:
            parts.append(re.escape(part).replace(r"\*", "[^/]*").replace(r"\?", "[^/]"))
        else:
            parts.append(f"(?P={part})" if part in seen else f"(?P<{part}>[^/]{repeat})")
            seen.add(part)
    return re.compile("".join(parts))


def _joined(left: list[FieldTexts], right: list[FieldTexts]) -> list[FieldTexts]:
    """Every union of a row of each that agree on the fields that both have."""
    shared = left[0].keys() & right[0].keys() if left else set()
    by_shared: dict[tuple[str, ...], list[FieldTexts]] = {}
    for row in right:
        by_shared.setdefault(tuple(row[field] for field in shared), []).append(row)
    pairs = ((a, b) for a in left for b in by_shared.get(tuple(a[field] for field in shared), ()))
    return [a | b for a, b in itertools.islice(pairs, MAX_MEMBERS + 1)]


def _labels(field: str, texts: set[str]) -> dict[str, Label]:
    """The label of each text of a field, in order. They are numbers if all of them can be."""
    if not all(map(_NUMBER.fullmatch, texts)):
        return {text: text for text in sorted(texts, key=lambda each: (natural_order(each), each))}
    numbers = {text: float(text) if re.search("[.e]", text) else int(text) for text in texts}
    ordered = sorted(numbers, key=lambda text: (numbers[text], text))
    for first, second in itertools.pairwise(ordered):
        if numbers[first] == numbers[second]:
            raise JobError(
                f"{{{field}}} is {first} in one path and {second} in another, which are the same "
                "number. Rename one of them."
            )
    return {text: numbers[text] for text in ordered}
