"""Using the caller's model and random generators, and handing them back as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from landscape_service.core.subspace import widened


@contextmanager
def borrowed(device: torch.device, *roots: nn.Module) -> Iterator[None]:
    """Put modules in eval mode on `device`, with buffers of their own, then undo it all.

    The model is used in place, since hooks and losses may refer to it and would miss a copy.
    Inside, rebind a parameter's `.data` before writing to it.
    """
    together = nn.ModuleList(roots)
    modes = [root.training for root in roots]
    states = [(m, vars(m).copy(), dict(m._buffers)) for m in together.modules()]
    parameters = [(p, p.data, p.grad) for p in together.parameters()]
    try:
        for parameter, data, _ in parameters:
            parameter.grad = None
            parameter.data = widened(data).to(device)
        # Counters stay on the host: BatchNorm reads its own in every training step.
        copies = {
            id(b): widened(b).to(device if b.ndim or b.is_floating_point() else "cpu", copy=True)
            for b in together.buffers()
        }
        for module, _, buffers in states:
            for name, buffer in buffers.items():
                module._buffers[name] = copies.get(id(buffer))
        together.train().eval()  # Some models drop what they have cached when they start to train.
        yield
    finally:
        for root, mode in zip(roots, modes, strict=True):
            root.train(mode)
        for parameter, data, gradient in parameters:
            parameter.grad = None
            parameter.data = data
            parameter.grad = gradient
        for module, attributes, buffers in states:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.clear()
            module._buffers.update(buffers)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def random_state() -> tuple[Any, ...]:
    """Compares unequal once any global generator has been used."""
    _, key, position, *_ = np.random.get_state()
    on_gpu = torch.cuda.get_rng_state().tolist() if _gpus_in_use() else None
    return random.getstate(), bytes(key), position, torch.get_rng_state().numpy().tobytes(), on_gpu  # type: ignore[arg-type]


def _gpus_in_use() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=_gpus_in_use()):
            seed_all(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
