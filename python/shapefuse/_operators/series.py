"""Polynomials that stand for a function, with as many terms as the dtype can tell apart."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from shapefuse._builder import Operand, Value
from shapefuse._dtypes import FLOAT64

_NODES = 64


def _negligible(x: Value) -> float:
    return 2.0**-53 if x.dtype is FLOAT64 else 2.0**-26


def horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    """The constant comes first."""
    total = x.builder.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def power_series(x: Value, coefficient: Callable[[int], float], reach: float) -> Value:
    """For |x| up to `reach`, and a sum of about 1 or more."""
    degrees = itertools.count(2)
    count = next(k for k in degrees if abs(coefficient(k)) * reach**k < _negligible(x))
    return horner(x, [coefficient(k) for k in range(count)])


def _cosine(steps: int) -> float:
    """In steps of half the angle between nodes. The argument is reduced exactly."""
    steps %= 4 * _NODES
    return math.sin(math.pi * (abs(steps - 2 * _NODES) - _NODES) / (2 * _NODES))


@functools.cache
def _interpolate(function: Callable[..., float], *parameters: float) -> list[float]:
    values = {odd: function(_cosine(odd), *parameters) for odd in range(1, 2 * _NODES, 2)}
    return [
        math.fsum(y * _cosine(k * odd) for odd, y in values.items()) * (2 if k else 1) / _NODES
        for k in range(_NODES)
    ]


def fitted(t: Value, function: Callable[..., float], *parameters: float) -> Value:
    """`function(t, *parameters)` by its Chebyshev series. It must be smooth from -1 to 1, and
    about 1 or less."""
    series = _interpolate(function, *parameters)
    count = next(k for k in range(2, _NODES) if max(map(abs, series[k : k + 2])) < _negligible(t))
    twice, later, last = t + t, t.builder.constant(0, t.dtype), t.builder.constant(0, t.dtype)
    for coefficient in reversed(series[1:count]):  # Clenshaw's recurrence
        later, last = twice * later + (coefficient - last), later
    return t * later - last + series[0]
