"""Finds the groups of units that can be permuted, by watching forward passes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from landscape_service.alignment.axes import UnitAxis, groups_in, pin
from landscape_service.alignment.rules import AtenOperation, Axes, Step, rule_for
from landscape_service.core.aliases import ModelInputs, Outputs, TorchArgument
from landscape_service.core.grid import Integers
from landscape_service.core.tensors import batchnorm_layers
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.objective.seeding import seed_all
from landscape_service.torch_internals import DispatchMode, schema

# Why an axis is pinned, in the words of the error message.
_INPUTS_AND_OUTPUTS = "the model's inputs and outputs"
_NOT_PERMUTABLE = "model.vary, or a constant"

_MOST_TRACED_BATCHES = 8  # Of a split, in search of parameters that the first leaves unread.

_ViewKey = tuple[int, torch.Size, tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class Place:
    """Where a group's units lie in one tensor."""

    name: str
    dim: int
    indices: Integers
    """[units, entries of each along `dim`]"""


@dataclass(eq=False)
class UnitGroup:
    """Units that can change places, if they do so in every tensor that holds them."""

    places: list[Place] = field(default_factory=list)
    is_inner: bool = False
    """Whether it repeats inside another, as a head's units do."""


@dataclass(frozen=True)
class Symmetry:
    """The groups of a model's units that can be permuted, and what holds the other units."""

    groups: list[UnitGroup]
    obstacles: list[str]
    """Why units are pinned. The cause that pins the most weights is first."""
    batches_may_differ: bool
    """Whether the first batch leaves some parameter unread, which another batch might read."""
    is_traced_in_training: bool


def _view_key(tensor: Tensor) -> _ViewKey:
    """A key that is equal for tensors that view the same memory in the same way."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _AxisFollower(DispatchMode):
    """Carries the axes of tensors through every operation that runs under it."""

    def __init__(self) -> None:
        super().__init__()
        # The tensors are held too, so that no other takes their memory.
        self._labelled: dict[_ViewKey, tuple[Tensor, Axes]] = {}
        self.read: set[_ViewKey] = set()

    def label(self, tensor: Tensor, cause: str | None) -> Axes:
        """Gives a tensor new axes, which are pinned if there is a `cause`."""
        axes = [UnitAxis(size, cause) for size in tensor.shape]
        self._labelled[_view_key(tensor)] = tensor, axes
        return axes

    def axes_of(self, tensor: Tensor) -> Axes:
        """Returns a tensor's axes, and notes that it was read. An unknown tensor is an input."""
        if tensor.layout != torch.strided:
            return [UnitAxis(size, _INPUTS_AND_OUTPUTS) for size in tensor.shape]
        key = _view_key(tensor)
        self.read.add(key)
        if key not in self._labelled:
            return self.label(tensor, _INPUTS_AND_OUTPUTS)
        _, axes = self._labelled[key]
        return axes

    def pin(self, tensors: Sequence[Tensor], cause: str) -> None:
        """Pins every axis of these tensors."""
        for tensor in tree.tensors(tensors):
            for axis in self.axes_of(tensor):
                pin(axis, cause)

    def __torch_dispatch__(
        self,
        op: AtenOperation,
        types: Sequence[type],
        args: Sequence[TorchArgument] = (),
        kwargs: dict[str, TorchArgument] | None = None,
    ) -> TorchArgument:
        kwargs = kwargs or {}
        arguments = _arguments_by_name(op, args) | kwargs
        operands = tree.tensors(list(arguments.values()))
        # Before the call, since one that works in place may change a shape.
        operand_axes = {id(operand): self.axes_of(operand) for operand in operands}
        result = op(*args, **kwargs)

        name = op.overloadpacket.__name__.strip("_").removeprefix("native_")
        step = Step(name, arguments, tree.tensors([result]), lambda t: operand_axes[id(t)])
        result_axes = _axes_by_rule(step, op)
        if not result_axes:
            for axes in operand_axes.values():
                step.pin(axes)
        for index, tensor in enumerate(step.results):
            if tensor.layout == torch.strided:
                has_axes = index < len(result_axes)
                axes = result_axes[index] if has_axes else step.pinned_axes(tensor.shape)
                self._record(step, tensor, axes)
        return result

    def _record(self, step: Step, tensor: Tensor, axes: Axes) -> None:
        """Gives a result its axes. If its memory already had some, the two are tied."""
        key = _view_key(tensor)
        if key in self._labelled:
            _, earlier_axes = self._labelled[key]
            for old, new in zip(earlier_axes, axes, strict=True):
                step.tie(old, new)
        self._labelled[key] = tensor, axes


def _arguments_by_name(
    op: AtenOperation, args: Sequence[TorchArgument]
) -> dict[str, TorchArgument]:
    """Names an operation's positional arguments, and fills in its defaults."""
    defaults = {argument.name: argument.default_value for argument in schema(op).arguments}
    return defaults | dict(zip(defaults, args, strict=False))


def _axes_by_rule(step: Step, op: AtenOperation) -> list[Axes]:
    """The axes of a step's results, or an empty list if no rule fits it."""
    rule = rule_for(step.name, op)
    if rule is None or not step.results or not step.results[0].numel():
        return []
    try:
        result_axes = rule(step)
    except (LookupError, ValueError):  # An overload that the rule is not for.
        return []
    if not result_axes or [axis.size for axis in result_axes[0]] != list(step.shape):
        return []
    return result_axes


class _WithoutDropout(TorchFunctionMode):
    """Skips dropout, which treats all units alike although each draw of it does not."""

    def __torch_function__(
        self,
        func: Callable[..., TorchArgument],
        types: Sequence[type],
        args: Sequence[TorchArgument] = (),
        kwargs: dict[str, TorchArgument] | None = None,
    ) -> TorchArgument:
        if "dropout" in getattr(func, "__name__", ""):
            return args[0]
        options = dict(kwargs or {})
        options.pop("dropout_p", None)
        if func is functional.multi_head_attention_forward:
            options["training"] = False
        return func(*args, **options)


@contextmanager
def _in_plain_operations() -> Iterator[None]:
    """Turns off dropout, and the fused kernels that hide attention and recurrent layers."""
    backends: ModuleType = torch.backends
    before = backends.mkldnn.enabled, backends.cudnn.enabled
    backends.mkldnn.enabled = backends.cudnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH), _WithoutDropout():
            yield
    finally:
        backends.mkldnn.enabled, backends.cudnn.enabled = before


def model_outputs(replica: Replica, inputs: ModelInputs, is_training: bool = False) -> list[Tensor]:
    """All that the model returns, and all that the job makes of it. The weights must be loaded."""
    tensors: list[Tensor] = []

    def keep(_module: nn.Module, _inputs: object, outputs: Outputs) -> None:
        entries = [outputs, *tree.children(outputs).values()]  # Not what lies inside a cache.
        tensors.extend(entry for entry in entries if isinstance(entry, Tensor))

    with suppress(RuntimeError):  # TorchScript takes no hooks.
        replica.model.register_forward_hook(keep)  # The next load removes it.
    if is_training:
        replica.model.train()
        for layer in batchnorm_layers(replica.model).values():
            layer.eval()
    seed_all(0)
    try:
        with _in_plain_operations():
            outputs = replica.forward(inputs)
            tensors.extend(tree.tensors([outputs]))
    except Exception:
        if not (is_training and tensors):  # The job need not understand what training returns.
            raise
    return tensors


class _Tracing:
    """Follows the units of the model's tensors through one pass after another."""

    def __init__(self, replica: Replica, permutable: Collection[str]) -> None:
        self._replica = replica
        self._follower = _AxisFollower()
        replica.load()
        self._keys = {name: _view_key(tensor) for name, tensor in replica.tensors.items()}
        self._axes: dict[str, Axes] = {}
        for name, tensor in replica.tensors.items():
            cause = None if name in permutable else _NOT_PERMUTABLE
            self._axes[name] = self._follower.label(tensor, cause)

    @property
    def read(self) -> list[str]:
        """The names of the tensors that some pass has read."""
        return [name for name, key in self._keys.items() if key in self._follower.read]

    @property
    def unread(self) -> list[str]:
        """The names of the parameters that no pass has read."""
        read = set(self.read)
        return [name for name, _ in self._replica.model.named_parameters() if name not in read]

    def follow(self, inputs: ModelInputs, is_training: bool = False) -> None:
        """Traces one forward pass, and pins its outputs."""
        inputs = private_copy(inputs)
        self._replica.load()
        with self._follower:
            outputs = model_outputs(self._replica, inputs, is_training)
            self._follower.pin(outputs, _INPUTS_AND_OUTPUTS)

    def follow_training(self, inputs: ModelInputs) -> bool:
        """Traces a pass in training mode, and returns whether that worked.

        If it did not, its outputs are unknown, so the parameters that only it read are pinned.
        """
        unread_before = set(self.unread)
        try:
            self.follow(inputs, is_training=True)
        except Exception:
            for name in unread_before.difference(self.unread):
                for axis in self._axes[name]:
                    pin(axis, f"{name}, which only training reads")
            return False
        return True

    def pin_around_unread(self) -> None:
        """Pins every axis that has the size of an unread parameter's, since the two might meet."""
        cause_by_size: dict[int, str] = {}
        for name in self.unread:
            for axis in self._axes[name]:
                cause_by_size.setdefault(axis.size, f"{name}, which no batch reads")
        for name in self.read:
            for axis in self._axes[name]:
                if axis.size in cause_by_size:
                    pin(axis, cause_by_size[axis.size])

    def groups_and_obstacles(self) -> tuple[list[UnitGroup], list[str]]:
        """The groups that are free, and the causes that pin the rest, the weightiest first."""
        groups: dict[UnitAxis, UnitGroup] = {}
        pinned_weights: Counter[str] = Counter()
        for name in self.read:
            for dim, axis in enumerate(self._axes[name]):
                for units, indices, is_inner in groups_in(axis):
                    if units.pinned:
                        pinned_weights[units.pinned] += self._replica.tensors[name].numel()
                        continue
                    group = groups.setdefault(units, UnitGroup())
                    group.places.append(Place(name, dim, indices))
                    group.is_inner |= is_inner
        obstacles = [cause for cause, _ in pinned_weights.most_common()]
        obstacles.sort(key=lambda cause: cause == _INPUTS_AND_OUTPUTS)  # Every model has those.
        return list(groups.values()), obstacles


def find_symmetry(
    replica: Replica, permutable: Collection[str], inputs_of: Callable[[Batch], ModelInputs]
) -> Symmetry:
    """Traces the model to find which units can be permuted, within the tensors in `permutable`.

    `inputs_of` gives the inputs of a split's first batch, and may shorten them.
    """
    tracing = _Tracing(replica, permutable)
    splits = list(replica.splits.values())
    first_inputs = inputs_of(splits[0][0])
    tracing.follow(first_inputs)
    batches_may_differ = bool(tracing.unread)
    for batches in splits[1:]:
        tracing.follow(inputs_of(batches[0]))

    # Training mode or a later batch may read the parameters that are still unread.
    is_traced_in_training = False
    if tracing.unread:
        is_traced_in_training = tracing.follow_training(first_inputs)
    for batches in splits:
        for number in range(min(len(batches), _MOST_TRACED_BATCHES)):
            if tracing.unread:
                tracing.follow(batches[number].inputs)
    tracing.pin_around_unread()

    groups, obstacles = tracing.groups_and_obstacles()
    return Symmetry(groups, obstacles, batches_may_differ, is_traced_in_training)
