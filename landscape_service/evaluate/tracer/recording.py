"""Runs part of a graph, and notes each kernel's arguments and in which memory its tensors lie."""

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from landscape_service.evaluate.native.compiling import Launch, launched
from landscape_service.evaluate.native.memory import allocated, tables
from landscape_service.evaluate.tracer.graphs import Part
from landscape_service.evaluate.tracer.tape import storage
from landscape_service.torch_internals import version

Values = dict[Any, Any]


class LayoutChanged(Exception):
    """A result is not laid out as in the recording, as when a mask selects other rows."""


@dataclass(eq=False)
class Memory:
    """A replay finds it `start` floats into one of its values, or into one `field` of that."""

    recorded_at: int
    holder: Any = None
    field: int | None = None
    start: int = 0

    def tensor(self, values: Values) -> Any:
        return values[self.holder] if self.field is None else values[self.holder][self.field]


@dataclass(eq=False)
class Allocation(Memory):
    """Made for a kernel. It is for the replay to choose its holder and its start."""

    size: int = 0


_Memories = dict[StorageWeakRef, Memory | None]
"""None where two values that share memory now may not do so next time."""


class Step(NamedTuple):
    run: Callable[[Values], None]
    uses: Collection[fx.Node | Allocation]
    only_for: fx.Node | None = None
    """It has no effect but to give this value."""


def layout_of(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.layout == torch.strided and value.stride()
    return tuple(map(layout_of, value)) if isinstance(value, list | tuple) else repr(value)


class Recording:
    def __init__(self, part: Part, values: Values) -> None:
        """Afterwards `values` has the results. It sets context variables, so give it a copy."""
        self.steps: list[Step] = []
        self.tables: set[Tensor] = set()
        self._values = values
        self._memories = {node: _own_memories(node, value) for node, value in values.items()}
        self._allocations: dict[StorageWeakRef, Allocation] = {}
        last_reader = {source: node for node in part.nodes for source in node.all_input_nodes}
        for node in part.nodes:
            self._record(node)
            for source in node.all_input_nodes:
                if last_reader[source] is node and source not in part.results:
                    del values[source]

    def allocations_behind(self, nodes: Iterable[fx.Node]) -> list[Allocation]:
        places = dict.fromkeys(place for node in nodes for place in self._memories[node])
        return [self._allocations[place] for place in places if place in self._allocations]

    def _record(self, node: fx.Node) -> None:
        launched.set(launches := list[Launch]())
        allocated.set(fresh := list[Tensor]())
        value = self._values[node] = _result(node, self._values)
        sources, own = node.all_input_nodes, _own_memories(node, value)
        new = {storage(t): Allocation(t.data_ptr(), size=t.numel()) for t in fresh}
        known = _merged(pair for each in sources for pair in self._memories[each].items()) | new
        shared = {place: known.get(place) for place in own}
        if _is_by_kernels_alone(value, launches, fresh, known):
            self._allocations |= new
            self._memories[node] = shared
            self._record_launches(node, launches, known)
        else:
            is_view = _is_view(node, self._values) and bool(shared) and all(shared.values())
            self._memories[node] = shared if is_view else own
            uses: list[Any] = [*sources, *self.allocations_behind(sources)]
            call = partial(_call, node, layout_of(value))
            self.steps.append(Step(call, uses, node if is_view else None))

    def _record_launches(self, node: fx.Node, launches: Sequence[Launch], known: Any) -> None:
        def uses(tensors: Iterable[Tensor]) -> Collection[Any]:
            places = list(map(storage, tensors))
            holders = [known[place].holder for place in places]
            return dict.fromkeys(filter(None, [*holders, *map(self._allocations.get, places)]))

        def located(tensor: Tensor) -> tuple[Memory, int]:
            memory = known[storage(tensor)]
            return memory, tensor.data_ptr() - memory.recorded_at

        for launch in launches:
            varying = _varying(launch)
            launch.tensors = {at: t for at, t in launch.tensors.items() if at not in varying}
            self.tables.update(launch.tensors.values())
            pointers = [(at, *located(tensor)) for at, tensor in varying.items()]
            self.steps.append(Step(partial(_launch, launch, pointers), uses(varying.values())))
        value = self._values[node]
        view = partial(_view, node, *located(value), value.shape, value.stride())
        self.steps.append(Step(view, uses([value]), node))


def _varying(launch: Launch) -> dict[int, Tensor]:
    return {at: tensor for at, tensor in launch.tensors.items() if id(tensor) not in tables}


def _is_by_kernels_alone(
    value: Any, launches: Sequence[Launch], fresh: Sequence[Tensor], known: _Memories
) -> bool:
    """Had torch helped, it would have written to `fresh` memory, or made memory of its own."""
    if not (launches and isinstance(value, Tensor)) or any(version(t) != 0 for t in fresh):
        return False
    touched = [value, *(tensor for each in launches for tensor in _varying(each).values())]
    return all(known.get(storage(tensor)) for tensor in touched)


def _is_view(node: fx.Node, values: Values) -> bool:
    """Of one tensor, at a place that no other's values decide."""
    by_schema = getattr(node.target, "is_view", False) or node.target is operator.getitem
    others = (values[each] for each in node.all_input_nodes[1:])
    return (by_schema or "view" in node.meta) and not any(map(torch.is_tensor, others))


def _own_memories(node: fx.Node, value: Any) -> _Memories:
    fields: Any = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
    dense = [(at, t) for at, t in fields if isinstance(t, Tensor) and t.layout == torch.strided]
    return _merged((storage(t), Memory(t.data_ptr(), node, at)) for at, t in dense)


def _merged(pairs: Iterable[tuple[StorageWeakRef, Memory | None]]) -> _Memories:
    found: _Memories = {}
    for place, memory in pairs:
        found[place] = memory if found.get(place, memory) is memory else None
    return found


def _result(node: Any, values: Values) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)


def _call(node: fx.Node, layout: Hashable, values: Values) -> None:
    values[node] = _result(node, values)
    if layout_of(values[node]) != layout:
        raise LayoutChanged


def _launch(launch: Launch, pointers: list[tuple[int, Memory, int]], values: Values) -> None:
    for position, memory, offset in pointers:
        launch.numbers[position] = memory.tensor(values).data_ptr() + 4 * memory.start + offset
    launch()


def _view(
    node: fx.Node, memory: Memory, offset: int, shape: Any, strides: Any, values: Values
) -> None:
    whole = memory.tensor(values)
    start = whole.storage_offset() + memory.start + offset // 4
    values[node] = whole.as_strided(shape, strides, start)
