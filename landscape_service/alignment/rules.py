"""How each of torch's operations carries axes from its operands to its results.

A rule ties what must be permuted alike, pins what cannot be, and returns its first result's axes.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from landscape_service.alignment.axes import Kind, UnitAxis, joined, pin, regrouped, tie
from landscape_service.objective import tree

Axes = list[UnitAxis]


@dataclass(frozen=True)
class Step:
    """One call of an operation."""

    name: str
    arguments: Mapping[str, Any]
    results: Sequence[Tensor]
    axes_of: Callable[[Tensor], Axes]

    @property
    def operands(self) -> list[Tensor]:
        return tree.tensors(list(self.arguments.values()))

    @property
    def first(self) -> Axes:
        return list(self.axes_of(self.operands[0]))

    @property
    def shape(self) -> torch.Size:
        return self.results[0].shape

    @property
    def dims(self) -> list[int]:
        """Those that it works along. Where it names none, all."""
        given, count = (
            self.arguments.get("dim", self.arguments.get("dims")),
            max(len(self.first), 1),
        )
        named = [given] if isinstance(given, int) else given or range(len(self.first))
        return [dim % count for dim in named]

    def pinned(self, axes: Sequence[UnitAxis], sizes: Sequence[int] = ()) -> Axes:
        """Pins `axes`, and returns new ones that are pinned too."""
        for axis in axes:
            pin(axis, self.name)
        return [UnitAxis(size, self.name) for size in sizes]

    def tie(self, first: UnitAxis, second: UnitAxis) -> None:
        tie(first, second, self.name)

    def regrouped(self, axes: Sequence[UnitAxis], sizes: Sequence[int], kind: Kind) -> Axes:
        return regrouped(axes, sizes, kind, self.name)

    def broadcast(self, operands: Sequence[Axes]) -> Axes:
        found = [UnitAxis(size) for size in self.shape]
        for axes in operands:
            for ours, theirs in zip(found[::-1], axes[::-1], strict=False):
                if ours.size == theirs.size:
                    self.tie(ours, theirs)
        return found


def _pointwise(step: Step) -> list[Axes]:
    return [step.broadcast(list(map(step.axes_of, step.operands)))]


def _uniform(step: Step) -> list[Axes]:
    return [[UnitAxis(size) for size in step.shape]]


def _reshape(step: Step) -> list[Axes]:
    return [step.regrouped(step.first, step.shape, "product")]


def _transpose(step: Step) -> list[Axes]:
    axes, one, other = step.first, step.arguments.get("dim0", 0), step.arguments.get("dim1", -1)
    axes[one], axes[other] = axes[other], axes[one]
    return [axes]


def _repeat(step: Step) -> list[Axes]:
    axes = [*(UnitAxis(1) for _ in step.shape), *step.first][-len(step.shape) :]
    return [
        [
            joined([UnitAxis(n // a.size), a], "product")
            for n, a in zip(step.shape, axes, strict=True)
        ]
    ]


def _along(step: Step, axes: Axes, new: Sequence[UnitAxis]) -> Axes:
    (dim,) = step.dims
    return [*axes[:dim], *new, *axes[dim + 1 :]]


def _slice(step: Step) -> list[Axes]:
    axis, given = step.first[step.dims[0]], step.arguments
    kept = range(axis.size)[given["start"] : given["end"] : given["step"]]
    if kept.step != 1:
        return [_along(step, step.first, step.pinned([axis], [len(kept)]))]
    parts = step.regrouped([axis], [kept.start, len(kept)], "sum")
    return [_along(step, step.first, parts[1:])]


def _select(step: Step) -> list[Axes]:
    return [_along(step, step.first, step.pinned([step.first[step.dims[0]]]))] * len(step.results)


def _split(step: Step) -> list[Axes]:
    (dim,) = step.dims
    parts = step.regrouped([step.first[dim]], [each.shape[dim] for each in step.results], "sum")
    return [_along(step, step.first, [part]) for part in parts]


def _glu(step: Step) -> list[Axes]:
    (dim,) = step.dims
    step.tie(*(halves := step.regrouped([step.first[dim]], [step.shape[dim]] * 2, "sum")))
    return [_along(step, step.first, halves[:1])]


def _cat(step: Step) -> list[Axes]:
    dim, parts = (
        step.arguments["dim"] % len(step.shape),
        [step.axes_of(t) for t in step.operands if t.numel()],
    )
    if step.name == "stack":
        parts = [[*axes[:dim], UnitAxis(1), *axes[dim:]] for axes in parts]
    found = step.broadcast([[*axes[:dim], UnitAxis(1), *axes[dim + 1 :]] for axes in parts])
    found[dim] = joined([axes[dim] for axes in parts], "sum")
    return [found]


def _pad(step: Step) -> list[Axes]:
    axes, margins = step.first, step.arguments["pad"]
    for dim, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True), start=1):
        if min(before, after) < 0:
            (axes[-dim],) = step.pinned([axes[-dim]], [step.shape[-dim]])
        else:
            axes[-dim] = joined([UnitAxis(before), axes[-dim], UnitAxis(after)], "sum")
    return [axes]


def _product(step: Step) -> list[Axes]:
    *bias, left, right = map(step.axes_of, step.operands)
    step.tie(left[-1], right[-2])
    return [
        step.broadcast([*bias, [*left[:-1], UnitAxis(1)], [*right[:-2], UnitAxis(1), right[-1]]])
    ]


def _convolution(step: Step) -> list[Axes]:
    images, weight, *bias = map(step.axes_of, step.operands)
    count, is_transposed = step.arguments["groups"], step.arguments["transposed"]
    groups, own = step.regrouped(weight[:1], [count, weight[0].size // count], "product")
    inputs, outputs = (own, weight[1]) if is_transposed else (weight[1], own)
    step.tie(images[1], joined([groups, inputs], "product"))
    channels = joined([groups, outputs], "product")
    for axes in bias:
        step.tie(axes[0], channels)
    return [[images[0], channels, *step.pinned([*images[2:], *weight[2:]], step.shape[2:])]]


def _by_channel(step: Step) -> list[Axes]:
    channels = step.first[1]
    for operand in step.operands[1:]:
        step.tie(channels, step.axes_of(operand)[0])
    if count := step.arguments.get("group"):
        step.regrouped([channels], [count, channels.size // count], "product")
    return [step.first]


def _spatial(step: Step) -> list[Axes]:
    kept = len(step.shape) - int(re.findall(r"(\d)d", step.name)[0])
    return [[*step.first[:kept], *step.pinned(step.first[kept:], step.shape[kept:])]]


def _reduction(step: Step) -> list[Axes]:
    if len(step.results) > 1 and not step.results[1].is_floating_point():  # It has positions.
        step.pinned([step.first[dim] for dim in step.dims])
    kept = [UnitAxis(1) if dim in step.dims else axis for dim, axis in enumerate(step.first)]
    return [step.regrouped(kept, step.shape, "product")] * len(step.results)


def _ordered(step: Step) -> list[Axes]:
    """The order of the units matters along its dimensions, and only there."""
    axes, is_triangle = step.first, step.name in ("tril", "triu")
    for dim in (-2, -1) if is_triangle else step.dims:
        (axes[dim],) = step.pinned([axes[dim]], [step.shape[dim]])
    for operand in step.operands[1:]:
        step.pinned(step.axes_of(operand))
    return [axes] * len(step.results)


def _embedding(step: Step) -> list[Axes]:
    (rows, units), places = map(step.axes_of, step.operands)
    step.pinned([rows])
    return [[*places, units]]


def _index(step: Step) -> list[Axes]:
    indices, axes = step.arguments["indices"], step.first
    used = [dim for dim, index in enumerate(indices) if index is not None]
    if len(used) != used[-1] - used[0] + 1:
        return []
    stop = used[0] + sum(indices[d].ndim if indices[d].dtype == torch.bool else 1 for d in used)
    step.pinned([axis for operand in step.operands[1:] for axis in step.axes_of(operand)])
    sizes = step.shape[used[0] : len(step.shape) - (len(axes) - stop)]
    return [[*axes[: used[0]], *step.pinned(axes[used[0] : stop], sizes), *axes[stop:]]]


Rule = Callable[[Step], list[Axes]]

_NAMES: dict[Rule, str] = {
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
    lambda step: [[step.first[dim] for dim in step.dims]]: "permute",
    _repeat: "repeat",
    _slice: "slice",
    _select: "select unbind",
    _split: "split split_with_sizes unsafe_split unsafe_split_with_sizes",
    _glu: "glu",
    _cat: "cat stack",
    _pad: "constant_pad_nd",
    _product: "addmm baddbmm bmm mm",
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
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


def rule_for(name: str, operation: Any) -> Rule | None:
    if (
        re.search(r"pool\dd|^upsample.*\dd|^(reflection|replication)_pad", name)
        and "backward" not in name
    ):
        return _spatial
    return _pointwise if torch.Tag.pointwise in operation.tags else _RULES.get(name)
