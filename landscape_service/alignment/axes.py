"""Which indices of a dimension can be permuted together.

An axis is a *group* of interchangeable units, or is made of smaller axes: side by side as `cat`
leaves them (a sum), or nested as `flatten` does (a product). A group is split only when some
operation needs that.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from landscape_service.core.grid import Integers

Kind = Literal["sum", "product"]


@dataclass(eq=False)
class UnitAxis:
    """The units along one dimension of a tensor. Axes that are tied form a union-find set."""

    size: int
    pinned: str | None = None
    """What keeps its units in place, if anything does."""
    kind: Kind | None = None
    """How its parts make it up. A group has no parts, and no kind."""
    parts: Sequence["UnitAxis"] = ()
    parent: "UnitAxis | None" = None
    """An axis that it has been tied to."""

    @property
    def root(self) -> "UnitAxis":
        """The axis that stands for this one and all that are tied to it."""
        root = self
        while root.parent:
            root = root.parent
        if root is not self:
            self.parent = root
        return root


def joined(parts: Sequence[UnitAxis], kind: Kind) -> UnitAxis:
    """The axis that `parts` make up, side by side or nested."""
    combine = sum if kind == "sum" else math.prod
    neutral_size = combine([])
    kept = [part for part in parts if part.size != neutral_size]
    if not kept:
        return UnitAxis(neutral_size)
    if len(kept) == 1:
        return kept[0]
    return UnitAxis(combine([part.size for part in kept]), kind=kind, parts=kept)


def pin(axis: UnitAxis, cause: str) -> None:
    """Keeps all the units of `axis` in place. An earlier cause stays."""
    axis = axis.root
    if not axis.pinned:
        axis.pinned = cause
        for part in axis.parts:
            pin(part, cause)


def tie(first: UnitAxis, second: UnitAxis, cause: str) -> None:
    """Makes two axes be permuted alike. Where their structures clash, `cause` pins them."""
    first, second = first.root, second.root
    if first.parts and not second.parts:
        first, second = second, first
    if first is second or first.size <= 1:
        return
    if not first.kind:
        first.parent = second
        if first.pinned:
            pin(second, first.pinned)
        return
    sizes = [part.size for part in first.parts]
    parts = first.parts
    counterparts = regrouped([second], sizes, first.kind, cause)
    for part, counterpart in zip(parts, counterparts, strict=True):
        tie(part, counterpart, cause)


def regrouped(
    axes: Sequence[UnitAxis], sizes: Sequence[int], kind: Kind, cause: str
) -> list[UnitAxis]:
    """The same units in axes of other sizes, as `split` or `reshape` gives them."""
    waiting = deque(axes)
    take = _take_sum if kind == "sum" else _take_product
    return [take(waiting, size, cause) for size in sizes]


def _take_sum(waiting: deque[UnitAxis], size: int, cause: str) -> UnitAxis:
    """Takes axes from the front of `waiting` until their sizes add up to `size`."""
    taken = []
    while size != 0:
        axis = waiting.popleft().root
        if axis.kind == "sum":
            waiting.extendleft(reversed(axis.parts))
        elif axis.size <= size:
            taken.append(axis)
            size -= axis.size
        else:
            parts = _split(axis, (size, axis.size - size), "sum", cause)
            waiting.extendleft(reversed(parts))
    return joined(taken, "sum")


def _take_product(waiting: deque[UnitAxis], size: int, cause: str) -> UnitAxis:
    """Takes axes from the front of `waiting` until their sizes multiply to `size`."""
    taken = []
    while size != 1:
        axis = waiting.popleft().root
        if axis.kind == "product":
            waiting.extendleft(reversed(axis.parts))
        elif size % axis.size == 0:
            taken.append(axis)
            size //= axis.size
        elif axis.size % size == 0:
            parts = _split(axis, (size, axis.size // size), "product", cause)
            waiting.extendleft(reversed(parts))
        else:  # Neither size divides the other, so the units of two axes get mixed.
            mixed = joined([axis, waiting.popleft()], "product")
            pin(mixed, cause)
            waiting.appendleft(UnitAxis(mixed.size, cause))
    return joined(taken, "product")


def _split(axis: UnitAxis, sizes: Sequence[int], kind: Kind, cause: str) -> list[UnitAxis]:
    """Divides a group into parts. An axis that is already divided the other way is pinned."""
    if axis.kind:
        pin(axis, cause)
    parts = [UnitAxis(size, axis.pinned) for size in sizes]
    if not axis.pinned:
        axis.kind = kind
        axis.parts = parts
    return parts


def groups_in(axis: UnitAxis, is_inner: bool = False) -> Iterator[tuple[UnitAxis, Integers, bool]]:
    """Each group with its units' indices [units, places], and whether it repeats inside another."""
    axis = axis.root
    if not axis.parts:
        if axis.size > 1:
            yield axis, np.arange(axis.size)[:, None], is_inner
        return
    for number, part in enumerate(axis.parts):
        indices = _indices_of_part(axis, number)
        outer_parts = axis.parts[:number] if axis.kind == "product" else ()
        has_free_outer = any(not outer.root.pinned for outer in outer_parts)
        for group, within_part, is_group_inner in groups_in(part, is_inner or has_free_outer):
            yield group, indices[within_part].reshape(group.size, -1), is_group_inner


def _indices_of_part(axis: UnitAxis, number: int) -> Integers:
    """Where along `axis` each index of one of its parts lies: [the part's size, places]."""
    sizes = [part.size for part in axis.parts]
    if axis.kind == "sum":
        return np.arange(sizes[number])[:, None] + sum(sizes[:number])
    nested = np.arange(axis.size).reshape(sizes)
    return np.moveaxis(nested, number, 0).reshape(sizes[number], -1)
