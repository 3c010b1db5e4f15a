"""The process-wide settings under which evaluation runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from landscape_service.objective.objective import HALVES, Objective, Precision
from landscape_service.objective.seeding import seeded

_OLDER_MATMUL_NAMES = {"tf32": "high", "bf16": "medium"}
# How far two right evaluations of one output may differ, relative to its scale.
_DOUBLE_ROUNDING = 1e-10
_SINGLE_ROUNDING = 5e-5
_COARSER_ROUNDING = {"tf32": 5e-3, "float16": 5e-3, "bfloat16": 4e-2}

_keeps_casts = ContextVar("keeps_casts", default=False)

Result = TypeVar("Result")


@contextmanager
def numerics(objective: Objective) -> Iterator[None]:
    """Sets the job's default dtype and TF32, seeds the generators, and turns gradients off."""
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(objective.default_dtype)
    try:
        with tf32(objective.precision == "tf32"), seeded(), torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(default_dtype)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 in every backend, and afterwards puts each back as it was."""
    backends: Any = torch.backends  # Its switches have no types.
    switches = {
        "cuda.matmul": backends.cuda.matmul,
        "mkldnn.matmul": backends.mkldnn.matmul,
        "cudnn.conv": backends.cudnn.conv,
        "cudnn.rnn": backends.cudnn.rnn,
        "mkldnn.conv": backends.mkldnn.conv,
        "mkldnn.rnn": backends.mkldnn.rnn,
    }
    general = backends.fp32_precision
    backends.fp32_precision = "none"  # The others inherit this one, which would hide their own.
    saved = {name: switch.fp32_precision for name, switch in switches.items()}

    def choose(precisions: Mapping[str, str]) -> None:
        # Torch has an older set of switches too, and refuses to read either set if they disagree.
        matmul = _OLDER_MATMUL_NAMES.get(precisions["mkldnn.matmul"], "highest")
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = precisions["cudnn.conv"] == "tf32"
        for name, switch in switches.items():
            switch.fp32_precision = precisions[name]

    choose(dict.fromkeys(switches, "tf32" if allowed else "ieee"))
    try:
        yield
    finally:
        choose(saved)
        backends.fp32_precision = general


@contextmanager
def cudnn_benchmark() -> Iterator[None]:
    """Lets cuDNN time its algorithms for each shape of input, and keep the quickest."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


SWITCHES: dict[str, Callable[[], AbstractContextManager[None]]] = {
    "cudnn_benchmark": cudnn_benchmark,
    "tf32": lambda: tf32(True),
}
"""The rungs that are only a setting of torch's, by their field of `Plan`."""


@contextmanager
def switched_on(names: Iterable[str]) -> Iterator[None]:
    """Turns on these `SWITCHES`, and leaves the others as they are."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(SWITCHES[name]())
        yield


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    """Torch's autocast for a half precision, and a context that does nothing for any other."""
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


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """`torch.compile`, without the rewrites that could turn a NaN into a number."""
    return torch.compile(
        function,
        options={
            "pattern_matcher": False,
            "joint_graph_constant_folding": False,
            "compile_threads": torch.get_num_threads(),
        },
    )


def rounding(precision: Precision, dtype: torch.dtype) -> float:
    """How far two right evaluations of one output may differ, relative to its scale."""
    if dtype in (torch.float64, torch.complex128):
        return _DOUBLE_ROUNDING
    return _COARSER_ROUNDING.get(precision, _SINGLE_ROUNDING)
