"""What is linear in the weights is computed for the origin and each direction, and then mixed."""

import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from landscape_service.core.stacks import Stack, affine, as_tensor
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.tracer.graphs import (
    CONVOLUTIONS,
    ROW,
    NodeArgument,
    arguments,
    aten,
    dependencies,
    insert_before,
    operation,
    passed_arguments,
    placeholder,
    prune,
    substitute,
)
from landscape_service.torch_internals import OpOverloadPacket

# For each layer, the positions of its weight and of any bias among its arguments.
_WEIGHT_AND_BIAS: dict[OpOverloadPacket | None, tuple[int, ...]] = {
    **dict.fromkeys([aten.linear, *CONVOLUTIONS], (1, 2)),
    **dict.fromkeys([aten.matmul, aten.mm], (1,)),
    aten.addmm: (2, 0),
}
_LINEAR_IN_FIRST_ARGUMENT = {
    *(aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute, aten.reshape, aten.unsqueeze),
    *(aten.chunk, aten.split, aten.slice, operator.getitem),
}
_LEAST_FAN_IN = 64  # Below this, a layer costs less than reading its cached products.


class _AffineTerms:
    """Splits values that are affine in the point into terms: the origin's and each direction's.

    The terms are new nodes of the graph, and do not depend on the point.
    """

    def __init__(self, graph: fx.Graph, stacks: Mapping[str, Stack], device: torch.device) -> None:
        self.depends = dependencies(graph)
        self.row = placeholder(graph, weight=ROW)
        """The point's coefficients, which mix the terms."""
        self._stacks = stacks
        self._device = device
        self._count = len(next(iter(stacks.values())))
        self._known: dict[fx.Node, list[fx.Node] | None] = {}

    def moves(self, argument: object) -> bool:
        """Whether `argument` is a node that depends on the point."""
        return isinstance(argument, fx.Node) and "weight" in self.depends[argument]

    def of_value(self, node: fx.Node) -> list[fx.Node] | None:
        """The terms of a value. None unless it is known to be affine in the point."""
        if node not in self._known:
            self._known[node] = self._split(node)
        return self._known[node]

    def _split(self, node: fx.Node) -> list[fx.Node] | None:
        """Adds the terms of a constant, of a weight, or of a linear function of one."""
        if not self.moves(node):
            zeros = insert_before(node.next, torch.zeros_like, node)
            return [node] + [zeros] * (self._count - 1)
        if node.meta.get("weight") in self._stacks:
            stack = as_tensor(self._stacks[node.meta["weight"]], self._device)
            return [placeholder(node.graph, fixed=term) for term in stack]
        if (operation(node) or node.target) not in _LINEAR_IN_FIRST_ARGUMENT:
            return None
        source, *settings = passed_arguments(node)
        if any(map(self.moves, settings)):
            return None
        source_terms = self.of_value(source)
        if not source_terms:
            return None
        return [insert_before(node, node.target, term, *settings) for term in source_terms]

    def of_layer(self, layer: fx.Node, positions: Sequence[int]) -> list[fx.Node] | None:
        """The terms of a layer that is linear in the arguments at `positions`.

        None unless those arguments are affine in the point.
        """
        args = arguments(layer)
        calls: list[list[NodeArgument]] = [list(args) for _ in range(self._count)]
        for position in positions:
            if args[position] is None:  # It has no bias.
                continue
            terms = self.of_value(args[position])
            if not terms:
                return None
            for index, call in enumerate(calls):
                call[position] = terms[index]
        return [insert_before(layer, layer.target, *call, **layer.kwargs) for call in calls]


def cache_linear_layers(
    graph: fx.Graph, stacks: Mapping[str, Stack], plan: Plan, device: torch.device
) -> None:
    """Replaces each layer whose input does not move with a mix of cached products.

    x W(c) = c @ [x W0, x D1, ...], so with K directions, K + 1 products serve all points.
    """
    terms = _AffineTerms(graph, stacks, device)
    for node in list(terms.depends):
        positions = _WEIGHT_AND_BIAS.get(operation(node))
        if positions is None or terms.depends[node] != {"weight", "data"}:
            continue
        args = arguments(node)
        others = [arg for position, arg in enumerate(args) if position not in positions]
        if any(map(terms.moves, others)) or not _is_worth_caching(node, args[positions[0]], plan):
            continue
        products = terms.of_layer(node, positions)
        if not products:
            continue
        for product in products:
            product.meta.update(node.meta)
        unit_axis = 1 if operation(node) in CONVOLUTIONS else -1
        stack = insert_before(node, _stacked, products, unit_axis)
        mixed = substitute(node, _mixed, terms.row, stack, unit_axis)
        mixed.meta["fresh"] = True
        terms.depends[mixed] = terms.depends[node]
    prune(graph)


def _is_worth_caching(layer: fx.Node, weight: fx.Node, plan: Plan) -> bool:
    """Whether reading a layer's cached products should cost less than running it."""
    is_convolution = operation(layer) in CONVOLUTIONS
    shape = layer.meta["shape"]
    units = shape[1] if is_convolution else shape[-1:].numel()
    if weight.meta["shape"].numel() >= _LEAST_FAN_IN * units:
        return True
    return not is_convolution and plan.points != 1  # Many points share one reading.


def _stacked(products: Sequence[Tensor], unit_axis: int) -> Tensor:
    """Stacks the products with the units last, since a stack would not keep their layout."""
    return torch.stack([product.movedim(unit_axis, -1) for product in products]).contiguous()


def _mixed(row: Tensor, stack: Tensor, unit_axis: int) -> Tensor:
    """The layer's output at one point, from what `_stacked` gave."""
    return affine(row, stack).movedim(-1, unit_axis)
