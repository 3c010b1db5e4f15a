"""The global random generators of Python, NumPy and torch."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_generators = threading.RLock()  # The members of a matrix run in threads.


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    else:
        _seed_cuda_once_it_starts(seed)


def _seed_cuda_once_it_starts(seed: int) -> None:
    if torch.cuda.device_count():  # Neither call initialises CUDA.
        torch.cuda.manual_seed_all(seed)


def random_state() -> tuple[Any, ...]:
    """Compares unequal once any global generator has been used."""
    _, key, position, *_ = np.random.get_state()
    on_gpu = torch.cuda.get_rng_state().tolist() if _gpus_in_use() else None
    return random.getstate(), bytes(key), position, torch.get_rng_state().numpy().tobytes(), on_gpu  # type: ignore[arg-type]


def _gpus_in_use() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Afterwards the caller's generators are where they were."""
    with _generators:
        python_state, numpy_state, gpus = random.getstate(), np.random.get_state(), _gpus_in_use()
        try:
            with torch.random.fork_rng(devices=gpus):
                seed_all(seed)
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if not gpus:
                _seed_cuda_once_it_starts(torch.initial_seed())
