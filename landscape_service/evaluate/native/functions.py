"""Elementwise functions of a kernel's values, right to float32's rounding. NaN stays NaN."""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial

from landscape_service.evaluate.native.language import (
    FLOAT,
    Value,
    at_least,
    at_most,
    intrinsic,
    unfused_sum,
    where,
)

aten = torch.ops.aten

LOWEST = torch.finfo(torch.float32).min
_LOG2_E = 1 / math.log(2)
_ROUNDING = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's last bits.
_NORMAL_TAIL = 6.0  # Beyond it lies a billionth of a normal distribution.


def _polynomial(coefficients: Sequence[float], x: Value) -> Any:
    return reduce(lambda total, each: total * x + each, coefficients[::-1])


@cache
def _growth_rate() -> list[float]:
    """(2^x - 1) / x, near zero."""
    x = np.cos(np.linspace(0, np.pi, 100)) / 2
    return list(Polynomial.fit(x, np.expm1(x / _LOG2_E) / x, 4).convert().coef)


@cache
def _log2_of_normal_tail() -> list[float]:
    x = np.linspace(0, _NORMAL_TAIL, 400)
    tail = np.array([math.erfc(each / math.sqrt(2)) / 2 for each in x])
    return list(Polynomial.fit(x, np.log2(tail), 6, w=tail + 1e-6).convert().coef)


def _exp2(x: Value, exponent: int = 0) -> tuple[Value, Value]:
    """2^(n + exponent) and 2^r - 1, where n is the integer nearest to x, and r the rest."""
    shift = _ROUNDING + 127 + exponent  # With float32's bias.
    shifted = x + shift
    rest = x - (shifted - shift)
    return (shifted.bits_as("i32") << 23).bits_as(FLOAT), rest * _polynomial(_growth_rate(), rest)


def exp(x: Value) -> Any:
    """Zero below 2e-38. Half the power of two is formed, since the whole may overflow alone."""
    half, growth = _exp2(_clamp(x * _LOG2_E, -126.0, 128.0), -1)
    return (growth * 2.0 + 2.0) * half


def _expm1(x: Value) -> Any:
    """For x up to 20, beyond which it stays level."""
    power, growth = _exp2(_clamp(x * _LOG2_E, -30.0, 30.0))
    return power * growth + (power - 1.0)


def tanh(x: Value) -> Any:
    growth = _expm1(x + x)
    return growth / (growth + 2.0)


def sigmoid(x: Value) -> Any:
    return 1.0 / (exp(-x) + 1.0)


def _gelu(x: Value, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
    size = at_most(abs(x), _NORMAL_TAIL)
    power, growth = _exp2(_polynomial(_log2_of_normal_tail(), size))
    return (x + abs(x)) * 0.5 - size * (power * growth + power)


def _elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Any:
    return where(x > 0.0, x, _expm1(x * input_scale) * alpha) * scale


def _power(x: Value, exponent: int) -> Any:
    return reduce(Value.__mul__, [x] * int(exponent))


def _add(x: Value, y: Any, alpha: float = 1.0) -> Any:
    """Fused with a product, a * a - b * b could be negative where a equals b."""
    return unfused_sum(x, y if alpha == 1 else y * alpha)


def _clamp(x: Value, low: float | None = None, high: float | None = None) -> Any:
    x = x if low is None else at_least(x, low)
    return x if high is None else at_most(x, high)


CHEAP: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: _add,
    aten.sub.Tensor: lambda x, y, alpha=1: _add(x, -y, alpha),
    aten.rsub.Scalar: lambda x, y, alpha=1: _add(-x * alpha, y),
    aten.mul.Tensor: Value.__mul__,
    aten.mul.Scalar: Value.__mul__,
    aten.div.Tensor: Value.__truediv__,
    aten.neg.default: Value.__neg__,
    aten.abs.default: abs,
    aten.square.default: lambda x: x * x,
    aten.pow.Tensor_Scalar: _power,
    aten.sqrt.default: lambda x: intrinsic("sqrt", x),
    aten.rsqrt.default: lambda x: 1.0 / intrinsic("sqrt", x),
    aten.clamp.default: _clamp,
    aten.relu.default: lambda x: _clamp(x, 0.0),
    aten.relu6.default: lambda x: _clamp(x, 0.0, 6.0),
    aten.hardtanh.default: lambda x, low=-1.0, high=1.0: _clamp(x, low, high),
    aten.hardswish.default: lambda x: x * _clamp(x + 3.0, 0.0, 6.0) * (1 / 6),
    aten.leaky_relu.default: lambda x, slope=0.01: where(x < 0.0, x * slope, x),
    aten.tanh_backward.default: lambda gradient, y: gradient * (1.0 - y * y),
    aten.sigmoid_backward.default: lambda gradient, y: gradient * (1.0 - y) * y,
}
COSTLY: dict[Any, Callable[..., Any]] = {
    aten.exp.default: exp,
    aten.tanh.default: tanh,
    aten.sigmoid.default: sigmoid,
    aten.silu.default: lambda x: x / (exp(-x) + 1.0),
    aten.gelu.default: _gelu,
    aten.elu.default: _elu,
}
"""Each is faster than torch's even alone."""
ELEMENTWISE = CHEAP | COSTLY
POWERS = 2, 3, 4
"""The exponents that `pow` may have."""
