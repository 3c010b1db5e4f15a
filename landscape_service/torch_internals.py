"""Every private name of torch that this package uses.

`pyproject.toml` bounds torch to the versions on which these are tested.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.storage import TypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

_functorch: ModuleType = torch._C._functorch
# This warning goes straight to stderr, and is about a fast path that the user never wrote.
_functorch._set_vmap_fallback_warning_enabled(False)

BatchNorm = nn.modules.batchnorm._BatchNorm
ConvTranspose = nn.modules.conv._ConvTransposeNd

OpOverload: TypeAlias = torch._ops.OpOverload
"""An operation as the dispatcher sees it, such as `aten.add.Tensor`."""

OpOverloadPacket: TypeAlias = torch._ops.OpOverloadPacket
"""All the overloads of one name, such as `aten.add`."""

WEIGHT_NORM = torch._weight_norm
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
RESHAPE_ALIAS = torch.ops.aten._reshape_alias.default

ONEDNN_LINEAR = torch.ops.mkldnn._linear_pointwise.default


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
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target, in one call."""
    if targets:
        torch._foreach_copy_(targets, sources)


def untyped(storage: TypedStorage | torch.UntypedStorage) -> torch.UntypedStorage:
    """The bytes behind a storage of either kind."""
    return storage._untyped_storage if isinstance(storage, TypedStorage) else storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> TypedStorage:
    """Gives a storage a dtype, without torch's warning that typed storages are deprecated."""
    return TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def is_vmapped(tensor: Tensor) -> bool:
    """Whether `torch.vmap` has given the tensor a hidden batch dimension."""
    return bool(_functorch.is_batchedtensor(tensor))


def forward_hooks(module: torch.nn.Module) -> list[object]:
    """The module's own hooks that run before and after its forward pass."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
