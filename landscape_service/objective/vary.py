"""Which of a model's parameters `model.vary` lets move."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from landscape_service.core.errors import JobError, suggest


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern of `vary` names this tensor, or a module that holds it."""
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


def select(model: nn.Module, vary: Sequence[str] | None = None) -> dict[str, Tensor]:
    """The parameters that `vary` matches under any of their names, in their own dtypes."""
    movable = {
        name: parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if (parameter.is_floating_point() or parameter.is_complex()) and parameter.numel()
    }
    if not movable:
        raise JobError("The model has no floating-point parameters, so nothing can move.")
    if vary is not None and not vary:
        raise JobError("model.vary is empty, so nothing would move. Remove it, or name parameters.")
    chosen: set[int] = set()
    patterns = ["*"] if vary is None else vary
    for pattern in patterns:
        names = [name for name in movable if matches(name, pattern)]
        if not names:
            raise JobError(
                f"model.vary: '{pattern}' matches no parameter. {suggest(pattern, movable)}"
            )
        chosen |= {id(movable[name]) for name in names}
    return {
        name: parameter.detach() if parameter.is_meta else parameter.detach().cpu()
        for name, parameter in model.named_parameters()
        if id(parameter) in chosen
    }
