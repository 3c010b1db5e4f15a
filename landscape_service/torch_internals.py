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

ONEDNN_PACK = torch.ops.mkldnn._reorder_convolution_weight.default
ONEDNN_CONVOLUTION = torch.ops.mkldnn._convolution_pointwise.default
ONEDNN_CONVOLUTION_SUM = torch.ops.mkldnn._convolution_pointwise.binary
ONEDNN_CONVOLUTION_INTO_SUM = torch.ops.mkldnn._convolution_pointwise_.binary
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


def _vmap() -> tuple[int, int]:
    """The level and the size of the innermost `vmap`."""
    interpreter = _functorch.peek_interpreter_stack()  # The pointer does not keep it alive.
    return interpreter.level(), _functorch.CVmapInterpreterPtr(interpreter).batchSize()


def vmap_size() -> int:
    return _vmap()[1]


def out_of_vmap(tensor: Tensor) -> Tensor:
    """A plain view, whose first axis is the one that `vmap` runs over."""
    plain: Tensor = _functorch._remove_batch_dim(tensor, *_vmap(), 0)
    return plain


def into_vmap(plain: Tensor, dim: int) -> Tensor:
    batched: Tensor = _functorch._add_batch_dim(plain, dim, _vmap()[0])
    return batched


def is_vmapped(tensor: Tensor) -> bool:
    return bool(_functorch.is_batchedtensor(tensor))


def onednn_has_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
