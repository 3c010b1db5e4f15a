"""Runs a graph again without the Python around its kernels, much as a CUDA graph does.

The first run notes each kernel's arguments, and in which memory its tensors lie. Later runs only
put in the addresses. Views that only kernels read are left out, and torch's operations run as ever.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from landscape_service.evaluate.native.compiling import Launch, launched
from landscape_service.evaluate.native.memory import allocated, floats, tables
from landscape_service.evaluate.tracer.tape import storage
from landscape_service.torch_internals import version

_LINE, _GAP = 16, 80  # Floats. With a gap, equal places in two tensors share no set of the cache.
_ARENA = "arena"

_Values = dict[Any, Any]


@dataclass(eq=False)
class _Memory:
    """Where a replay finds it: in one of its values, or in one `field` of that."""

    holder: Any
    field: int | None
    recorded_at: int
    size: int = 0
    """If the replay has to provide it."""
    start: int = 0

    def tensor(self, values: _Values) -> Any:
        return values[self.holder] if self.field is None else values[self.holder][self.field]


_Memories = dict[StorageWeakRef, _Memory | None]
"""None where two values that share memory now may not do so next time."""


class _Step(NamedTuple):
    run: Callable[[_Values], None]
    uses: Collection[Any]
    """Nodes and allocations."""
    only_for: fx.Node | None = None
    """It has no effect but to give this value."""


class Replay:
    """For inputs that are always laid out alike."""

    def __init__(
        self, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node]
    ) -> None:
        self._inputs, self._nodes, self._results = inputs, nodes, results
        self._steps: list[tuple[Callable[[_Values], None], list[fx.Node]]] | None = None
        self._sizes: dict[Any, int] = {}

    def __call__(self, *given: Any) -> list[Any]:
        values: _Values = dict(zip(self._inputs, given, strict=True))
        if self._steps is None:
            recorder = _Recorder(values)
            copy_context().run(recorder.run, self._nodes, self._results)
            self._schedule(recorder.steps, recorder.allocations_behind(self._results))
        else:
            for holder, size in self._sizes.items():
                values[holder] = floats(size)
            for run, finished in self._steps:
                run(values)
                for node in finished:
                    del values[node]
        return [values[node] for node in self._results]

    def _schedule(self, steps: Sequence[_Step], returned: Collection[_Memory]) -> None:
        """Backwards, so that each thing's first mention is its last use."""
        needed: set[Any] = {*self._results, *returned}
        kept: list[tuple[_Step, list[Any]]] = []
        for step in reversed(steps):
            if step.only_for is None or step.only_for in needed:
                kept.append((step, [each for each in step.uses if each not in needed]))
                needed.update(step.uses)
        kept.reverse()
        self._sizes = {each: each.size for each in returned}
        for each in returned:
            each.holder = each
        self._sizes[_ARENA] = _place(kept)
        self._steps = [(s.run, [n for n in last if isinstance(n, fx.Node)]) for s, last in kept]


def _place(steps: Sequence[tuple[_Step, Collection[Any]]]) -> int:
    """Give each allocation the first gap in the arena, for as long as it is used."""
    live: list[_Memory] = []
    size = 0
    for step, finished in steps:
        for new in (each for each in step.uses if isinstance(each, _Memory) and not each.holder):
            for other in sorted(live, key=lambda each: each.start):
                if new.start + new.size + _GAP <= other.start:
                    break
                new.start = (other.start + other.size + _GAP) // _LINE * _LINE
            live.append(new)
            new.holder, size = _ARENA, max(size, new.start + new.size)
        live = [each for each in live if each not in finished]
    return size


class _Recorder:
    def __init__(self, values: _Values) -> None:
        self.steps: list[_Step] = []
        self._values = values
        self._memories = {node: _own_memories(node, value) for node, value in values.items()}
        self._allocations: dict[StorageWeakRef, _Memory] = {}

    def allocations_behind(self, nodes: Collection[fx.Node]) -> list[_Memory]:
        places = dict.fromkeys(place for node in nodes for place in self._memories[node])
        return [self._allocations[place] for place in places if place in self._allocations]

    def run(self, nodes: Sequence[fx.Node], results: Collection[fx.Node]) -> None:
        last_reader = {source: node for node in nodes for source in node.all_input_nodes}
        for node in nodes:
            self._record(node)
            for source in node.all_input_nodes:
                if last_reader[source] is node and source not in results:
                    del self._values[source]

    def _record(self, node: fx.Node) -> None:
        launched.set(launches := list[Launch]())
        allocated.set(fresh := list[Tensor]())
        _call(node, self._values)
        value, sources = self._values[node], node.all_input_nodes
        known = _merged([pair for each in sources for pair in self._memories[each].items()])
        new = {storage(t): _Memory(None, None, t.data_ptr(), t.numel() or 1) for t in fresh}
        own, known = _own_memories(node, value), known | new
        is_inside = bool(own) and all(map(known.get, own))
        is_view = is_inside and _only_looks(node)
        # Unless only kernels have worked, torch has written to that memory or made other memory.
        read = (t for each in launches for t in each.tensors.values() if id(t) not in tables)
        is_launched = bool(launches) and is_inside and isinstance(value, Tensor)
        if (
            is_launched
            and all(version(t) == 0 for t in fresh)
            and all(known.get(storage(t)) for t in read)
        ):
            self._allocations |= new
            self._launched(node, launches, known)
        else:
            is_launched, uses = False, [*sources, *self.allocations_behind(sources)]
            self.steps.append(_Step(partial(_call, node), uses, node if is_view else None))
        self._memories[node] = (
            {each: known[each] for each in own} if is_view or is_launched else own
        )

    def _launched(self, node: fx.Node, launches: Sequence[Launch], known: Any) -> None:
        def uses(tensors: Collection[Tensor]) -> Collection[Any]:
            places = list(map(storage, tensors))
            holders = [known[place].holder for place in places]
            return dict.fromkeys(filter(None, [*holders, *map(self._allocations.get, places)]))

        def located(tensor: Tensor) -> tuple[_Memory, int]:
            memory = known[storage(tensor)]
            return memory, tensor.data_ptr() - memory.recorded_at

        for launch in launches:
            varying = {at: t for at, t in launch.tensors.items() if id(t) not in tables}
            launch.tensors = {at: t for at, t in launch.tensors.items() if at not in varying}
            pointers = [(at, *located(tensor)) for at, tensor in varying.items()]
            self.steps.append(_Step(partial(_launch, launch, pointers), uses(varying.values())))
        value = self._values[node]
        view = partial(_view, node, *located(value), value.shape, value.stride())
        self.steps.append(_Step(view, uses([value]), node))


def _own_memories(node: fx.Node, value: Any) -> _Memories:
    fields: Iterator[tuple[int | None, Any]] = (
        enumerate(value) if isinstance(value, list | tuple) else iter([(None, value)])
    )
    dense = [(at, t) for at, t in fields if isinstance(t, Tensor) and t.layout == torch.strided]
    return _merged([(storage(t), _Memory(node, at, t.data_ptr())) for at, t in dense])


def _merged(pairs: Sequence[tuple[StorageWeakRef, _Memory | None]]) -> _Memories:
    found: _Memories = {}
    for place, memory in pairs:
        found[place] = memory if found.get(place, memory) is memory else None
    return found


def _only_looks(node: fx.Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view or node.target is operator.getitem or "view" in node.meta


def _call(node: Any, values: _Values) -> None:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    values[node] = node.target(*args, **kwargs)


def _launch(launch: Launch, pointers: list[tuple[int, _Memory, int]], values: _Values) -> None:
    for position, memory, offset in pointers:
        launch.numbers[position] = memory.tensor(values).data_ptr() + 4 * memory.start + offset
    launch()


def _view(
    node: fx.Node, memory: _Memory, offset: int, shape: Any, strides: Any, values: _Values
) -> None:
    whole = memory.tensor(values)
    start = whole.storage_offset() + memory.start + offset // 4
    values[node] = whole.as_strided(shape, strides, start)
