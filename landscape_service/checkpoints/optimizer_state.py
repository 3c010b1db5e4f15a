"""Reads Adam's second moments from a checkpoint, and finds the parameter that each belongs to."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.parameter_order import Shape, matchings
from landscape_service.checkpoints.state_dicts import match_state
from landscape_service.checkpoints.weight_files import read_weight_file, saved_folder
from landscape_service.core.aliases import Tree
from landscape_service.core.errors import JobError, listed
from landscape_service.core.tensors import widened

_TRAINERS_FILE = "optimizer.pt"
_DEEPEST = 4  # How far inside a checkpoint an optimiser's state is looked for.
_GIVE_NAMES = (
    "Give it the whole model's names, as in Adam(model.named_parameters()), or add the list "
    "`param_names` to each of the saved `param_groups`."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Slot:
    """One parameter of an optimiser."""

    name: str | None
    scale: Tensor | None
    """(sqrt(v) + eps)^(-1/2). A parameter that never had a gradient has none."""


_Groups = list[list[_Slot]]


def adam_scales(path: Path, model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    """For each named parameter, (sqrt(v) + eps)^(-1/2), where v is Adam's corrected second moment.

    `path` is a checkpoint, an optimiser's own file, or a folder that a Trainer wrote.
    """
    folder = saved_folder(path)
    if folder and (folder / _TRAINERS_FILE).exists():
        path = folder / _TRAINERS_FILE
    optimizers = list(filter(None, map(_adam_groups, _optimizers_in(read_weight_file(path)))))
    if not optimizers:
        raise JobError(
            f"{path} holds no state of Adam that has taken a step. Name the file with "
            "`optimizer.state_dict()` as curvature.optimizer."
        )
    scales: dict[str, Tensor] = {}
    for groups in optimizers:  # Such as a GAN's two, of which one may be another model's.
        found = _by_parameter(groups, model, str(path))
        if twice := found.keys() & scales.keys():
            raise JobError(
                f"{path} holds several optimisers that fit {listed(sorted(twice), 2)}. Save the "
                "one that you mean by itself, and name it as curvature.optimizer."
            )
        scales |= found
    if not scales:
        raise JobError(
            f"The optimiser in {path} does not fit the model's parameters in their order. If it is "
            f"this model's: {_GIVE_NAMES}"
        )
    if missing := [name for name in names if name not in scales]:
        raise JobError(
            f"The optimiser in {path} has no second moment for {listed(missing, 4)}. Leave out "
            "what it does not train, with model.vary."
        )
    return {name: scales[name] for name in names}


def _optimizers_in(contents: Tree, depth: int = 0) -> Iterator[Mapping[str, Tree]]:
    """Every optimiser's state dict inside a checkpoint."""
    if isinstance(contents, Mapping) and {"state", "param_groups"} <= contents.keys():
        yield contents
    elif isinstance(contents, Mapping | list | tuple) and depth < _DEEPEST:
        for inner in contents.values() if isinstance(contents, Mapping) else contents:
            yield from _optimizers_in(inner, depth + 1)


def _adam_groups(optimizer: Mapping[str, Tree]) -> _Groups:
    """An optimiser's parameters, group by group. There are none unless it is of Adam's kind."""
    groups = []
    for group in optimizer["param_groups"]:
        keys = group["params"]
        names = group.get("param_names") or [key if isinstance(key, str) else None for key in keys]
        scales = (_scale(optimizer["state"].get(key, {}), group) for key in keys)
        groups.append([_Slot(*pair) for pair in zip(names, scales, strict=True)])
    return groups if any(slot.scale is not None for group in groups for slot in group) else []


def _scale(state: Mapping[str, Tree], group: Mapping[str, Tree]) -> Tensor | None:
    """(sqrt(v) + eps)^(-1/2) for one parameter, with the v that its next step would divide by."""
    moment = state.get("max_exp_avg_sq" if group.get("amsgrad") else "exp_avg_sq")
    steps = float(state.get("step", group.get("step", 0)))
    if moment is None or "betas" not in group or not steps:
        return None
    if moment.is_complex():
        raise JobError("Adam's preconditioner is not supported for complex parameters.")
    corrected = widened(moment) / (1 - float(group["betas"][1]) ** steps)
    return torch.rsqrt(corrected.sqrt() + float(group["eps"]))


def _by_parameter(groups: _Groups, model: nn.Module, source: str) -> dict[str, Tensor]:
    """One optimiser's scales by the model's names. Empty if it does not fit the model."""
    slots = [slot for group in groups for slot in group]
    names = {slot.name for slot in slots}
    if None not in names and len(names) == len(slots):  # Those within two modules may repeat.
        table = {slot.name: slot.scale for slot in slots if slot.scale is not None}
        try:
            return match_state(table, model, source, required=())
        except JobError:
            return {}
    parameters = dict(model.named_parameters())
    trained = {name: each for name, each in parameters.items() if each.requires_grad}
    candidates = trained if len(trained) == len(slots) else parameters
    shapes: list[list[Shape | None]] = [
        [None if slot.scale is None else tuple(slot.scale.shape) for slot in group]
        for group in groups
    ]
    model_shapes = [tuple(each.shape) for each in candidates.values()]
    found = matchings(shapes, model_shapes)
    if found is None or len(found) > 1:
        raise JobError(
            f"The optimiser in {source} has no names, and its groups and shapes fit the model's "
            f"parameters in more than one way. {_GIVE_NAMES}"
        )
    if found and len(set(model_shapes)) < len(model_shapes):
        log.info("The optimiser has no names, so each group is taken to be in the model's order.")
    return _scales_of(groups, list(candidates), found[0]) if found else {}


def _scales_of(
    groups: _Groups, names: Sequence[str], matching: Mapping[tuple[int, int], int]
) -> dict[str, Tensor]:
    scales = {
        names[number]: groups[group][slot].scale for (group, slot), number in matching.items()
    }
    return {name: scale for name, scale in scales.items() if scale is not None}
