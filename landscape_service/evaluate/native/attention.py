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
    Value,
    Variable,
    at_least,
    at_most,
    loop,
    shared_loop,
    where,
)
from landscape_service.evaluate.native.memory import Scratch, floats
from landscape_service.evaluate.native.products import (
    PANEL,
    Rows,
    accumulate,
    dense_rows,
    row_groups,
    transpose,
)


class _Heads(NamedTuple):
    start: Buffer
    sample_stride: Count
    head_stride: Count
    stride: Count

    def rows(self, sample: Value, head: Value) -> Rows:
        return Rows(self.start + sample * self.sample_stride + head * self.head_stride, self.stride)


class _Operands(NamedTuple):
    query: _Heads
    key: _Heads
    value: _Heads
    mask: _Heads | None
    target: _Heads


class _Sizes(NamedTuple):
    samples: Count
    heads: Count
    heads_per_key: Count
    queries: Count
    queries_in_mask: Count
    keys: Count
    depth: Count
    width: Count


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
    operands = _Operands(_heads(query), _heads(key), _heads(value), added, _heads(target))
    masked = 0 if mask is None else mask.shape[-1]
    sizes = _Sizes(count, heads, heads // shared, queries, masked, keys, depth, width)
    scale, room = depth**-0.5 if scale is None else float(scale), PANEL * (depth + keys + 1)
    _attention(operands, sizes, Columns.of(width, PANEL), is_causal, scale, Scratch.of(room))
    return target


def by_key(mask: Tensor) -> Tensor:
    """What is added to the scores, as [..., keys, queries] with whole panels of queries."""
    mask = torch.atleast_2d(torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    queries = torch.arange(-(-mask.shape[-2] // PANEL) * PANEL).clamp_max(mask.shape[-2] - 1)
    return mask.float().mT.index_select(-1, queries)


@kernel
def _attention(
    operands: _Operands,
    sizes: _Sizes,
    columns: Columns,
    is_causal: bool,
    scale: float,
    memory: Scratch,
) -> None:
    query, key, value, mask, target = operands
    panel = Rows(memory.own_row(), PANEL)
    scores = panel.after(sizes.depth)
    inverses = scores.at(sizes.keys)
    for lane in loop(PANEL):
        (inverses + lane).store(lane.as_float())
    lane_numbers = inverses.load(PANEL)

    def score(sample: Value, head: Value, first: Value, seen: Value) -> Value:
        """Each key against the queries from `first`. Returns each query's highest."""
        keys = key.rows(sample, head // sizes.heads_per_key)
        in_mask = at_most(first, sizes.queries_in_mask - PANEL)  # One may stand for all.
        # Above minus infinity, so that a query which sees no key gets zeros, as in torch.
        highest = Variable(LOWEST, PANEL)
        for group in row_groups(0, seen, PANEL):
            sums = [Variable(0.0, PANEL) for _ in group]
            accumulate(sums, list(map(keys.at, group)), panel, sizes.depth)
            for row, total in zip(group, sums, strict=True):
                found = total * scale
                if mask:
                    found += (mask.rows(sample, head).at(row) + in_mask).load(PANEL)
                if is_causal:
                    found = where(lane_numbers < (row - first).as_float(), -math.inf, found)
                scores.at(row).store(found)
                highest.set(at_least(highest, found))
        return highest

    def soften(highest: Value, seen: Value) -> None:
        total = Variable(0.0, PANEL)
        for row in loop(seen):
            scores.at(row).store(weight := exp(scores.at(row).load(PANEL) - highest))
            total.add(weight)
        inverses.store(1.0 / at_least(total, 0.5))

    def mix(values: Rows, found: Rows, queries: Value, seen: Value) -> None:
        for column, lanes in columns.vectors(sizes.width):
            right = values._replace(start=values.start + column)
            for group in row_groups(0, queries, lanes):
                sums = [Variable(0.0, lanes) for _ in group]
                accumulate(sums, [scores.start + row for row in group], right, seen, PANEL)
                for row, total in zip(group, sums, strict=True):
                    (found.at(row) + column).store(total * (inverses + row).load())

    for pair, _ in shared_loop(sizes.samples * sizes.heads):
        sample, head = pair // sizes.heads, pair % sizes.heads
        for first in loop(sizes.queries, PANEL):
            stop = at_most(first + PANEL, sizes.queries)
            seen = at_most(stop, sizes.keys) if is_causal else sizes.keys
            transpose(query.rows(sample, head), first, stop, sizes.depth, panel.start)
            soften(score(sample, head, first, seen), seen)
            values = value.rows(sample, head // sizes.heads_per_key)
            mix(values, target.rows(sample, head).after(first), stop - first, seen)
