"""What is linear in the weights is computed for the origin and each direction, and then mixed."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from landscape_service.core.stacks import Stack, affine, as_tensor
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.tracer.graphs import (
    CONVOLUTIONS,
    ROW,
    arguments,
    aten,
    dependencies,
    insert_before,
    operation,
    placeholder,
    prune,
    substitute,
)

_WEIGHT_AND_BIAS = {
    **dict.fromkeys([aten.linear, *CONVOLUTIONS], (1, 2)),
    **dict.fromkeys([aten.matmul, aten.mm], (1,)),
    aten.addmm: (2, 0),
}
_LINEAR_IN_THE_FIRST = {
    *(aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute, aten.reshape, aten.unsqueeze),
    *(aten.chunk, aten.split, aten.slice, operator.getitem),
}
_LEAST_FAN_IN = 64  # Below this, a layer costs less than reading its cached products.


class _Terms:
    """The origin's and each direction's part of the values that are affine in the point."""

    def __init__(self, graph: fx.Graph, stacks: Mapping[str, Stack], device: torch.device) -> None:
        self._device = device
        self.depends, self.count = dependencies(graph), len(next(iter(stacks.values())))
        self.row, self._stacks = placeholder(graph, weight=ROW), stacks
        self._known: dict[fx.Node, list[fx.Node] | None] = {}

    def moves(self, node: Any) -> bool:
        return isinstance(node, fx.Node) and "weight" in self.depends[node]

    def __call__(self, node: Any) -> list[fx.Node] | None:
        if node not in self._known:
            self._known[node] = self._of(node)
        return self._known[node]

    def _of(self, node: Any) -> list[fx.Node] | None:
        if not self.moves(node):
            return [node, *[insert_before(node.next, torch.zeros_like, node)] * (self.count - 1)]
        if (name := node.meta.get("weight")) in self._stacks:
            stack = as_tensor(self._stacks[name], self._device)
            return [placeholder(node.graph, fixed=term) for term in stack]
        is_linear = (operation(node) or node.target) in _LINEAR_IN_THE_FIRST
        if is_linear and not any(map(self.moves, node.args[1:])) and (inner := self(node.args[0])):
            return [insert_before(node, node.target, term, *node.args[1:]) for term in inner]
        return None

    def of_call(self, node: fx.Node, args: Sequence[Any], slots: Sequence[int]) -> list[fx.Node]:
        """For a function that is linear in the arguments at `slots`. Empty unless they are."""
        parts: dict[int, Any] = {slot: self(args[slot]) for slot in slots if args[slot]}
        calls = (
            [parts[at][term] if at in parts else each for at, each in enumerate(args)]
            for term in range(self.count if all(parts.values()) else 0)
        )
        return [insert_before(node, node.target, *call, **node.kwargs) for call in calls]


def cache_linear_layers(
    graph: fx.Graph, stacks: Mapping[str, Stack], plan: Plan, device: torch.device
) -> None:
    """x W(c) = c @ [x W0, x D1, ...] where x does not move, so K + 1 products serve all points."""
    terms = _Terms(graph, stacks, device)
    for node in list(terms.depends):
        slots = _WEIGHT_AND_BIAS.get(operation(node))
        if slots is None or len(terms.depends[node]) < 2:
            continue
        args = arguments(node)
        if any(terms.moves(each) for at, each in enumerate(args) if at not in slots):
            continue
        is_convolution = operation(node) in CONVOLUTIONS
        units = node.meta["shape"][1] if is_convolution else node.meta["shape"][-1:].numel()
        is_narrow = args[slots[0]].meta["shape"].numel() < _LEAST_FAN_IN * units
        if is_narrow and (is_convolution or plan.points == 1):  # Many points share one reading.
            continue
        if not (products := terms.of_call(node, args, slots)):
            continue
        for product in products:
            product.meta.update(node.meta)
        axis = 1 if is_convolution else -1
        stack = insert_before(node, _stacked, products, axis)
        mixed = substitute(node, _mixed, terms.row, stack, axis)
        terms.depends[mixed], mixed.meta["fresh"] = terms.depends[node], True
    prune(graph)


def _stacked(products: Sequence[Tensor], units: int) -> Tensor:
    """A stack keeps no layout, so the axis of the `units` is put last by hand."""
    return torch.stack([each.movedim(units, -1) for each in products]).contiguous()


def _mixed(row: Tensor, stack: Tensor, units: int) -> Tensor:
    return affine(row, stack).movedim(-1, units)
