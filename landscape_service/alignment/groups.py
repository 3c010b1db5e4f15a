"""Finds the groups of units that can be permuted, by watching forward passes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from landscape_service.alignment.axes import UnitAxis, groups_in, pin
from landscape_service.alignment.rules import Axes, Step, rule_for
from landscape_service.core.grid import Integers
from landscape_service.core.tensors import batchnorm_layers
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.objective.seeding import seed_all
from landscape_service.torch_internals import DispatchMode, schema

_GIVEN = "the model's inputs and outputs"
_MOST_TRACED_BATCHES = 8  # Of a split, in search of parameters that the first leaves unread.


@dataclass(frozen=True)
class Place:
    """Where a group's units lie in one tensor."""

    name: str
    dim: int
    indices: Integers
    """[units, entries of each along `dim`]"""


@dataclass(eq=False)
class UnitGroup:
    places: list[Place] = field(default_factory=list)
    is_inner: bool = False
    """Whether it repeats inside another, as a head's units do."""


@dataclass(frozen=True)
class Symmetry:
    groups: list[UnitGroup]
    obstacles: list[str]
    """What pins the most weights first."""
    varies: bool
    """Whether the first batch leaves some parameter unread, so that batches may differ in that."""
    is_traced_in_training: bool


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


class _WithoutDropout(TorchFunctionMode):
    """Dropout treats all units alike, but each draw of it does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "dropout" in getattr(func, "__name__", ""):
            return args[0]
        if func is functional.multi_head_attention_forward:
            kwargs = kwargs | {"training": False}
        return func(*args, **{k: v for k, v in kwargs.items() if k != "dropout_p"})


@contextmanager
def _in_plain_operations() -> Iterator[None]:
    """Attention and recurrent layers would otherwise each be one fused kernel."""
    backends: Any = torch.backends
    before = backends.mkldnn.enabled, backends.cudnn.enabled
    backends.mkldnn.enabled = backends.cudnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH), _WithoutDropout():
            yield
    finally:
        backends.mkldnn.enabled, backends.cudnn.enabled = before


def model_outputs(replica: Replica, inputs: Any, is_training: bool = False) -> list[Tensor]:
    """All that the model returns, and all that the job makes of it. The weights must be loaded."""
    found: list[Tensor] = []

    def keep(_: Any, __: Any, outputs: Any) -> None:
        entries = [outputs, *tree.children(outputs).values()]  # Not what lies inside a cache.
        found.extend(entry for entry in entries if isinstance(entry, Tensor))

    with suppress(RuntimeError):  # TorchScript takes no hooks.
        replica.model.register_forward_hook(keep)  # The next load removes it.
    if is_training:
        replica.model.train()
        for layer in batchnorm_layers(replica.model).values():
            layer.eval()
    seed_all(0)
    try:
        with _in_plain_operations():
            found += tree.tensors([replica.forward(inputs)])
    except Exception:
        if not (is_training and found):  # The job need not understand what training returns.
            raise
    return found


class _Tracing:
    """Follows the units of the model's tensors through one pass after another."""

    def __init__(self, replica: Replica, names: Collection[str]) -> None:
        self._replica, self._follower = replica, _Follower()
        replica.load()
        self._keys = {name: _key(tensor) for name, tensor in replica.tensors.items()}
        self.axes = {
            name: self._follower.label(
                tensor, None if name in names else "model.vary, or a constant"
            )
            for name, tensor in replica.tensors.items()
        }

    @property
    def read(self) -> list[str]:
        return [name for name, key in self._keys.items() if key in self._follower.used]

    @property
    def unread(self) -> list[str]:
        """Of the parameters."""
        read = set(self.read)
        return [name for name, _ in self._replica.model.named_parameters() if name not in read]

    def follow(self, inputs: Any, is_training: bool = False) -> None:
        inputs = private_copy(inputs)
        self._replica.load()
        with self._follower:
            self._follower.pin(model_outputs(self._replica, inputs, is_training), _GIVEN)

    def follow_training(self, inputs: Any) -> bool:
        """Says whether that worked. If not, the outputs are unknown, so what it read is pinned."""
        before = self.unread
        try:
            self.follow(inputs, is_training=True)
        except Exception:
            for name in set(before).difference(self.unread):
                for axis in self.axes[name]:
                    pin(axis, f"{name}, which only training reads")
            return False
        return True

    def pin_around_unread(self) -> None:
        """Pins every dimension that a tensor which no pass has read might be meant to meet."""
        causes = {
            axis.size: f"{name}, which no batch reads"
            for name in reversed(self.unread)
            for axis in self.axes[name]
        }
        for axis in (axis for name in self.read for axis in self.axes[name]):
            if axis.size in causes:
                pin(axis, causes[axis.size])


def find_symmetry(
    replica: Replica, names: Collection[str], inputs_of: Callable[[Batch], Any]
) -> Symmetry:
    """Only the tensors in `names` may change. `inputs_of` may shorten a split's first batch."""
    tracing, splits = _Tracing(replica, names), list(replica.splits.values())
    tracing.follow(first := inputs_of(splits[0][0]))
    varies = bool(tracing.unread)
    for batches in splits[1:]:
        tracing.follow(inputs_of(batches[0]))
    is_traced_in_training = bool(tracing.unread) and tracing.follow_training(first)
    for batches in splits:
        for number in range(min(len(batches), _MOST_TRACED_BATCHES)):
            if tracing.unread:
                tracing.follow(batches[number].inputs)
    tracing.pin_around_unread()
    groups: dict[UnitAxis, UnitGroup] = {}
    obstacles: Counter[str] = Counter()
    for name in tracing.read:
        for dim, axis in enumerate(tracing.axes[name]):
            for units, indices, is_inner in groups_in(axis):
                if units.pinned:
                    obstacles[units.pinned] += replica.tensors[name].numel()
                else:
                    (group := groups.setdefault(units, UnitGroup())).places.append(
                        Place(name, dim, indices)
                    )
                    group.is_inner |= is_inner
    causes = sorted(obstacles, key=lambda cause: (cause == _GIVEN, -obstacles[cause]))
    return Symmetry(list(groups.values()), causes, varies, is_traced_in_training)
