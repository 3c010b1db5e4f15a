"""Records the part of a forward pass that depends on the point.

Every operation passes the dispatcher, hooks and parametrisations included, so no use of a weight
goes unseen. An operation on values that cannot move simply runs, and its result becomes a constant:
that is how everything upstream of the first moving weight is computed once. The rest becomes a
graph with no side effects.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from landscape_service.core.aliases import Outputs, TorchArgument
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.tracer import shapes
from landscape_service.evaluate.tracer.graphs import NodeArgument, aten
from landscape_service.evaluate.tracer.multihead import multi_head_attention
from landscape_service.evaluate.tracer.tape import Tape, operands, storage
from landscape_service.objective import tree
from landscape_service.torch_internals import (
    RESHAPE_ALIAS,
    UNSAFE_VIEW,
    DispatchMode,
    OpOverload,
    schema,
)

Assemble = Callable[[Sequence[Tensor]], Outputs]
"""Puts a graph's flat outputs back into the containers that the model returns."""

_NodeCall = tuple[tuple[NodeArgument, ...], dict[str, NodeArgument]]
"""An operation's positional and keyword arguments, with nodes in place of tensors."""

_NodesByMemory = dict[StorageWeakRef, dict[Hashable, fx.Node]]
"""For each piece of memory, the node of each `_view` of it."""

# The graph may run in another memory layout, in which only `reshape` is always possible.
_LAYOUT_FREE = {
    aten.view.default: aten.reshape.default,
    UNSAFE_VIEW: aten.reshape.default,
}
_LAYOUT_BOUND = {aten.as_strided.default, RESHAPE_ALIAS}
_SHAPED_BY_VALUES = {aten.where.default, aten.argwhere.default, aten.nonzero_numpy.default}
_LEAVING_TORCH = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "tensor", "new_tensor"}


@dataclass(frozen=True)
class Trace:
    """A graph whose placeholders each carry one of `weight`, `fixed` or `data` in their meta."""

    graph: fx.Graph
    assemble: Assemble
    tape: Tape
    """Gives the `data` for other inputs of the same form."""

    @cached_property
    def outline(self) -> str:
        return shapes.outline(self.graph)

    @cached_property
    def sizes(self) -> shapes.Sizes:
        return shapes.sizes(self.graph)


def trace(
    function: Callable[[], Outputs],
    inputs: Sequence[Tensor],
    moving: Mapping[str, Tensor],
    fixed: Sequence[Tensor],
    gradients: bool = False,
) -> tuple[Trace, dict[str, Tensor]]:
    """Runs `function` once, and returns its trace and the values of the trace's `data`.

    `inputs` are the tensors that `function` gives the model, and `moving` those of the model's that
    change from point to point. The rest of the model's must be in `fixed`. With `gradients`, the
    model may turn them on. Raises `PathRefused` if a graph cannot stand for the pass.
    """
    recorder = _GraphRecorder(inputs, moving, fixed)
    # In inference mode operations arrive whole (`linear`), not in their parts (`t`, `addmm`).
    with torch.inference_mode(not gradients), torch.no_grad(), _PythonGuard(recorder), recorder:
        outputs = function()
    if recorder.refusal:  # The model caught it.
        raise recorder.refusal
    leaves, assemble = tree.flatten(outputs)
    recorder.graph.output([recorder.node(leaf) for leaf in leaves])
    recorder.tape.close()
    # A container built around placeholders keeps none of this pass's outputs alive.
    hollow = assemble([torch.empty(0)] * len(leaves))
    _, assemble = tree.flatten(hollow)
    return Trace(recorder.graph, assemble, recorder.tape), recorder.data


def _view(tensor: Tensor) -> Hashable:
    """A key for the way in which a tensor reads its memory."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.storage_offset()


class _GraphRecorder(DispatchMode):
    """Runs each operation, and adds it to the graph if an operand moves, or else to the tape."""

    def __init__(
        self, inputs: Sequence[Tensor], moving: Mapping[str, Tensor], fixed: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.tape = Tape(inputs)
        self.data: dict[str, Tensor] = {}
        self.refusal: PathRefused | None = None
        # Values are known by their memory, so that aliases cannot slip through.
        self._moving: _NodesByMemory = {}
        self._constant: _NodesByMemory = {}
        self._model_memory = {storage(tensor) for tensor in (*fixed, *moving.values())}
        for name, tensor in moving.items():
            node = self._placeholder(tensor, weight=name)
            self._moving.setdefault(storage(tensor), {})[_view(tensor)] = node

    def refuse(self, reason: str) -> PathRefused:
        """Returns an error to raise, and remembers it in case the model catches it."""
        self.refusal = PathRefused(reason)
        return self.refusal

    def moves(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory holds values that depend on the point."""
        return storage(tensor) in self._moving

    def node(self, tensor: Tensor) -> fx.Node:
        """The node that stands for `tensor`. A constant gets a placeholder when first asked for."""
        memory = storage(tensor)
        view = _view(tensor)
        if memory in self._moving:
            if view not in self._moving[memory]:
                raise self.refuse("a value is changed in place through another view of it")
            return self._moving[memory][view]
        views = self._constant.setdefault(memory, {})
        if view not in views:
            views[view] = self._constant_placeholder(tensor)
        return views[view]

    def _constant_placeholder(self, tensor: Tensor) -> fx.Node:
        """Adds an input that does not move: a `fixed` one for a weight, and otherwise `data`."""
        memory = storage(tensor)
        # A model's integers are mostly positions and masks, cut to the length of each batch.
        is_integral = not (tensor.is_floating_point() or tensor.is_complex())
        if memory in self._model_memory and not is_integral:
            return self._placeholder(tensor, fixed=tensor, identity=(memory.cdata, _view(tensor)))
        node = self._placeholder(tensor, data=None)
        self.data[node.name] = tensor
        self.tape.keep(node.name, tensor)
        return node

    def _placeholder(self, tensor: Tensor, **meta: object) -> fx.Node:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        node.meta.update(meta, shape=tensor.shape, dtype=tensor.dtype)
        return node

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: tuple[TorchArgument, ...] = (),
        kwargs: dict[str, TorchArgument] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        tensors = operands([*args, *kwargs.values()])
        written = _written(op, args, kwargs)
        if not any(map(self.moves, tensors)):
            for tensor in written:
                self._before_write(tensor, write_moves=False)
            result = op(*args, **kwargs)
            self.tape.add(op, args, kwargs, result)
            return result
        if self._is_shaped_by_values(op, args) or op in _LAYOUT_BOUND:
            raise self.refuse(f"the result of {op} depends on values or on memory layout")
        call: _NodeCall = fx.node.map_aggregate((args, kwargs), self._as_node_argument)
        for tensor in written:
            self._before_write(tensor, write_moves=True)
        result = op(*args, **kwargs)
        if written:
            self._record_in_place(op, call, tensors, written)
        else:
            self._record(op, call, tensors, result)
        return result

    def _as_node_argument(self, value: object) -> NodeArgument:
        return self.node(value) if isinstance(value, Tensor) else value

    def _is_shaped_by_values(self, op: OpOverload, args: tuple[TorchArgument, ...]) -> bool:
        """Whether the result's shape depends on values. In an index, only a moving mask counts."""
        if op is aten.index.Tensor:
            indices = operands(args[1])
            return any(index.dtype == torch.bool and self.moves(index) for index in indices)
        return torch.Tag.dynamic_output_shape in op.tags or op in _SHAPED_BY_VALUES

    def _before_write(self, tensor: Tensor, write_moves: bool) -> None:
        """Saves what the graph has read of `tensor`, and notes if the write spoils the tape."""
        memory = storage(tensor)
        if memory in self._model_memory:
            raise self.refuse("the model changes its own weights or buffers")
        read = self._constant.pop(memory, {})
        for node in read.values():
            self.data[node.name] = self.data[node.name].clone()
        if self.moves(tensor):
            return
        # A replay leaves out the writes that move, and keeps no earlier versions.
        loses_what_was_read = bool(read) and not write_moves
        if loses_what_was_read or not self.tape.owns(tensor):
            self.tape.is_replayable = False

    def _record(
        self, op: OpOverload, call: _NodeCall, tensors: list[Tensor], result: TorchArgument
    ) -> None:
        """Adds an operation that writes none of its operands, `tensors`, to the graph."""
        parts = result if isinstance(result, list | tuple) else [result]
        if result is None or not all(isinstance(part, Tensor | None) for part in parts):
            raise self.refuse(f"Python reads a value that moves ({op})")
        still = {storage(tensor) for tensor in tensors if not self.moves(tensor)}
        whole = self.graph.call_function(_LAYOUT_FREE.get(op, op), *call)
        for index, part in enumerate(parts):
            if part is None or storage(part) in still:
                continue
            node = whole
            if part is not result:
                node = self.graph.call_function(operator.getitem, (whole, index))
            node.meta.update(shape=part.shape, dtype=part.dtype)
            # An operation that returns its input, such as dropout in eval mode, drops out here.
            self._moving.setdefault(storage(part), {}).setdefault(_view(part), node)

    def _record_in_place(
        self, op: OpOverload, call: _NodeCall, tensors: list[Tensor], written: list[Tensor]
    ) -> None:
        """Adds an operation such as `add_` to the graph, in its form without side effects."""
        pure = _out_of_place(op)
        if pure is None or len(written) > 1:
            raise self.refuse(f"{op} writes into one of its arguments")
        (target,) = written
        node = self.graph.call_function(pure, *call)
        dtype = target.dtype
        if any(torch.promote_types(tensor.dtype, dtype) != dtype for tensor in tensors):
            node = self.graph.call_function(aten.to.dtype, (node, dtype))
        node.meta.update(shape=target.shape, dtype=dtype)
        # The graph does not update other views of this memory, so they may not be used again.
        self._moving[storage(target)] = {_view(target): node}


def _out_of_place(op: OpOverload) -> OpOverload | None:
    """The counterpart of an in-place operation, such as `add` for `add_`, if torch has one."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_"):
        return None
    overloads = getattr(aten, name.removesuffix("_"), None)
    return getattr(overloads, schema(op).overload_name or "default", None)


def _written(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    """The tensors among its arguments that an operation writes."""
    if not schema(op).is_mutable:
        return []
    declared = schema(op).arguments
    names = [argument.name for argument in declared]
    by_name = dict(zip(names, args, strict=False)) | dict(kwargs)
    return operands(by_name.get(argument.name) for argument in declared if argument.is_write)


class _PythonGuard(TorchFunctionMode):
    """Watches torch's Python functions for what the dispatcher does not show.

    It catches values that leave torch, as by `tolist`, and swaps in `multi_head_attention`.
    """

    def __init__(self, recorder: _GraphRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func is functional.multi_head_attention_forward:
            masks = [kwargs.get(key) for key in ("attn_mask", "key_padding_mask")]
            # Where every key is hidden, the layer's own kernel gives NaN, and this one zeros.
            if any(map(self._recorder.moves, operands(masks))):
                raise self._recorder.refuse("the mask of an attention layer moves")
            func = multi_head_attention
        if name in _LEAVING_TORCH:
            read = tree.tensors(args[1:] if name == "new_tensor" else args)
            if any(map(self._recorder.moves, read)):
                raise self._recorder.refuse(f"Python reads a value that moves ({name})")
            if any(map(self._recorder.tape.owns, read)):
                self._recorder.tape.is_replayable = False
        return func(*args, **kwargs)
