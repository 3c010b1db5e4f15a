"""Every private name of torch that this package uses.

A later torch may lack one. What needs it is then left out, with a line in the log.
"""

import logging
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.storage import TypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

log = logging.getLogger(__name__)


def _private(path: str, purpose: str) -> Callable[..., Any] | None:
    """The function at this path under `torch`, or None if this version lacks it."""
    try:
        function: Callable[..., Any] = operator.attrgetter(path)(torch)
    except AttributeError:
        log.warning("torch %s has no %s, so %s is left out.", torch.__version__, path, purpose)
        return None
    return function


_TRACING = "part of the traced path"
_is_batched = _private("_C._functorch.is_batchedtensor", "a quicker loss")
_foreach_copy = _private("_foreach_copy_", "a quicker copy")
_preserve_versions = _private(
    "autograd.grad_mode._unsafe_preserve_version_counter", "keeping earlier graphs valid"
)
# This warning goes straight to stderr, and is about a fast path that the user never wrote.
if _set_warning := _private("_C._functorch._set_vmap_fallback_warning_enabled", "a quieter vmap"):
    _set_warning(False)

BatchNorm = nn.modules.batchnorm._BatchNorm
ConvTranspose = nn.modules.conv._ConvTransposeNd

OpOverload: TypeAlias = torch._ops.OpOverload
"""An operation as the dispatcher sees it, such as `aten.add.Tensor`."""

OpOverloadPacket: TypeAlias = torch._ops.OpOverloadPacket
"""All the overloads of one name, such as `aten.add`."""

WEIGHT_NORM = _private("_weight_norm", "a quicker Hessian of weight normalisation")
UNSAFE_VIEW = _private("ops.aten._unsafe_view.default", _TRACING)
RESHAPE_ALIAS = _private("ops.aten._reshape_alias.default", _TRACING)
ONEDNN_LINEAR = None
if torch.backends.mkldnn.is_available():  # Builds for Apple's processors have no oneDNN.
    ONEDNN_LINEAR = _private("ops.mkldnn._linear_pointwise.default", "oneDNN's matrix product")


class DispatchMode(TorchDispatchMode):
    """The base of the context managers that see each operation that torch dispatches."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.


def schema(operation: OpOverload) -> torch._C.FunctionSchema:
    """The declaration of an operation: its arguments, their defaults, and which it writes."""
    return operation._schema


def uncompiled(model: nn.Module) -> nn.Module:
    """The model without the wrapper of `torch.compile`, which cannot be traced or sent."""
    inner: nn.Module = getattr(model, "_orig_mod", model)
    return inner


def version(tensor: Tensor) -> int | None:
    """A counter that rises with each write in place. None for a tensor of inference mode."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def versions_kept(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    """A context that hides writes to `tensors` from their version counters.

    A graph that the caller recorded before can then still be differentiated.
    """
    return _preserve_versions(tuple(tensors)) if _preserve_versions else nullcontext()


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target, in one call."""
    if targets and _foreach_copy:
        _foreach_copy(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def untyped(storage: TypedStorage | torch.UntypedStorage) -> torch.UntypedStorage:
    """The bytes behind a storage of either kind."""
    return storage._untyped_storage if isinstance(storage, TypedStorage) else storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> TypedStorage:
    """Gives a storage a dtype, without torch's warning that typed storages are deprecated."""
    return TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def is_vmapped(tensor: Tensor) -> bool:
    """Whether `torch.vmap` has given the tensor a hidden batch dimension, or may have."""
    return _is_batched is None or bool(_is_batched(tensor))


def forward_hooks(module: torch.nn.Module) -> list[object]:
    """The module's own hooks that run before and after its forward pass."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
