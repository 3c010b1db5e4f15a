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
    size: int
    pinned: str | None = None
    """What keeps its units in place, if anything does."""
    kind: Kind | None = None
    parts: Sequence["UnitAxis"] = ()
    same: "UnitAxis | None" = None

    @property
    def root(self) -> "UnitAxis":
        axis = self
        while axis.same:
            axis = axis.same
        self.same = None if axis is self else axis
        return axis


def joined(parts: Sequence[UnitAxis], kind: Kind) -> UnitAxis:
    total = sum if kind == "sum" else math.prod
    kept = [part for part in parts if part.size != total([])]
    if len(kept) <= 1:
        return kept[0] if kept else UnitAxis(total([]))
    return UnitAxis(total([part.size for part in kept]), kind=kind, parts=kept)


def pin(axis: UnitAxis, cause: str) -> None:
    if not (axis := axis.root).pinned:
        axis.pinned = cause
        for part in axis.parts:
            pin(part, cause)


def tie(first: UnitAxis, second: UnitAxis, cause: str) -> None:
    """They must be permuted alike. Where their structures clash, `cause` pins them."""
    first, second = sorted((first.root, second.root), key=lambda axis: bool(axis.parts))
    if first is second or first.size <= 1:
        return
    if not first.kind:
        first.same = second
        if first.pinned:
            pin(second, first.pinned)
        return
    sizes = [part.size for part in first.parts]
    for ours, theirs in zip(
        first.parts, regrouped([second], sizes, first.kind, cause), strict=True
    ):
        tie(ours, theirs, cause)


def regrouped(
    axes: Sequence[UnitAxis], sizes: Sequence[int], kind: Kind, cause: str
) -> list[UnitAxis]:
    """The same units in axes of other sizes, as `split` or `reshape` gives them."""
    waiting, found, is_sum = deque(axes), [], kind == "sum"
    for size in sizes:
        taken = []
        while size != (0 if is_sum else 1):
            axis = waiting.popleft().root
            if axis.kind == kind:
                waiting.extendleft(reversed(axis.parts))
            elif axis.size <= size if is_sum else size % axis.size == 0:
                taken.append(axis)
                size = size - axis.size if is_sum else size // axis.size
            elif is_sum or axis.size % size == 0:
                rest = axis.size - size if is_sum else axis.size // size
                waiting.extendleft(reversed(_split(axis, (size, rest), kind, cause)))
            else:
                pin(both := joined([axis, waiting.popleft()], kind), cause)
                waiting.appendleft(UnitAxis(both.size, cause))
        found.append(joined(taken, kind))
    return found


def _split(axis: UnitAxis, sizes: Sequence[int], kind: Kind, cause: str) -> list[UnitAxis]:
    if axis.kind:
        pin(axis, cause)
    parts = [UnitAxis(size, axis.pinned) for size in sizes]
    if not axis.pinned:
        axis.kind, axis.parts = kind, parts
    return parts


def groups_in(axis: UnitAxis, is_inner: bool = False) -> Iterator[tuple[UnitAxis, Integers, bool]]:
    """Each group with its units' indices [units, places], and whether it repeats inside another."""
    if not (axis := axis.root).parts:
        if axis.size > 1:
            yield axis, np.arange(axis.size)[:, None], is_inner
        return
    sizes = [part.size for part in axis.parts]
    for number, part in enumerate(axis.parts):
        if axis.kind == "sum":
            indices = np.arange(part.size)[:, None] + sum(sizes[:number])
        else:
            indices = np.moveaxis(np.arange(axis.size).reshape(sizes), number, 0).reshape(
                part.size, -1
            )
        has_outer = axis.kind == "product" and not all(p.root.pinned for p in axis.parts[:number])
        for group, own, inner in groups_in(part, is_inner or has_outer):
            yield group, indices[own].reshape(group.size, -1), inner
