"""The process-wide settings under which evaluation runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from landscape_service.objective.objective import HALVES, Objective, Precision
from landscape_service.objective.seeding import seeded

_MATMUL = {"tf32": "high", "bf16": "medium"}
_keeps_casts = ContextVar("keeps_casts", default=False)


@contextmanager
def numerics(objective: Objective) -> Iterator[None]:
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(objective.default_dtype)
    try:
        with tf32(objective.precision == "tf32"), seeded(), torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(default_dtype)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    switches = [backends.cuda.matmul, onednn.matmul, cudnn.conv, cudnn.rnn, onednn.conv, onednn.rnn]
    general, backends.fp32_precision = backends.fp32_precision, "none"  # Others inherit this one.
    saved = [switch.fp32_precision for switch in switches]

    # Torch has two sets of switches, and refuses to read either if they disagree.
    def choose(precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(_MATMUL.get(precisions[1], "highest"))
        cudnn.allow_tf32 = precisions[2] == "tf32"
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    choose(["tf32" if allowed else "ieee"] * len(switches))
    try:
        yield
    finally:
        choose(saved)
        backends.fp32_precision = general


@contextmanager
def gpu_switches(cudnn_benchmark: bool, allows_tf32: bool) -> Iterator[None]:
    """Turns on those that are true, and leaves the others as they are."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before or cudnn_benchmark
    try:
        with tf32(True) if allows_tf32 else nullcontext():
            yield
    finally:
        torch.backends.cudnn.benchmark = before


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    if precision not in HALVES:
        return nullcontext()
    # Inside a caller's own autocast, cached casts would outlive the point that they are of.
    return torch.autocast(device.type, HALVES[precision], cache_enabled=_keeps_casts.get())


@contextmanager
def casts_kept(precision: Precision, device: torch.device) -> Iterator[None]:
    """Lets autocast cast each weight once. Whoever writes weights must clear its cache."""
    token = _keeps_casts.set(True)
    try:
        # Torch empties the cache when the outermost autocast ends.
        with torch.autocast(device.type, enabled=False) if precision in HALVES else nullcontext():
            yield
    finally:
        _keeps_casts.reset(token)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, without the rewrites that could turn a NaN into a number."""
    options: dict[str, Any] = {
        "pattern_matcher": False,
        "joint_graph_constant_folding": False,
        "compile_threads": torch.get_num_threads(),
    }
    return torch.compile(function, options=options)


def rounding(precision: Precision, dtype: torch.dtype) -> float:
    """How far two right evaluations of one output may differ, relative to its scale."""
    if dtype in (torch.float64, torch.complex128):
        return 1e-10
    return {"tf32": 5e-3, "float16": 5e-3, "bfloat16": 4e-2}.get(precision, 5e-5)
