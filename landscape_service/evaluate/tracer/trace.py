"""Records the part of a forward pass that depends on the point.

Every operation passes the dispatcher, hooks and parametrisations included, so no use of a weight
goes unseen. An operation on values that cannot move simply runs, and its result becomes a constant:
that is how everything upstream of the first moving weight is computed once. The rest becomes a
graph with no side effects.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.tracer import shapes
from landscape_service.evaluate.tracer.multihead import multi_head_attention
from landscape_service.evaluate.tracer.tape import Tape, operands, storage
from landscape_service.objective import tree
from landscape_service.torch_internals import RESHAPE_ALIAS, UNSAFE_VIEW, DispatchMode, schema

aten = torch.ops.aten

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
    assemble: Callable[[Sequence[Tensor]], Any]
    tape: Tape
    """Gives the `data` for other inputs of the same form."""

    @cached_property
    def outline(self) -> str:
        return shapes.outline(self.graph)

    @cached_property
    def sizes(self) -> dict[str, Any]:
        return shapes.sizes(self.graph)


def trace(
    function: Callable[[], Any],
    inputs: Sequence[Tensor],
    moving: Mapping[str, Tensor],
    fixed: Sequence[Tensor],
    gradients: bool = False,
) -> tuple[Trace, dict[str, Tensor]]:
    """With the values of its `data`. `inputs` are the tensors that `function` gives the model."""
    recorder = _Recorder(inputs, moving, fixed)
    # In inference mode operations arrive whole (`linear`), not in their parts (`t`, `addmm`).
    with torch.inference_mode(not gradients), torch.no_grad(), _Border(recorder), recorder:
        outputs = function()
    if recorder.refusal:  # The model caught it.
        raise recorder.refusal
    leaves, assemble = tree.flatten(outputs)
    recorder.graph.output([recorder.node(leaf) for leaf in leaves])
    recorder.tape.close()
    # A container built around placeholders keeps none of this pass's outputs alive.
    assemble = tree.flatten(assemble([torch.empty(0)] * len(leaves)))[1]
    return Trace(recorder.graph, assemble, recorder.tape), recorder.data


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.storage_offset()


class _Recorder(DispatchMode):
    def __init__(
        self, inputs: Sequence[Tensor], moving: Mapping[str, Tensor], fixed: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.graph, self.tape = fx.Graph(), Tape(inputs)
        self.data: dict[str, Tensor] = {}
        self.refusal: PathRefused | None = None
        # Values are known by their memory, so that aliases cannot slip through.
        self._moving: dict[StorageWeakRef, dict[Any, fx.Node]] = {}
        self._constant: dict[StorageWeakRef, dict[Any, fx.Node]] = {}
        self._model = {storage(tensor) for tensor in (*fixed, *moving.values())}
        for name, tensor in moving.items():
            node = self._placeholder(tensor, weight=name)
            self._moving.setdefault(storage(tensor), {})[_view(tensor)] = node

    def refuse(self, reason: str) -> PathRefused:
        self.refusal = PathRefused(reason)
        return self.refusal

    def moves(self, tensor: Tensor) -> bool:
        return storage(tensor) in self._moving

    def node(self, tensor: Tensor) -> fx.Node:
        memory, view = storage(tensor), _view(tensor)
        if memory in self._moving:
            if view not in self._moving[memory]:
                raise self.refuse("a value is changed in place through another view of it")
            return self._moving[memory][view]
        known = self._constant.setdefault(memory, {})
        # A model's integers are mostly positions and masks, cut to the length of each batch.
        is_weight = memory in self._model and (tensor.is_floating_point() or tensor.is_complex())
        if view not in known and is_weight:
            known[view] = self._placeholder(tensor, fixed=tensor, identity=(memory.cdata, view))
        elif view not in known:
            known[view] = self._placeholder(tensor, data=None)
            self.data[known[view].name] = tensor
            self.tape.keep(known[view].name, tensor)
        return known[view]

    def _placeholder(self, tensor: Tensor, **meta: Any) -> fx.Node:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        node.meta.update(meta, shape=tensor.shape, dtype=tensor.dtype)
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = operands([*args, *kwargs.values()])
        moves = any(map(self.moves, given))
        if moves:
            self._require_fixed_shapes(op, args)
            nodes = fx.node.map_aggregate(
                (args, kwargs), lambda a: self.node(a) if isinstance(a, Tensor) else a
            )
        written = _written(op, args, kwargs)
        for tensor in written:
            self._before_write(tensor, moves)
        result = op(*args, **kwargs)
        if moves and written:
            self._record_in_place(op, nodes, given, written)
        elif moves:
            self._record(op, nodes, given, result)
        else:
            self.tape.add(op, args, kwargs, result)
        return result

    def _require_fixed_shapes(self, op: Any, args: Any) -> None:
        if _is_shaped_by(self.moves, op, args) or op in _LAYOUT_BOUND:
            raise self.refuse(f"the result of {op} depends on values or on memory layout")

    def _before_write(self, tensor: Tensor, moves: bool) -> None:
        if storage(tensor) in self._model:
            raise self.refuse("the model changes its own weights or buffers")
        read = self._constant.pop(storage(tensor), {})
        for node in read.values():
            self.data[node.name] = self.data[node.name].clone()
        # A replay leaves out the writes that move, and keeps no earlier versions.
        if not (self.moves(tensor) or (self.tape.owns(tensor) and (moves or not read))):
            self.tape.is_replayable = False

    def _record(self, op: Any, nodes: Any, given: list[Tensor], result: Any) -> None:
        parts = [result] if isinstance(result, Tensor) else result
        if not isinstance(parts, list | tuple) or any(
            not isinstance(part, Tensor | None) for part in parts
        ):
            raise self.refuse(f"Python reads a value that moves ({op})")
        still = {storage(operand) for operand in given if not self.moves(operand)}
        whole = self.graph.call_function(_LAYOUT_FREE.get(op, op), *nodes)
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
        self, op: Any, nodes: Any, given: list[Tensor], written: list[Tensor]
    ) -> None:
        name, target = op.overloadpacket.__name__, written[0]
        pure = getattr(getattr(aten, name[:-1], None), schema(op).overload_name or "default", None)
        if op.namespace != "aten" or not name.endswith("_") or pure is None or len(written) > 1:
            raise self.refuse(f"{op} writes into one of its arguments")
        node = self.graph.call_function(pure, *nodes)
        if any(torch.promote_types(each.dtype, target.dtype) != target.dtype for each in given):
            node = self.graph.call_function(aten.to.dtype, (node, target.dtype))
        node.meta.update(shape=target.shape, dtype=target.dtype)
        # The graph does not update other views of this memory, so they may not be used again.
        self._moving[storage(target)] = {_view(target): node}


def _is_shaped_by(matters: Callable[[Tensor], bool], op: Any, args: Any) -> bool:
    """Whether the result's shape depends on values. Of an index, only on masks that matter."""
    if op is aten.index.Tensor:
        return any(index.dtype == torch.bool and matters(index) for index in operands(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags or op in _SHAPED_BY_VALUES


def _written(op: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    if not schema(op).is_mutable:
        return []
    declared = schema(op).arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | dict(kwargs)
    return operands(given.get(a.name) for a in declared if a.is_write)


class _Border(TorchFunctionMode):
    """Catches the ways out of torch that do not pass the dispatcher, and whole functions."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func is functional.multi_head_attention_forward:
            masks = [(kwargs or {}).get(key) for key in ("attn_mask", "key_padding_mask")]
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
        return func(*args, **(kwargs or {}))
