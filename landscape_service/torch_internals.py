"""Every private name of torch that this package uses.

`pyproject.toml` bounds torch to the versions on which these are tested.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.storage import TypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

_functorch: Any = torch._C._functorch
# It goes straight to stderr, and is about a fast path that the user never wrote.
_functorch._set_vmap_fallback_warning_enabled(False)

BatchNorm = nn.modules.batchnorm._BatchNorm
ConvTranspose = nn.modules.conv._ConvTransposeNd

WEIGHT_NORM = torch._weight_norm
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
RESHAPE_ALIAS = torch.ops.aten._reshape_alias.default

ONEDNN_LINEAR = torch.ops.mkldnn._linear_pointwise.default


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.


def schema(operation: Any) -> Any:
    return operation._schema


def uncompiled(model: nn.Module) -> nn.Module:
    """Inside `torch.compile`, a forward pass cannot be traced or sent to a worker."""
    inner: nn.Module = getattr(model, "_orig_mod", model)
    return inner


def version(tensor: Tensor) -> int | None:
    """Rises with each write in place. A tensor that was made in inference mode has none."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def versions_kept(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    """So that a graph that the caller recorded before can still be differentiated."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def untyped(storage: TypedStorage | torch.UntypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage if isinstance(storage, TypedStorage) else storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> TypedStorage:
    return TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def is_vmapped(tensor: Tensor) -> bool:
    return bool(_functorch.is_batchedtensor(tensor))


def forward_hooks(module: torch.nn.Module) -> list[object]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
