"""The values and loops that kernels are written with. Using them writes LLVM's instructions.

A kernel's Python runs once. So `range` unrolls and `if` chooses at that time, while `loop` and
`when` do so when the kernel runs.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import c_float
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import count
from typing import Any

import torch

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""The floats in one register."""
INDEX, FLOAT, POINTER = "i64", "float", "ptr"
_FOR_INTEGERS = {"fadd": "add", "fsub": "sub", "fmul": "mul"}


@dataclass
class Listing:
    reserved: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=count)


listing: ContextVar[Listing] = ContextVar("listing")


def write(line: str) -> None:
    listing.get().lines.append(line)


def _name() -> str:
    return f"v{next(listing.get().numbers)}"


def _width(lanes: int) -> int:
    """LLVM takes a vector apart between loops unless this is a power of two."""
    return 1 << (lanes - 1).bit_length()


def _type(kind: str, lanes: int) -> str:
    return f"<{_width(lanes)} x {kind}>" if lanes else kind


def _resized(vector: str, lanes: int, wanted: int) -> str:
    """Of floats, with its type in front. Lanes that are added hold zero."""
    if lanes == wanted:
        return vector
    order = ", ".join(f"i32 {min(lane, lanes)}" for lane in range(wanted))
    zeros = f"<{lanes} x float> zeroinitializer"
    shuffled = result(f"shufflevector {vector}, {zeros}, <{wanted} x i32> <{order}>")
    return f"<{wanted} x float> {shuffled.name}"


def _exact(value: "Value") -> str:
    """Without the lanes that only fill it up."""
    return _resized(str(value), _width(value.lanes), value.lanes) if value.lanes else str(value)


def result(instruction: str, kind: str = FLOAT, lanes: int = 0) -> "Value":
    write(f"%{(name := _name())} = {instruction}")
    return Value(f"%{name}", kind, lanes)


def _operator(instruction: str, is_reflected: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        left, right = alike(other, self) if is_reflected else alike(self, other)
        name = f"{instruction} contract"  # Lets a product and a sum fuse, and assumes nothing more.
        if left.kind != FLOAT:
            name = _FOR_INTEGERS.get(instruction, instruction)
        return result(f"{name} {left}, {right.name}", left.kind, left.lanes)

    return apply


class Value:
    """A number, or with `lanes` a vector."""

    def __init__(self, name: str, kind: str, lanes: int = 0) -> None:
        self._name, self.kind, self.lanes = name, kind, lanes

    @property
    def name(self) -> str:
        return self._name

    @property
    def type(self) -> str:
        return _type(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", True)
    __floordiv__, __mod__, __lshift__ = _operator("udiv"), _operator("urem"), _operator("shl")

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def __neg__(self) -> "Value":
        return result(f"fneg {self}", self.kind, self.lanes)

    def __lt__(self, other: Any) -> "Value":
        return self._compared(other, "olt", "slt")

    def equals(self, other: Any) -> "Value":
        return self._compared(other, "oeq", "eq")

    def _compared(self, other: Any, as_floats: str, as_integers: str) -> "Value":
        left, right = alike(self, other)
        test = f"fcmp {as_floats}" if left.kind == FLOAT else f"icmp {as_integers}"
        return result(f"{test} {left}, {right.name}", "i1", left.lanes)

    def __gt__(self, other: Any) -> "Value":
        return alike(self, other)[1] < self

    def __bool__(self) -> bool:
        raise TypeError("a kernel's values are not known while it is written")

    def bits_as(self, kind: str) -> "Value":
        return result(f"bitcast {self} to {_type(kind, self.lanes)}", kind, self.lanes)

    def as_float(self) -> "Value":
        return result(f"sitofp {self} to {_type(FLOAT, self.lanes)}", FLOAT, self.lanes)


Index = Value | int
Buffer = Any
"""A tensor outside a kernel, and a pointer inside."""
Count = Any
"""An integer outside a kernel, and a value inside."""


def constant(number: float, kind: str = FLOAT, lanes: int = 0) -> Value:
    text = "0x" + struct.pack(">d", c_float(number).value).hex() if kind == FLOAT else str(number)
    return Value(f"splat ({kind} {text})" if lanes else text, kind, lanes)


def alike(*given: Any) -> list[Value]:
    """As values of one type. A number stands for a vector that is full of it."""
    values = [each for each in given if isinstance(each, Value)]
    kind = values[0].kind if values else INDEX if isinstance(given[0], int) else FLOAT
    lanes = max((each.lanes for each in values), default=0)
    return [
        spread(each, lanes) if isinstance(each, Value) else constant(each, kind, lanes)
        for each in given
    ]


def spread(value: Value, lanes: int) -> Value:
    if value.lanes == lanes:
        return value
    one = result(f"insertelement <1 x {value.kind}> poison, {value}, i32 0", value.kind, 1)
    shuffle = f"shufflevector {one}, {one.type} poison, <{_width(lanes)} x i32> zeroinitializer"
    return result(shuffle, value.kind, lanes)


def where(condition: Value, chosen: Any, otherwise: Any) -> Any:
    if isinstance(chosen, Pointer):
        return Pointer(result(f"select {condition}, {chosen}, {otherwise}").name)
    left, right = (spread(v, max(v.lanes, condition.lanes)) for v in alike(chosen, otherwise))
    return result(f"select {condition}, {left}, {right}", left.kind, left.lanes)


def at_most(value: Value, limit: Any) -> Any:
    """NaN stays NaN."""
    return where(value > limit, limit, value)


def at_least(value: Value, limit: Any) -> Any:
    """NaN stays NaN."""
    return where(value < limit, limit, value)


def maximum(left: Value, right: Value) -> Any:
    """NaN if either is."""
    return where(
        result(f"fcmp uno {right}, {right.name}", "i1", right.lanes), right, at_least(left, right)
    )


def unfused_sum(left: Any, right: Any) -> Value:
    left, right = alike(left, right)
    return result(f"fadd {left}, {right.name}", FLOAT, left.lanes)


def intrinsic(name: str, value: Value) -> Value:
    return result(f"call {value.type} @llvm.{name}({value})", value.kind, value.lanes)


def across(operation: str, vectors: Iterable[Value]) -> Any:
    """The "fadd" or the "fmax" of all their lanes. The latter passes over NaN."""
    start = "float -0.0, " * (operation == "fadd")
    found = [
        result(f"call reassoc float @llvm.vector.reduce.{operation}({start}{_exact(v)})")
        for v in vectors
    ]
    return reduce(Value.__add__ if operation == "fadd" else at_least, found)


class Pointer:
    """To floats. It counts in them, and nothing checks its bounds."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> "Pointer":
        return Pointer(result(f"getelementptr float, {self}, {alike(offset)[0]}").name)

    def load(self, lanes: int = 0, kind: str = FLOAT) -> Value:
        if not lanes:
            return result(f"load {kind}, {self}, align 4", kind)
        found = result(f"load <{lanes} x float>, {self}, align 4")
        widened = _resized(f"<{lanes} x float> {found.name}", lanes, _width(lanes))
        return Value(widened.split()[-1], kind, lanes)

    def integer(self, index: Index) -> Value:
        """From a tensor of int64."""
        return (self + 2 * index).load(kind=INDEX)

    def prefetch(self) -> None:
        """It does no harm beyond a tensor's end."""
        write(f"call void @llvm.prefetch.p0({self}, i32 0, i32 3, i32 1)")

    def store(self, value: Value, is_volatile: bool = False) -> None:
        write(f"store {'volatile' * is_volatile} {_exact(value)}, {self}, align 4")


class Variable(Value):
    """A value that a loop may change."""

    def __init__(self, number: Any, lanes: int = 0) -> None:
        (start,) = alike(number)
        start = spread(start, lanes or start.lanes)
        super().__init__("", start.kind, start.lanes)
        listing.get().reserved.append(f"%{(name := _name())} = alloca {start.type}")
        self._place = Pointer(f"%{name}")
        self.set(start)

    @property
    def name(self) -> str:
        return result(f"load {self.type}, {self._place}").name

    def set(self, value: Value) -> None:
        write(f"store {value}, {self._place}")

    def add(self, value: Value) -> None:
        self.set(self + value)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    body, end = _name(), _name()
    write(f"br {condition}, label %{body}, label %{end}\n{body}:")
    yield
    write(f"br label %{end}\n{end}:")


def _while_below(stop: Index, next_index: Callable[[], Value]) -> Iterator[Value]:
    test = _name()
    write(f"br label %{test}\n{test}:")
    with when((index := next_index()) < stop):
        yield index
        write(f"br label %{test}\n{_name()}:")


def loop(stop: Index, step: Index = 1, start: Index = 0) -> Iterator[Value]:
    counter = Variable(start)
    for index in _while_below(stop, lambda: Value(counter.name, INDEX)):
        yield index
        counter.set(index + step)


def _counted(counter: int, step: Index) -> Value:
    """The first two of a kernel's arguments are counters that its threads share."""
    place = Pointer("%arguments") + 2 * counter
    return result(f"atomicrmw add {place}, {alike(step)[0]} monotonic", INDEX)


def shared_loop(stop: Value, step: Index = 1) -> Iterator[tuple[Value, Value]]:
    """Ranges of `step`, which the threads take in turn. A kernel has exactly one such loop."""
    for start in _while_below(stop, lambda: _counted(0, step)):
        yield start, at_most(start + step, stop)


def thread_number() -> Value:
    """A kernel asks only once."""
    return _counted(1, 1)


def vectors(stop: Value, start: Index = 0) -> Iterator[tuple[Value, int]]:
    """Where each starts, and its lanes: several registers, then one, then single numbers."""
    for lanes in (4 * LANES, LANES, 1):
        whole = stop - (stop - start) % lanes
        yield from ((index, lanes) for index in loop(whole, lanes, start))
        start = whole


@dataclass(frozen=True, eq=False)
class Columns:
    """As much of a row's length as a kernel is compiled for, so that its end is one vector."""

    width: int
    rest: int
    has_whole: bool

    @staticmethod
    def of(length: int, width: int = LANES) -> "Columns":
        return _columns(width, length % width, length >= width)

    def variables(self, start: float) -> dict[int, Variable]:
        """One for each number of lanes that `vectors` gives."""
        widths = self.width * self.has_whole, self.rest
        return {lanes: Variable(start, lanes) for lanes in widths if lanes}

    def vectors(self, length: Value) -> Iterator[tuple[Value, int]]:
        if self.has_whole:
            yield from ((index, self.width) for index in loop(length - self.rest, self.width))
        if self.rest:
            yield length - self.rest, self.rest


_columns = cache(Columns)  # Equal ones are one object, which is quick to look kernels up by.
