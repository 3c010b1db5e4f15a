"""Attention over short sequences. Queries lie side by side, so softmax never crosses lanes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from landscape_service.evaluate.native.compiling import kernel
from landscape_service.evaluate.native.functions import LOWEST, exp
from landscape_service.evaluate.native.language import (
    Buffer,
    Columns,
    Count,
    Pointer,
    Value,
    Variable,
    at_least,
    at_most,
    loop,
    own_row,
    shared_loop,
    where,
)
from landscape_service.evaluate.native.memory import floats, scratch
from landscape_service.evaluate.native.products import (
    PANEL,
    Rows,
    accumulate,
    dense_rows,
    row_groups,
    transpose,
)

MOST_KEYS = 512  # A head's keys and values then stay in the cache.


class _Heads(NamedTuple):
    start: Buffer
    sample_stride: Count
    head_stride: Count
    stride: Count

    def rows(self, sample: Value, head: Value) -> Rows:
        return Rows(self.start + sample * self.sample_stride + head * self.head_stride, self.stride)


def _heads(tensor: Tensor) -> _Heads:
    tensor = dense_rows(tensor)
    return _Heads(tensor, *tensor.stride()[:3])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """Of [samples, heads, positions, width]. A `mask` has been through `by_key`."""
    (count, heads, queries, depth), (_, shared, keys, width) = query.shape, value.shape
    target = floats(count, queries, heads, width).transpose(1, 2)  # As the next layer wants it.
    added = None if mask is None else _heads(mask.expand(count, heads, keys, -1))
    room = PANEL * (depth + keys + 1)
    _attention(
        *(*map(_heads, (query, key, value, target)), added, 0 if mask is None else mask.shape[-1]),
        *((count, heads, heads // shared, queries, keys, depth, width), Columns.of(width, PANEL)),
        *(is_causal, depth**-0.5 if scale is None else float(scale), scratch(room), room),
    )
    return target


def by_key(mask: Tensor) -> Tensor:
    """What is added to the scores, as [..., keys, queries] with whole panels of queries."""
    mask = torch.atleast_2d(torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    queries = torch.arange(-(-mask.shape[-2] // PANEL) * PANEL).clamp_max(mask.shape[-2] - 1)
    return mask.float().mT.index_select(-1, queries)


@kernel
def _attention(
    query: _Heads,
    key: _Heads,
    value: _Heads,
    target: _Heads,
    mask: _Heads | None,
    masked: Value,
    sizes: list[Value],
    columns: Columns,
    is_causal: bool,
    scale: float,
    memory: Pointer,
    room: Value,
) -> None:
    count, heads, sharing, queries, keys, depth, width = sizes
    panel = Rows(own_row(memory, room), PANEL)
    scores = panel.after(depth)
    inverses = scores.at(keys)
    for lane in loop(PANEL):
        (inverses + lane).store(lane.as_float())
    places = inverses.load(PANEL)

    for pair, _ in shared_loop(count * heads):
        sample, head = pair // heads, pair % heads
        own_keys, own_values = (each.rows(sample, head // sharing) for each in (key, value))
        for first in loop(queries, PANEL):
            stop = at_most(first + PANEL, queries)
            seen = at_most(stop, keys) if is_causal else keys
            transpose(query.rows(sample, head), first, stop, depth, panel.start)
            column = at_most(first, masked - PANEL)  # A mask may be the same for all queries.
            # Above minus infinity, so that a query which sees no key gets zeros, as in torch.
            highest = Variable(LOWEST, PANEL)
            for group in row_groups(0, seen, PANEL):
                sums = [Variable(0.0, PANEL) for _ in group]
                accumulate(sums, list(map(own_keys.at, group)), panel, depth)
                for row, total in zip(group, sums, strict=True):
                    score = total * scale
                    if mask:
                        score += (mask.rows(sample, head).at(row) + column).load(PANEL)
                    if is_causal:
                        score = where(places < (row - first).as_float(), -math.inf, score)
                    scores.at(row).store(score)
                    highest.set(at_least(highest, score))
            total = Variable(0.0, PANEL)
            for row in loop(seen):
                scores.at(row).store(weight := exp(scores.at(row).load(PANEL) - highest))
                total.add(weight)
            inverses.store(1.0 / at_least(total, 0.5))
            found = target.rows(sample, head).after(first)
            for column, lanes in columns.vectors(width):
                values = own_values._replace(start=own_values.start + column)
                for group in row_groups(0, stop - first, lanes):
                    sums = [Variable(0.0, lanes) for _ in group]
                    accumulate(
                        sums, [scores.start + row for row in group], values, seen, step=PANEL
                    )
                    for row, total in zip(group, sums, strict=True):
                        (found.at(row) + column).store(total * (inverses + row).load())
