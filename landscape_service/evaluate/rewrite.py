"""Rewrites of a traced graph that change its cost and, rounding aside, not its value.

The graph has no side effects, so a rewrite need only check that it is the sole user of each value
that it replaces.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from landscape_service.evaluate.replica import affine

aten = torch.ops.aten

ROW = "(row)"
"""The name under which the point's coefficients enter a graph, like one more weight."""

_CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}
_WEIGHT_AND_BIAS = {
    **dict.fromkeys([aten.linear, *_CONVOLUTIONS], (1, 2)),
    **dict.fromkeys([aten.matmul, aten.mm], (1,)),
    aten.addmm: (2, 0),
}
_REARRANGEMENTS = {aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute, aten.reshape}
_LEAST_FAN_IN = 64  # Below this, a convolution costs less than reading its cached products.


def dependencies(graph: fx.Graph) -> dict[fx.Node, frozenset[str]]:
    """Which of "weight" and "data" each value depends on."""
    found: dict[fx.Node, frozenset[str]] = {}
    for node in graph.nodes:
        own = frozenset({"weight", "data"} & node.meta.keys())
        found[node] = own.union(*(found[source] for source in node.all_input_nodes))
    return found


def prune(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op != "output":
            graph.erase_node(node)


def _operation(node: Any) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def _arguments(node: Any) -> list[Any]:
    """The node's positional arguments, with the defaults filled in."""
    declared = [argument for argument in node.target._schema.arguments if not argument.kwarg_only]
    return [*node.args, *(argument.default_value for argument in declared[len(node.args) :])]


def _before(node: fx.Node, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with node.graph.inserting_before(node):
        return node.graph.call_function(function, args, kwargs)


def _replace(node: fx.Node, function: Callable[..., Any], *args: Any) -> None:
    replacement = _before(node, function, *args)
    replacement.meta.update(node.meta)
    node.replace_all_uses_with(replacement)


def _placeholder(graph: fx.Graph, **meta: Any) -> fx.Node:
    with graph.inserting_before():
        node = graph.placeholder(f"added_{len(graph.nodes)}")
    node.meta.update(meta)
    return node


def cache_linear_layers(graph: fx.Graph, stacks: Mapping[str, Tensor]) -> None:
    """x W(c) = c @ [x W0, x D1, ...] where x does not move, so K + 1 products serve all points."""
    depends = dependencies(graph)
    count = len(next(iter(stacks.values())))
    row = _placeholder(graph, weight=ROW)

    def terms(node: Any) -> list[fx.Node] | None:
        """The origin's and each direction's part of a value that is affine in the point."""
        if "weight" not in depends[node]:
            return [node, *[_before(node.next, torch.zeros_like, node)] * (count - 1)]
        if (name := node.meta.get("weight")) in stacks:
            return [_placeholder(graph, fixed=term) for term in stacks[name]]
        if _operation(node) in _REARRANGEMENTS and (inner := terms(node.args[0])):
            return [_before(node, node.target, term, *node.args[1:]) for term in inner]
        return None

    for node in list(depends):
        slots = _WEIGHT_AND_BIAS.get(_operation(node))
        if slots is None or len(depends[node]) < 2:
            continue
        args = _arguments(node)
        inputs = [a for i, a in enumerate(args) if i not in slots and isinstance(a, fx.Node)]
        if any("weight" in depends[source] for source in inputs):
            continue
        if _operation(node) in _CONVOLUTIONS and args[1].meta["shape"][1:].numel() < _LEAST_FAN_IN:
            continue
        parts: dict[int, Any] = {slot: terms(args[slot]) for slot in slots if args[slot]}
        if all(parts.values()):
            calls = [
                [parts[i][k] if i in parts else a for i, a in enumerate(args)] for k in range(count)
            ]
            products = [_before(node, node.target, *call, **node.kwargs) for call in calls]
            for product in products:
                product.meta.update(node.meta)
            _replace(node, affine, row, _before(node, torch.stack, products))
    prune(graph)


def fold_batchnorm(graph: fx.Graph) -> None:
    """Merge an eval-mode BatchNorm into the weights of the layer that feeds only it."""
    for node in list(graph.nodes):
        if _operation(node) is not aten.batch_norm:
            continue
        layer, scale, shift, mean, variance, training, _, epsilon, _ = _arguments(node)
        if training or len(layer.users) > 1:
            continue
        if _operation(layer) not in {aten.linear, *_CONVOLUTIONS}:
            continue
        source, weight, bias, *rest = _arguments(layer)
        # Only then is BatchNorm's channel the layer's output unit.
        if len(layer.meta["shape"]) == len(weight.meta["shape"]):
            gain = _before(node, _gain, scale, variance, epsilon)
            scaled = _before(node, _scaled_weight, weight, gain)
            scaled.meta.update(shape=weight.meta["shape"])
            shifted = _before(node, _shifted_bias, bias, mean, gain, shift, layer.meta["dtype"])
            _replace(node, layer.target, source, scaled, shifted, *rest)
    prune(graph)


def _gain(scale: Tensor | None, variance: Tensor, epsilon: float) -> Tensor:
    gain = torch.rsqrt(variance + epsilon)
    return gain if scale is None else gain * scale


def _scaled_weight(weight: Tensor, gain: Tensor) -> Tensor:
    return (weight * gain.reshape(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)


def _shifted_bias(
    bias: Tensor | None, mean: Tensor, gain: Tensor, shift: Tensor | None, dtype: torch.dtype
) -> Tensor:
    centred = (-mean if bias is None else bias - mean) * gain
    return (centred if shift is None else centred + shift).to(dtype)


def use_channels_last(graph: fx.Graph) -> None:
    """A convolution takes the layout of its weight, and the layers after it keep it."""
    for node in list(graph.nodes):
        if _operation(node) is aten.conv2d and len(node.meta["shape"]) == 4:
            node.update_arg(1, _before(node, _channels_last, node.args[1]))


def _channels_last(tensor: Tensor) -> Tensor:
    # Spelled out, since vmap knows no other memory format.
    inner = tensor.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
    return inner.permute(0, 3, 1, 2)


def fuse_convolutions(graph: fx.Graph) -> None:
    """Give oneDNN each convolution with packed weights, and the sum and ReLU that follow it."""
    onednn = torch.ops.mkldnn
    for node in list(graph.nodes):
        if node.target is not aten.conv2d.default or node.meta["dtype"] != torch.float32:
            continue
        if len(node.meta["shape"]) != 4 or not node.users:
            continue
        source, weight, bias, stride, padding, dilation, groups = _arguments(node)
        geometry = [[*pair, *pair][:2] for pair in (padding, stride, dilation)] + [groups]
        last, addend = node, None
        if (user := _sole_user(last)) and _is_plain_sum(user):
            last, addend = user, user.args[user.args[0] is node]
        relu = None
        if (user := _sole_user(last)) and _operation(user) is aten.relu:
            last, relu = user, "relu"
        shape = list(source.meta["shape"])
        packed = _before(last, onednn._reorder_convolution_weight.default, weight, *geometry, shape)
        fused = onednn._convolution_pointwise
        if addend is None:
            _replace(last, fused.default, source, packed, bias, *geometry, relu or "none", [], "")
        else:
            ending: tuple[Any, ...] = ("add", None, relu, [], None)
            _replace(last, fused.binary, source, addend, packed, bias, *geometry, *ending)
        prune(graph)


def _sole_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_plain_sum(node: fx.Node) -> bool:
    """Whether `node` adds two different tensors of its own shape and type."""
    alike = [
        source
        for source in node.all_input_nodes
        if all(source.meta.get(key) == node.meta.get(key) for key in ("shape", "dtype"))
    ]
    return node.target is aten.add.Tensor and len(alike) == 2 and not node.kwargs


def reuse_memory(graph: fx.Graph) -> None:
    """Let ReLUs and sums overwrite a fresh value that nothing else reads. Do this last."""
    depends = dependencies(graph)
    fresh = {aten.linear, aten.addmm, aten.add, aten.add_, aten.batch_norm, *_CONVOLUTIONS}
    for node in graph.nodes:
        if node.target is not aten.relu.default and not _is_plain_sum(node):
            continue
        source: Any = node.args[0]
        is_fresh = _operation(source) in fresh or source.target is affine
        if is_fresh and _sole_user(source) and depends[source] == depends[node]:
            node.target = aten.relu_.default if len(node.args) == 1 else aten.add_.Tensor
