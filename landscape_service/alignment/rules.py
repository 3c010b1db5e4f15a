"""How each of torch's operations carries axes from its operands to its results.

A rule ties what must be permuted alike, pins what cannot be, and returns the axes of its results.
A result that it gives no axes for is pinned.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from landscape_service.alignment.axes import Kind, UnitAxis, joined, pin, regrouped, tie
from landscape_service.core.aliases import TorchArgument
from landscape_service.objective import tree

Axes = list[UnitAxis]
"""An axis for each dimension of a tensor."""

AtenOperation: TypeAlias = Any
"""An operation as torch's dispatcher hands it over. Its class is private to torch."""


@dataclass(frozen=True)
class Step:
    """One call of an operation. Its name is given as the cause of whatever it pins."""

    name: str
    arguments: Mapping[str, TorchArgument]
    results: Sequence[Tensor]
    axes_of: Callable[[Tensor], Axes]

    @property
    def operands(self) -> list[Tensor]:
        """The tensors among its arguments."""
        return tree.tensors(list(self.arguments.values()))

    @property
    def input_axes(self) -> Axes:
        """The axes of its first operand, in a new list."""
        return list(self.axes_of(self.operands[0]))

    @property
    def shape(self) -> torch.Size:
        """The shape of its first result."""
        return self.results[0].shape

    @property
    def dims(self) -> list[int]:
        """The dimensions that it works along, counted from 0. Where it names none, that is all."""
        rank = len(self.input_axes)
        named = self.arguments.get("dim", self.arguments.get("dims"))
        if isinstance(named, int):
            named = [named]
        elif not named:
            named = range(rank)
        return [dim % max(rank, 1) for dim in named]

    def pin(self, axes: Sequence[UnitAxis]) -> None:
        for axis in axes:
            pin(axis, self.name)

    def pinned_axes(self, sizes: Sequence[int]) -> Axes:
        """New axes of these sizes, which are pinned from the start."""
        return [UnitAxis(size, self.name) for size in sizes]

    def tie(self, first: UnitAxis, second: UnitAxis) -> None:
        tie(first, second, self.name)

    def regrouped(self, axes: Sequence[UnitAxis], sizes: Sequence[int], kind: Kind) -> Axes:
        return regrouped(axes, sizes, kind, self.name)

    def broadcast(self, operands: Sequence[Axes]) -> Axes:
        """New axes for the result, each tied to the operands' axes that line up with it."""
        result = [UnitAxis(size) for size in self.shape]
        for axes in operands:
            for result_axis, axis in zip(reversed(result), reversed(axes), strict=False):
                if result_axis.size == axis.size:
                    self.tie(result_axis, axis)
        return result

    def with_dim_replaced(self, replacement: Sequence[UnitAxis]) -> Axes:
        """The input's axes, with `replacement` in place of the one that it works along."""
        (dim,) = self.dims
        axes = self.input_axes
        return [*axes[:dim], *replacement, *axes[dim + 1 :]]


def _pointwise(step: Step) -> list[Axes]:
    """Ties the axes that line up in all the operands."""
    return [step.broadcast([step.axes_of(operand) for operand in step.operands])]


def _uniform(step: Step) -> list[Axes]:
    """Gives free axes to a result whose entries are all alike."""
    return [[UnitAxis(size) for size in step.shape]]


def _reshape(step: Step) -> list[Axes]:
    return [step.regrouped(step.input_axes, step.shape, "product")]


def _transpose(step: Step) -> list[Axes]:
    axes = step.input_axes
    one = step.arguments.get("dim0", 0)
    other = step.arguments.get("dim1", -1)
    axes[one], axes[other] = axes[other], axes[one]
    return [axes]


def _permute(step: Step) -> list[Axes]:
    return [[step.input_axes[dim] for dim in step.dims]]


def _repeat(step: Step) -> list[Axes]:
    """Nests each axis inside a new one that counts its copies."""
    padded = [UnitAxis(1) for _ in step.shape] + step.input_axes
    result = []
    for size, axis in zip(step.shape, padded[-len(step.shape) :], strict=True):
        copies = UnitAxis(size // axis.size)
        result.append(joined([copies, axis], "product"))
    return [result]


def _slice(step: Step) -> list[Axes]:
    """Splits the axis at the slice's ends, or pins it if the slice has a stride."""
    axis = step.input_axes[step.dims[0]]
    arguments = step.arguments
    kept = range(axis.size)[arguments["start"] : arguments["end"] : arguments["step"]]
    if kept.step != 1:
        step.pin([axis])
        return [step.with_dim_replaced(step.pinned_axes([len(kept)]))]
    _, inside = step.regrouped([axis], [kept.start, len(kept)], "sum")
    return [step.with_dim_replaced([inside])]


def _select(step: Step) -> list[Axes]:
    """Pins and drops the axis that is indexed."""
    step.pin([step.input_axes[step.dims[0]]])
    return [step.with_dim_replaced([])] * len(step.results)


def _split(step: Step) -> list[Axes]:
    """Gives each result its part of the axis."""
    (dim,) = step.dims
    sizes = [result.shape[dim] for result in step.results]
    parts = step.regrouped([step.input_axes[dim]], sizes, "sum")
    return [step.with_dim_replaced([part]) for part in parts]


def _glu(step: Step) -> list[Axes]:
    """Ties the half of the axis that holds the values to the half that holds their gates."""
    (dim,) = step.dims
    values, gates = step.regrouped([step.input_axes[dim]], [step.shape[dim]] * 2, "sum")
    step.tie(values, gates)
    return [step.with_dim_replaced([values])]


def _cat(step: Step) -> list[Axes]:
    """Puts the operands' axes side by side along one dimension, and ties them along the rest."""
    dim = step.arguments["dim"] % len(step.shape)
    parts = [step.axes_of(operand) for operand in step.operands if operand.numel()]
    if step.name == "stack":
        parts = [[*axes[:dim], UnitAxis(1), *axes[dim:]] for axes in parts]
    result = step.broadcast([[*axes[:dim], UnitAxis(1), *axes[dim + 1 :]] for axes in parts])
    result[dim] = joined([axes[dim] for axes in parts], "sum")
    return [result]


def _pad(step: Step) -> list[Axes]:
    """Puts new units on each side of an axis. A negative margin crops it, which pins it."""
    axes = step.input_axes
    margins = step.arguments["pad"]
    pairs = zip(margins[::2], margins[1::2], strict=True)
    for from_end, (before, after) in enumerate(pairs, start=1):
        dim = -from_end
        if min(before, after) < 0:
            step.pin([axes[dim]])
            (axes[dim],) = step.pinned_axes([step.shape[dim]])
        else:
            axes[dim] = joined([UnitAxis(before), axes[dim], UnitAxis(after)], "sum")
    return [axes]


def _matrix_product(step: Step) -> list[Axes]:
    """Ties the two axes that are summed over, and a bias's axes to the result's."""
    *bias, left, right = map(step.axes_of, step.operands)
    step.tie(left[-1], right[-2])
    rows = [*left[:-1], UnitAxis(1)]
    columns = [*right[:-2], UnitAxis(1), right[-1]]
    return [step.broadcast([*bias, rows, columns])]


def _convolution(step: Step) -> list[Axes]:
    """Ties the channels to the weight's, within each group, and pins the spatial axes."""
    images, weight, *bias = map(step.axes_of, step.operands)
    count = step.arguments["groups"]
    groups, within_group = step.regrouped(weight[:1], [count, weight[0].size // count], "product")
    if step.arguments["transposed"]:
        inputs, outputs = within_group, weight[1]
    else:
        inputs, outputs = weight[1], within_group
    step.tie(images[1], joined([groups, inputs], "product"))
    channels = joined([groups, outputs], "product")
    for axes in bias:
        step.tie(axes[0], channels)
    step.pin([*images[2:], *weight[2:]])
    return [[images[0], channels, *step.pinned_axes(step.shape[2:])]]


def _by_channel(step: Step) -> list[Axes]:
    """Ties a normalisation's gains and statistics to the channels, which GroupNorm also nests."""
    channels = step.input_axes[1]
    for operand in step.operands[1:]:
        step.tie(channels, step.axes_of(operand)[0])
    if count := step.arguments.get("group"):
        step.regrouped([channels], [count, channels.size // count], "product")
    return [step.input_axes]


def _spatial(step: Step) -> list[Axes]:
    """Pins the last axes: as many as the operation's name says, such as two for `max_pool2d`."""
    spatial_dims = int(re.findall(r"(\d)d", step.name)[0])
    kept = len(step.shape) - spatial_dims
    axes = step.input_axes
    step.pin(axes[kept:])
    return [[*axes[:kept], *step.pinned_axes(step.shape[kept:])]]


def _reduction(step: Step) -> list[Axes]:
    """Drops the axes that are reduced. They are pinned if positions along them are returned."""
    axes = step.input_axes
    dims = step.dims
    returns_positions = len(step.results) > 1 and not step.results[1].is_floating_point()
    if returns_positions:
        step.pin([axes[dim] for dim in dims])
    kept = [UnitAxis(1) if dim in dims else axis for dim, axis in enumerate(axes)]
    return [step.regrouped(kept, step.shape, "product")] * len(step.results)


def _ordered(step: Step) -> list[Axes]:
    """Pins the axes that the operation works along, since the order of units matters there."""
    axes = step.input_axes
    dims = [-2, -1] if step.name in ("tril", "triu") else step.dims
    for dim in dims:
        step.pin([axes[dim]])
        (axes[dim],) = step.pinned_axes([step.shape[dim]])
    for operand in step.operands[1:]:
        step.pin(step.axes_of(operand))
    return [axes] * len(step.results)


def _embedding(step: Step) -> list[Axes]:
    """Pins the table's rows, which the indices name, and passes on its columns."""
    table, indices = map(step.axes_of, step.operands)
    rows, columns = table
    step.pin([rows])
    return [[*indices, columns]]


def _index(step: Step) -> list[Axes]:
    """Pins the indices, and the axes that they index. Those axes must be adjacent."""
    indices = step.arguments["indices"]
    axes = step.input_axes
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    start = indexed[0]
    if len(indexed) != indexed[-1] - start + 1:
        return []
    stop = start
    for dim in indexed:
        is_mask = indices[dim].dtype == torch.bool
        stop += indices[dim].ndim if is_mask else 1
    for operand in step.operands[1:]:
        step.pin(step.axes_of(operand))
    step.pin(axes[start:stop])
    trailing = len(axes) - stop
    sizes = step.shape[start : len(step.shape) - trailing]
    return [[*axes[:start], *step.pinned_axes(sizes), *axes[stop:]]]


Rule = Callable[[Step], list[Axes]]

_OPERATIONS_BY_RULE: dict[Rule, str] = {
    _pointwise: """
        alias clone copy detach dropout elu expand fill fused_rms_norm gelu hardsigmoid
        hardswish hardtanh layer_norm leaky_relu lift_fresh log_sigmoid_forward log_softmax
        masked_fill mish prelu_kernel safe_softmax silu softmax softplus threshold to_copy
        weight_norm_interface where
    """,
    _uniform: """
        empty empty_like full full_like new_empty new_full new_ones new_zeros ones ones_like
        zeros zeros_like
    """,
    _reshape: "reshape_alias squeeze unsafe_view unsqueeze view",
    _transpose: "t transpose",
    _permute: "permute",
    _repeat: "repeat",
    _slice: "slice",
    _select: "select unbind",
    _split: "split split_with_sizes unsafe_split unsafe_split_with_sizes",
    _glu: "glu",
    _cat: "cat stack",
    _pad: "constant_pad_nd",
    _matrix_product: "addmm baddbmm bmm mm",
    _convolution: "convolution",
    _by_channel: """
        batch_norm batch_norm_legit batch_norm_legit_no_training cudnn_batch_norm group_norm
    """,
    _reduction: """
        all amax amin any linalg_vector_norm logsumexp max mean min norm std sum var var_mean
    """,
    _ordered: "cumsum flip index_select roll sort topk tril triu",
    _embedding: "embedding",
    _index: "index",
}
_RULES = {name: rule for rule, names in _OPERATIONS_BY_RULE.items() for name in names.split()}


def rule_for(name: str, operation: AtenOperation) -> Rule | None:
    """The rule for an operation, if there is one. `name` is its name without decoration."""
    is_spatial = re.search(r"pool\dd|^upsample.*\dd|^(reflection|replication)_pad", name)
    if is_spatial and "backward" not in name:
        return _spatial
    if torch.Tag.pointwise in operation.tags:
        return _pointwise
    return _RULES.get(name)
