"""Names for values whose type only the user, or a file, decides."""

from collections.abc import Callable
from typing import Any, TypeAlias

UserBatch: TypeAlias = Any
"""A batch as the user's loader yields it: tensors in any containers."""

ModelInputs: TypeAlias = Any
"""The part of a batch that goes to the model."""

Targets: TypeAlias = Any
"""The part of a batch that goes to the loss."""

Outputs: TypeAlias = Any
"""What the user's model returns."""

Tree: TypeAlias = Any
"""Tensors and other values, nested in any containers."""

UserFunction: TypeAlias = Callable[..., Any]
"""A loss, a metric, a measure or a factory that the user wrote."""

StateValue: TypeAlias = Any
"""An entry of a state dict: a tensor, or a module's extra state."""

Json: TypeAlias = Any
"""Plain data, as JSON or TOML holds it."""

TorchArgument: TypeAlias = Any
"""An argument or a result of a torch operation that is being watched."""

Label: TypeAlias = Any
"""A value along one dimension of a matrix, such as a seed or a checkpoint's name."""
