"""Turns a kernel's Python into machine code, and runs that on torch's threads."""

import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, wraps
from itertools import count
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from landscape_service.evaluate.native.language import POINTER, Listing, Pointer, listing

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_GROUPS = tuple, list
_COUNTERS = 2
_compiling = Lock()


class Launch:
    """A kernel with its arguments."""

    def __init__(self, body: Callable[..., None], arguments: Sequence[Any]) -> None:
        numbers = [0] * _COUNTERS
        self.tensors: dict[int, Tensor] = {}
        """By where their addresses are in `numbers`."""
        self._function = compiled(body, _signature(arguments, numbers, self.tensors))
        self.numbers, self._threads = array("q", numbers), torch.get_num_threads()
        self._address = ctypes.c_void_p(self.numbers.buffer_info()[0])

    def __call__(self) -> None:
        self.numbers[0] = self.numbers[1] = 0
        if self._threads > 1:
            _openmp().GOMP_parallel(self._function, self._address, self._threads, 0)
        else:
            self._function(self._address)


launched: ContextVar[list[Launch] | None] = ContextVar("launched", default=None)
"""While a replay is recorded, each launch is added to this list."""


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Tensors arrive as pointers and integers as values, also inside tuples and lists.

    Any other argument, such as a `range` to unroll, is built in. So the kernel is compiled
    again when that differs.
    """

    @wraps(body)
    def run(*arguments: Any) -> None:
        (launch := Launch(body, arguments))()
        if (log := launched.get()) is not None:
            log.append(launch)

    return run


def _signature(
    group: Sequence[Any], numbers: list[int], tensors: dict[int, Tensor]
) -> tuple[Any, ...]:
    kinds: list[Any] = [type(group)]
    for each in group:
        if type(each) is int:
            numbers.append(each)
            each = int
        elif isinstance(each, _GROUPS):
            each = _signature(each, numbers, tensors)
        elif isinstance(each, Tensor):
            if not (each.is_cpu and ((address := each.data_ptr()) or not each.numel())):
                raise TypeError("a tensor has no memory of its own on the CPU")
            tensors[len(numbers)] = each
            numbers.append(address)
            each = each.dtype
        kinds.append(each)
    return tuple(kinds)


def _received(kind: Any, places: Iterator[Pointer]) -> Any:
    if kind is int:
        return next(places).integer(0)
    if isinstance(kind, torch.dtype):
        if kind not in (torch.float32, torch.int64):
            raise TypeError(f"a kernel cannot read {kind}")
        return Pointer(next(places).load(kind=POINTER).name)
    if isinstance(kind, tuple):
        return getattr(kind[0], "_make", list)([_received(each, places) for each in kind[1:]])
    return kind


@cache
def _openmp() -> ctypes.CDLL:
    """Torch has loaded it. Threads of our own would compete with its threads, which spin."""
    return ctypes.CDLL(None)


def _source(name: str, body: Callable[..., None], signature: tuple[Any, ...]) -> str:
    listing.set(written := Listing())
    body(*_received(signature, (Pointer("%arguments") + 2 * index for index in count(_COUNTERS))))
    head = f"define void @{name}(ptr %arguments) nounwind {{"
    return "\n".join([head, *written.reserved, *written.lines, "ret void", "}"])


class _Compiler:
    def __init__(self) -> None:
        from llvmlite import binding as llvm  # Many processes never need it.

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._llvm, self._numbers = llvm, count()
        self._machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)

    def address(self, body: Callable[..., None], signature: tuple[Any, ...]) -> int:
        llvm, name = self._llvm, f"kernel_{next(self._numbers)}"
        module = llvm.parse_assembly(_source(name, body, signature))
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # Variables become registers.
        options = llvm.create_pipeline_tuning_options()
        passes.run(module, llvm.create_pass_builder(self._machine, options))
        self._engine.add_module(module)
        self._engine.finalize_object()
        return int(self._engine.get_function_address(name))


_compiler = cache(_Compiler)


@cache
def compiled(body: Callable[..., None], signature: tuple[Any, ...]) -> Any:
    with _compiling:
        return _Function(_compiler().address(body, signature))
