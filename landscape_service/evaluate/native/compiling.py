"""Turns a kernel's Python into machine code, and runs that on torch's threads."""

import ctypes
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from itertools import count
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from landscape_service.evaluate.native.language import POINTER, Listing, Pointer, listing

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_GROUPS = tuple, list
_COUNTERS = 2
_HUGE, _LINE = 1 << 20, 16
_compiling = Lock()


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Tensors arrive as pointers and integers as values, also inside tuples and lists.

    Any other argument is built in, so the kernel is compiled again when it differs.
    """

    @wraps(body)
    def run(*arguments: Any) -> None:
        numbers = [0] * _COUNTERS
        function, _ = compiled(body, _signature(arguments, numbers))
        block = array("q", numbers)
        address = ctypes.c_void_p(block.buffer_info()[0])
        if (threads := torch.get_num_threads()) > 1:
            _openmp().GOMP_parallel(function, address, threads, 0)
        else:
            function(address)

    return run


def _signature(group: Sequence[Any], numbers: list[int]) -> tuple[Any, ...]:
    kinds: list[Any] = [type(group)]
    for each in group:
        if type(each) is int:
            numbers.append(each)
            each = int
        elif isinstance(each, _GROUPS):
            each = _signature(each, numbers)
        elif isinstance(each, Tensor):
            numbers.append(each.data_ptr())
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


def floats(*shape: int) -> Tensor:
    """For a kernel to fill, whatever torch's default type and device are."""
    if (count := math.prod(shape)) < _HUGE:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    memory = np.empty(count + _LINE, np.float32)  # It comes in huge pages, so it faults in sooner.
    start = -memory.ctypes.data // 4 % _LINE
    return torch.from_numpy(memory[start : start + count].reshape(shape))


def scratch(size: int) -> Tensor:
    """See `own_row`."""
    return floats(torch.get_num_threads(), size)


@cache
def _openmp() -> ctypes.CDLL:
    """Torch has loaded it. Threads of our own would compete with its threads, which spin."""
    return ctypes.CDLL(None)


def _source(body: Callable[..., None], signature: tuple[Any, ...]) -> str:
    listing.set(written := Listing())
    body(*_received(signature, (Pointer("%arguments") + 2 * index for index in count(_COUNTERS))))
    head = "define void @kernel(ptr %arguments) nounwind {"
    return "\n".join([head, *written.reserved, *written.lines, "ret void", "}"])


@cache
def compiled(body: Callable[..., None], signature: tuple[Any, ...]) -> tuple[Any, Any]:
    """The function, and what keeps its code in memory."""
    from llvmlite import binding as llvm  # Many processes never need it.

    with _compiling:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        module = llvm.parse_assembly(_source(body, signature))
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # Variables become registers.
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return _Function(engine.get_function_address("kernel")), engine
