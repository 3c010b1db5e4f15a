"""Hands layers to our own kernels, where those are faster than torch's."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.evaluate.native import (
    attention,
    convolution,
    products,
    recurrent,
    reductions,
    winograd,
)
from landscape_service.evaluate.native.formula import IDENTITY
from landscape_service.evaluate.native.windows import Window, channels_last
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.tracer.graphs import (
    arguments,
    aten,
    dependencies,
    factors,
    insert_before,
    insert_floats,
    placeholder,
    prune,
    sole_user,
    substitute,
)
from landscape_service.evaluate.tracer.shapes import only_regroups_rows

_LEAST_ROWS = 32  # Fewer do not repay packing the weights.
_LEAST_PRODUCTS = 1 << 18  # With fewer, our call costs more than it saves.
_MOST_PACKED = 1 << 23  # Entries of linear layers' weights, of which packing makes a copy.
_LEAST_PIXELS = 256  # Fewer do not repay transforming the filters for Winograd.
_MOST_KEYS = 256  # A head's keys and values then stay in the cache.
_MOST_OFFSETS = 1 << 19  # In the table of one image's windows.


def use_native_kernels(graph: fx.Graph, plan: Plan) -> None:
    lowering = _Lowering(graph, plan)
    rules: dict[Any, Callable[[Any], None]] = {
        aten.linear.default: lowering.product,
        aten.addmm.default: lowering.product,
        aten.mm.default: lowering.product,
        aten.matmul.default: lowering.product,
        aten.layer_norm.default: lowering.layer_norm,
        aten.mean.dim: lowering.mean,
        aten.scaled_dot_product_attention.default: lowering.attention,
        **dict.fromkeys(recurrent.CELLS, lowering.recurrent),
    }
    if plan.channels_last:
        rules[aten.conv2d.default] = lowering.convolution
        rules[aten.conv_transpose2d.input] = lowering.transposed
        rules[aten.max_pool2d.default] = lowering.max_pool
    for node in list(graph.nodes):
        is_plain = plan.points == 1 or "wide" in node.meta  # The kernels do not run under `vmap`.
        if node.target in rules and is_plain and len(lowering.depends[node]) == 2:
            dtypes = {each.meta.get("dtype") for each in (node, *node.all_input_nodes)}
            if dtypes <= {torch.float32, torch.bool, None}:
                rules[node.target](node)
    prune(graph)


class _Lowering:
    def __init__(self, graph: fx.Graph, plan: Plan) -> None:
        self.depends, self._plan, self._room = dependencies(graph), plan, _MOST_PACKED
        self._constant = cache(lambda value: placeholder(graph, fixed=value))
        self._packed: dict[Any, fx.Node] = {}

    def _call(self, node: fx.Node, kernel: Any, *args: Any) -> fx.Node:
        node.meta["fresh"] = node.meta["native"] = True
        self.depends[replacement := substitute(node, kernel, *args)] = self.depends[node]
        return replacement

    def _layer(self, node: fx.Node, kernel: Any, *args: Any) -> None:
        """One that ends with a formula."""
        self._call(node, kernel, *args, self._constant(IDENTITY)).meta["takes_formula"] = True

    def _once(self, node: fx.Node, pack: Any, *args: Any) -> fx.Node:
        """A layer that runs many times has its weights packed once."""
        if (key := repr((pack, args))) not in self._packed:
            self._packed[key] = insert_before(node, pack, *args)
        return self._packed[key]

    def _pack(self, node: fx.Node, pack: Any, weight: fx.Node, bias: fx.Node | None) -> fx.Node:
        packed = self._once(node, pack, weight, bias)
        packed.meta["packs"] = weight.meta["shape"].numel()
        return packed

    def product(self, node: fx.Node) -> None:
        if not (found := factors(node)) or node.kwargs:
            return
        source, weight, bias, is_by_unit = found
        rows, size = node.meta["shape"][:-1].numel(), weight.meta["shape"].numel()
        padded = size * max(1, products.PANEL // max(node.meta["shape"][-1], 1))  # As BLAS works.
        if rows < _LEAST_ROWS or rows * padded < _LEAST_PRODUCTS or size > self._room:
            return
        known = len(self._packed)
        weights = self._pack(node, products.packed if is_by_unit else _packed_columns, weight, bias)
        self._room -= size * (len(self._packed) - known)
        if (reshape := sole_user(node)) and only_regroups_rows(reshape):
            # Done to the input, it does not stand between the product and a formula.
            regrouped = insert_before(reshape, _with_rows, source, reshape.args[1])
            regrouped.meta["view"] = True
            self._layer(reshape, products.linear, regrouped, weights)
        else:
            self._layer(node, products.linear, source, weights)

    def convolution(self, node: fx.Node) -> None:
        source, weight, bias, stride, padding, dilation, groups = arguments(node)
        shape, filters = node.meta["shape"], weight.meta.get("shape")
        if len(shape) != 4 or not filters or self._plan.points > 1:
            return
        window = Window.of(filters[2:], stride, padding, dilation)
        if groups > 1 and (groups, 1) != filters[:2]:
            return
        is_plain = {groups, *stride, *dilation} == {1} and shape.numel() >= _LEAST_PIXELS * shape[1]
        kernel: Any = convolution.direct
        pack: Any = products.packed
        if groups > 1:
            kernel, pack = convolution.by_channel, convolution.by_entry
        elif self._plan.winograd and is_plain and winograd.suits(shape, filters):
            kernel, pack = winograd.convolve, winograd.at_points
        is_cached = "weight" not in self.depends[source]
        entries = filters[2] if is_cached else filters[2:].numel()
        if shape[2:].numel() * (3 if kernel is winograd.convolve else entries) > _MOST_OFFSETS:
            return
        if is_cached:
            # Without padding, each row of a window is one piece.
            source = insert_before(node, _padded, source, window.padding)
            window = window._replace(padding=(0, 0))
        self._layer(
            node, kernel, source, self._pack(node, pack, weight, bias), self._constant(window)
        )

    def transposed(self, node: fx.Node) -> None:
        source, weight, bias, stride, padding, extra, groups, dilation = arguments(node)
        (count, units, *image), filters = node.meta["shape"], weight.meta.get("shape")
        if {groups, self._plan.points, *dilation} != {1} or len(image) != 2 or not filters:
            return
        (stride, padding, extra, _), size = Window.of(stride, padding, extra, dilation), filters[2:]
        taps, phases = [-(-size[dim] // stride[dim]) for dim in range(2)], math.prod(stride)
        ends = [padding[d] + taps[d] * stride[d] - size[d] - extra[d] for d in range(2)]
        if min(ends) < 0 or math.prod(image) > _MOST_OFFSETS:
            return

        def added(like: fx.Node, shape: Sequence[int], *call: Any) -> fx.Node:
            self.depends[new := insert_floats(node, shape, *call)] = self.depends[like]
            return new

        shape = phases * units, filters[0], *taps
        weight = added(weight, shape, convolution.patch_filters, weight, stride)
        bias = bias and added(bias, shape[:1], aten.repeat.default, bias, [phases])
        places = [source.meta["shape"][2 + dim] + taps[dim] - 1 for dim in range(2)]
        given = source, weight, bias, [1, 1], [each - 1 for each in taps]
        patches = added(node, (count, shape[0], *places), aten.conv2d.default, *given)
        self._layer(
            node, convolution.unpatched, patches, stride, tuple(zip(padding, ends, strict=True))
        )
        self.convolution(patches)

    def max_pool(self, node: fx.Node) -> None:
        source, size, stride, padding, dilation, is_ceiling = arguments(node)
        window = Window.of(size, stride or size, padding, dilation)
        entries, shape = math.prod(window.size), node.meta["shape"]
        is_small = shape[2:].numel() * entries <= _MOST_OFFSETS
        if is_small and len(shape) == 4 and not is_ceiling:
            self._layer(node, convolution.by_channel, source, None, self._constant(window))

    def layer_norm(self, node: fx.Node) -> None:
        source, shape, scale, shift, epsilon, _ = arguments(node)
        if len(shape) == 1 and node.meta["shape"][:-1].numel() >= _LEAST_ROWS:
            self._call(node, reductions.layer_norm, source, scale, shift, epsilon)

    def mean(self, node: fx.Node) -> None:
        squares, dims, is_kept = arguments(node)
        is_square = squares.target is aten.pow.Tensor_Scalar and squares.args[1] == 2
        is_square = is_square and squares.args[0].meta.get("dtype") == torch.float32
        if is_square and dims == [-1] and is_kept and node.meta["shape"].numel() >= _LEAST_ROWS:
            self._layer(node, reductions.mean_square, squares.args[0])

    def attention(self, node: fx.Node) -> None:
        query, key, value, mask, dropout, is_causal = arguments(node)
        queries, keys, values = (each.meta["shape"] for each in (query, key, value))
        is_plain = len(queries) == len(keys) == 4 and queries[1] % keys[1] == 0 and not dropout
        if is_plain and queries[0] == keys[0] and keys[:3] == values[:3] and keys[2] <= _MOST_KEYS:
            added, scale = (
                mask and self._once(node, attention.by_key, mask),
                node.kwargs.get("scale"),
            )
            self._call(node, attention.attention, query, key, value, added, is_causal, scale)

    def recurrent(self, node: fx.Node) -> None:
        steps, starts, weights, has_biases, depth, dropout, training, *layout = arguments(node)
        is_two_way, batch_first = layout
        has_projections = len(weights) != depth * (1 + is_two_way) * (2 + 2 * has_biases)
        if not (has_projections or (training and dropout)):
            layers = self._once(node, recurrent.packed_layers, weights, has_biases)
            starts = starts if node.target is aten.lstm.input else [starts]
            given = self._constant(node.target), steps, starts, layers
            self._call(node, recurrent.recurrent, *given, is_two_way, batch_first)


def _packed_columns(weight: Tensor, bias: Tensor | None) -> products.Packed:
    return products.packed(weight.T, bias)


def _with_rows(source: Tensor, sizes: Sequence[int]) -> Tensor:
    return source.reshape(*sizes[:-1], source.shape[-1])


def _padded(images: Tensor, padding: tuple[int, int]) -> Tensor:
    return channels_last(functional.pad(images, [padding[1]] * 2 + [padding[0]] * 2))
