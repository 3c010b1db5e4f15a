"""Runs a model in float64, also where its own code asks for less."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from landscape_service.core.aliases import TorchArgument
from landscape_service.objective.snapshot import Snapshot, convert

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)


def make_float64(modules: Sequence[nn.Module]) -> None:
    """Gives the modules' tensors wider memory, until the replica is next restored."""
    narrow = [tensor for tensor in Snapshot(modules).tensors if tensor.dtype in _WIDER]
    convert(narrow, _widened)


@contextmanager
def in_float64() -> Iterator[None]:
    """Widens whatever else a calculation meets: batches, constants and new tensors."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widening():
            yield
    finally:
        torch.set_default_dtype(before)


class _Widening(TorchFunctionMode):
    """Widens the arguments of every torch call, and turns narrowing casts into `double`."""

    def __torch_function__(
        self,
        func: Callable[..., TorchArgument],
        types: Sequence[type],
        args: Sequence[TorchArgument] = (),
        kwargs: dict[str, TorchArgument] | None = None,
    ) -> TorchArgument:
        if func in _CASTS:
            func = Tensor.double
        options = {name: _widened(value) for name, value in (kwargs or {}).items()}
        return func(*map(_widened, args), **options)


def _widened(value: TorchArgument) -> TorchArgument:
    """A tensor or dtype in double precision, also inside lists and tuples. The rest is kept."""
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    if isinstance(value, Tensor) and value.dtype in _WIDER:
        return value.to(_WIDER[value.dtype])
    return value
