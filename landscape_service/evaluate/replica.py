"""A model that can be moved to any point of a subspace."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.core.subspace import (
    Subspace,
    batchnorm_layers,
    named_tensors,
    statistics_names,
    widened,
)
from landscape_service.evaluate.numerics import autocast, numerics
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.snapshot import borrowed, seed_all

_STANDARD = frozenset(vars(torch.nn.Module()))
_ABSENT = object()


def affine(row: Tensor, stack: Tensor) -> Tensor:
    """The combination of `stack`'s entries that `row`, which is (1, *coefficients), gives."""
    row = row.to(stack.dtype)
    if stack.is_cuda and torch.backends.cuda.matmul.allow_tf32:
        # TF32 has ten bits, which would round small steps away.
        return (row.reshape(-1, *[1] * (stack.ndim - 1)) * stack).sum(0)
    return (row @ stack.reshape(len(stack), -1)).reshape(stack.shape[1:])


class Replica:
    """Build one with `replica_of`. Its moving tensors live in standing buffers."""

    def __init__(self, objective: Objective, subspace: Subspace, device: torch.device) -> None:
        self.objective, self.device, self.model = objective, device, objective.model
        self.logarithmic = subspace.logarithmic
        self.stacks = {name: stack.to(device) for name, stack in subspace.stacks.items()}
        self.tensors = named_tensors(self.model)
        self._products = {}
        for name, stack in self.stacks.items():
            standing = stack[0].clone()
            self.tensors[name].data = standing
            self._products[name] = stack.reshape(len(stack), -1).T, standing.view(-1)
        self._dtypes = {stack.dtype for stack in self.stacks.values()}
        self.origin_row = self.rows(np.zeros((1, subspace.directions)))[0]
        self.recomputed = statistics_names(self.model) if objective.batchnorm_split else []
        self._buffers = [
            (module._buffers, name, buffer, buffer.clone())
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        self._attributes = [(vars(m), _snapshot(vars(m))) for m in self.model.modules()]
        self._caches: list[tuple[dict[str, Any], str, Any]] | None = None
        self._versions = [buffer._version for _, _, buffer, _ in self._buffers]

    @property
    def moving(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in (*self.stacks, *self.recomputed)}

    def rows(self, coefficients: Floats) -> Tensor:
        """Coefficients on the device, each row led by the origin's 1."""
        wide = bool(self._dtypes - {torch.float32})
        rows = torch.empty(
            (len(coefficients), coefficients.shape[1] + 1),
            dtype=torch.float64 if wide else torch.float32,
        )
        filled = rows.numpy()
        filled[:, 0] = 1
        for column in range(coefficients.shape[1]):
            filled[:, column + 1] = coefficients[:, column]
        return rows.to(self.device)

    def move_to(self, row: Tensor, names: Iterable[str] | None = None) -> None:
        """Write one point's weights, always from the origin."""
        self.undo_forward_passes()
        rows = {dtype: row.to(dtype) for dtype in self._dtypes}
        for name in self.stacks if names is None else names:
            matrix, standing = self._products[name]
            torch.mv(matrix, rows[matrix.dtype], out=standing)
            if name in self.logarithmic:
                standing.exp_()

    def undo_forward_passes(self) -> None:
        """A buffer that a pass changed, or a tensor that it cached, belongs to the last point."""
        for attributes, name, original in self._caches or ():
            if original is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = _copied(original)
        for index, (owner, name, buffer, original) in enumerate(self._buffers):
            owner[name] = buffer
            if buffer._version != self._versions[index]:
                self._versions[index] = buffer.copy_(original)._version

    def forward(self, inputs: Any, batch_number: int = 0) -> Any:
        """The outputs for `inputs`, which the model is free to change."""
        objective = self.objective
        if objective.random:
            seed_all(batch_number)
        with autocast(objective.precision, self.device):
            if objective.gradients:
                self.model.zero_grad()
                with torch.enable_grad():
                    outputs = tree.mapped(Tensor.detach, objective.forward(self.model, inputs))
            else:
                outputs = objective.forward(self.model, inputs)
        if self._caches is None:
            self._caches = [
                (attributes, name, before.get(name, _ABSENT))
                for attributes, before in self._attributes
                for name, now in _snapshot(attributes).items()
                if list(map(id, tree.tensors(now))) != list(map(id, tree.tensors(before.get(name))))
            ]
        return tree.mapped(widened, outputs)

    def recompute_statistics(self, batches: Iterable[Batch], channels_last: bool) -> None:
        """What `torch.optim.swa_utils.update_bn` does, with everything else in eval mode."""
        layers = batchnorm_layers(self.model).values()
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum, layer.training = None, True
        try:
            for number, batch in enumerate(batches):
                self.forward(private_copy(batch.inputs, channels_last), number)
        finally:
            for layer in layers:
                layer.training = False


def _snapshot(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A module's own attributes that could hold a cache."""
    kinds = (Tensor, dict, list, tuple, type(None))
    return {
        k: _copied(v) for k, v in attributes.items() if k not in _STANDARD and isinstance(v, kinds)
    }


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, dict | list) else value


def private_copy(inputs: Any, channels_last: bool = False) -> Any:
    if not channels_last:
        return tree.cloned(inputs)
    return tree.mapped(
        lambda t: t.clone(memory_format=torch.channels_last) if t.ndim == 4 else t.clone(), inputs
    )


@contextmanager
def replica_of(objective: Objective, subspace: Subspace, device: torch.device) -> Iterator[Replica]:
    with (
        torch.inference_mode(False),
        numerics(objective),
        borrowed(device, objective.model, *objective.criteria),
    ):
        yield Replica(objective, subspace, device)
