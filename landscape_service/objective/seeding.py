"""The global random generators of Python, NumPy and torch."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_generators = threading.RLock()  # The members of a matrix run in threads.


def seed_all(seed: int) -> None:
    """Seeds every global generator, without initialising CUDA."""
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


def random_state() -> tuple[object, ...]:
    """The state of all global generators. It compares unequal once any has been used."""
    _, key, position, *_ = np.random.get_state()
    of_numpy = bytes(key), position  # type: ignore[arg-type]
    of_torch = torch.get_rng_state().numpy().tobytes()
    of_gpu = torch.cuda.get_rng_state().tolist() if _gpus_in_use() else None
    return random.getstate(), *of_numpy, of_torch, of_gpu


def _gpus_in_use() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Seeds the global generators for a block, and then puts them back where they were."""
    with _generators:
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        gpus = _gpus_in_use()
        try:
            with torch.random.fork_rng(devices=gpus):
                seed_all(seed)
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if not gpus:
                _seed_cuda_once_it_starts(torch.initial_seed())
