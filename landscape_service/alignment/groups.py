"""Finds the groups of units that can be permuted, by watching one forward pass."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode

from landscape_service.alignment.axes import UnitAxis, groups_in, pin
from landscape_service.alignment.rules import Axes, Step, rule_for
from landscape_service.core.grid import Integers
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.torch_internals import DispatchMode, schema

_GIVEN = "the model's inputs and outputs"


@dataclass(frozen=True)
class Place:
    """Where a group's units lie in one tensor."""

    name: str
    dim: int
    indices: Integers
    """[units, entries of each along `dim`]"""


@dataclass(eq=False)
class Group:
    places: list[Place] = field(default_factory=list)
    is_inner: bool = False
    """Whether it repeats inside another, as a head's units do."""


@dataclass(frozen=True)
class Symmetry:
    groups: list[Group]
    obstacles: list[str]
    """What pins the most weights first."""
    has_unused: bool
    """Whether some parameter took no part, and so might in another batch."""


def _key(tensor: Tensor) -> Any:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _Follower(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        # The tensors are held too, so that no other takes their memory.
        self.known: dict[Any, tuple[Tensor, Axes]] = {}
        self.used: set[Any] = set()

    def label(self, tensor: Tensor, cause: str | None) -> Axes:
        self.known[_key(tensor)] = (
            tensor,
            (axes := [UnitAxis(size, cause) for size in tensor.shape]),
        )
        return axes

    def axes_of(self, tensor: Tensor) -> Axes:
        if tensor.layout != torch.strided:
            return [UnitAxis(size, _GIVEN) for size in tensor.shape]
        self.used.add(key := _key(tensor))
        return self.known[key][1] if key in self.known else self.label(tensor, _GIVEN)

    def pin(self, tensors: Any, cause: str) -> None:
        for axis in (axis for tensor in tree.tensors(tensors) for axis in self.axes_of(tensor)):
            pin(axis, cause)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = schema(op).arguments
        given = {a.name: a.default_value for a in declared}
        given |= dict(zip((a.name for a in declared), args, strict=False)) | (kwargs or {})
        # Before the call, since one that works in place may change a shape.
        before = {id(t): self.axes_of(t) for t in tree.tensors(list(given.values()))}
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__.strip("_").removeprefix("native_")
        step, found = Step(name, given, tree.tensors([result]), lambda t: before[id(t)]), []
        if (rule := rule_for(name, op)) and step.results and step.results[0].numel():
            with suppress(LookupError, ValueError):  # An overload that the rule is not for.
                found = rule(step)
        if not found or [axis.size for axis in found[0]] != list(step.shape):
            found = []
            step.pinned([axis for axes in before.values() for axis in axes])
        for index, tensor in enumerate(step.results):
            if tensor.layout == torch.strided:
                axes = found[index] if index < len(found) else step.pinned([], tensor.shape)
                self._record(step, tensor, axes)
        return result

    def _record(self, step: Step, tensor: Tensor, axes: Axes) -> None:
        if (key := _key(tensor)) in self.known:
            for old, new in zip(self.known[key][1], axes, strict=True):
                step.tie(old, new)
        self.known[key] = tensor, axes


@contextmanager
def _in_plain_operations() -> Iterator[None]:
    """Attention and recurrent layers would otherwise each be one fused kernel."""
    backends: Any = torch.backends
    before = backends.mkldnn.enabled, backends.cudnn.enabled
    backends.mkldnn.enabled = backends.cudnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH), BaseTorchFunctionMode():
            yield
    finally:
        backends.mkldnn.enabled, backends.cudnn.enabled = before


def find_symmetry(replica: Replica, inputs: Any, names: Collection[str]) -> Symmetry:
    """Only the tensors in `names` may change."""
    follower, inputs = _Follower(), private_copy(inputs)
    replica.load()
    axes = {
        name: follower.label(tensor, None if name in names else "model.vary, or a constant")
        for name, tensor in replica.tensors.items()
    }

    def pin_outputs(_: Any, __: Any, outputs: Any) -> None:
        entries = [outputs, *tree.children(outputs).values()]  # Not what lies inside a cache.
        follower.pin([entry for entry in entries if isinstance(entry, Tensor)], _GIVEN)

    with suppress(RuntimeError):  # TorchScript takes no hooks.
        replica.model.register_forward_hook(pin_outputs)  # The next load removes it.
    with _in_plain_operations(), follower:
        follower.pin(replica.forward(inputs), _GIVEN)
    used = [name for name in axes if _key(replica.tensors[name]) in follower.used]
    groups: dict[UnitAxis, Group] = {}
    obstacles: Counter[str] = Counter()
    for name in used:
        for dim, axis in enumerate(axes[name]):
            for units, indices, is_inner in groups_in(axis):
                if units.pinned:
                    obstacles[units.pinned] += replica.tensors[name].numel()
                else:
                    (group := groups.setdefault(units, Group())).places.append(
                        Place(name, dim, indices)
                    )
                    group.is_inner |= is_inner
    causes = sorted(obstacles, key=lambda cause: (cause == _GIVEN, -obstacles[cause]))
    return Symmetry(
        list(groups.values()), causes, not {*used} >= dict(replica.model.named_parameters()).keys()
    )
