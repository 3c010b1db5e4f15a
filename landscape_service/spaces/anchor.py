"""The checkpoint that a space is laid around: which of its tensors move, and which cannot."""

from collections.abc import Collection, Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn

from landscape_service.core.aliases import StateValue
from landscape_service.core.tensors import is_extra_state, statistics_names, widened
from landscape_service.objective.digests import digest
from landscape_service.spaces.directions import Direction


class Anchor:
    """The tensors of the model that a space is laid around.

    Take them before an inline worker gives the model other memory.
    """

    def __init__(self, model: nn.Module, moving: Direction) -> None:
        self.parameters, self.statistics = moving, statistics_names(model)
        self.state = saved = model.state_dict()
        self._buffers = {n: saved[n] for n, b in model.named_buffers() if n in saved and _mixes(b)}
        chosen = {id(p) for name, p in model.named_parameters() if name in moving}
        self.still = [
            name
            for name in self._buffers
            if name not in self.statistics and not _moves_whole(model, name, chosen)
        ]
        """The buffers that belong to parameters which stay."""

    def buffers(self, interpolated: Collection[str]) -> dict[str, Tensor]:
        """The buffers that move, given which BatchNorm statistics are `interpolated`."""
        staying = {*self.still, *self.statistics}.difference(interpolated)
        return {n: widened(b).cpu() for n, b in self._buffers.items() if n not in staying}


def differing_entries(
    first: Mapping[str, StateValue], second: Mapping[str, StateValue]
) -> dict[str, StateValue]:
    """The first's masks, counters and extra state that differ. No line can pass through them."""
    return {
        name: value
        for name, value in first.items()
        if name in second and is_discrete(name, value) and digest(value) != digest(second[name])
    }


def _mixes(value: object) -> bool:
    """Whether this is a tensor that can take values between those of two checkpoints."""
    if not (isinstance(value, Tensor) and value.layout == torch.strided):
        return False
    return value.is_floating_point() or value.is_complex()


def is_discrete(name: str, value: object) -> bool:
    """Whether this entry of a state dict has no values between those of two checkpoints."""
    return is_extra_state(name) or not (_mixes(value) or name.endswith("num_batches_tracked"))


def _moves_whole(model: nn.Module, buffer: str, chosen: set[int]) -> bool:
    """Whether all the parameters move in the smallest module that has some, and this buffer."""
    for owner in reversed(list(accumulate(buffer.split(".")[:-1], getattr, initial=model))):
        if held := {id(p) for p in owner.parameters() if _mixes(p) and p.numel()}:
            return held <= chosen
    return False
