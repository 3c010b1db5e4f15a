"""Fuses chains of elementwise operations, with each other and with the layer before them."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from landscape_service.evaluate.native.formula import Slot, Step, elementwise, formula_of
from landscape_service.evaluate.native.functions import ELEMENTWISE, POWERS
from landscape_service.evaluate.tracer.graphs import (
    Dependencies,
    aten,
    dependencies,
    placeholder,
    prune,
    substitute,
)

_LEAST_ENTRIES = 1 << 15  # With fewer and cheap steps, our call costs more than torch's.
_MOST_STEPS = 24


def fuse_elementwise(graph: fx.Graph, is_vmapped: bool) -> None:
    for chain in reversed(_chains(graph, dependencies(graph))):
        _fuse(chain, is_vmapped)
    prune(graph)


def is_worth_fusing(node: fx.Node) -> bool:
    """Whether even cheap steps would be, on a value like this."""
    return bool(
        node.meta["dtype"] == torch.float32 and node.meta["shape"].numel() >= _LEAST_ENTRIES
    )


def _fuse(chain: list[fx.Node], is_vmapped: bool) -> None:
    last, shape, inside = chain[-1], chain[-1].meta["shape"], set(chain)
    sources = (source for node in chain for source in node.all_input_nodes)
    operands = list(dict.fromkeys(source for source in sources if source not in inside))
    whole = [each for each in operands if each.meta["shape"] == shape]
    spare = [each for each in whole if each.meta.get("native") and inside.issuperset(each.users)]
    layers = [each for each in spare if each.meta.get("takes_formula") and whole == operands]
    if first := max(layers or spare, default=None):
        operands.sort(key=lambda each: each is not first)
    slots = {node: Slot(number) for number, node in enumerate([*operands, *chain])}
    formula = formula_of(tuple(_step(node, slots) for node in chain))
    is_large = is_vmapped or shape.numel() >= _LEAST_ENTRIES // (8 if formula.is_costly else 1)
    if not (layers or (is_large and (chain[1:] or formula.is_costly))):
        return
    last.meta["fresh"] = last.meta["native"] = True
    constant = placeholder(last.graph, fixed=formula)
    if layers:
        layer: Any = first
        substitute(last, layer.target, *layer.args[:-1], constant, *operands[1:])
    else:
        in_place = bool(spare) and not is_vmapped
        substitute(last, elementwise, constant, *operands).kwargs = {"in_place": in_place}


def _step(node: fx.Node, slots: dict[fx.Node, Slot]) -> Step:
    args = tuple(slots[each] if isinstance(each, fx.Node) else each for each in node.args)
    return Step(node.target, args, tuple(node.kwargs.items()))


def _chains(graph: fx.Graph, depends: Dependencies) -> list[list[fx.Node]]:
    """The last first. Of each, only the last value is read from outside."""
    ends: dict[fx.Node, fx.Node] = {}
    chains: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in reversed(graph.nodes):
        if len(depends[node]) == 2 and _is_elementwise(node):
            end, *others = {ends.get(user) for user in node.users}
            continues = end and not others and end.meta["shape"] == node.meta["shape"]
            ends[node] = end if end and continues and len(chains[end]) < _MOST_STEPS else node
            chains[ends[node]].insert(0, node)
    return list(chains.values())


def _is_elementwise(node: Any) -> bool:
    if node.target not in ELEMENTWISE or not isinstance(node.args[0], fx.Node):
        return False
    is_known_power = node.target is not aten.pow.Tensor_Scalar or node.args[1] in POWERS
    values = node, *node.all_input_nodes
    return is_known_power and all(each.meta.get("dtype") == torch.float32 for each in values)
