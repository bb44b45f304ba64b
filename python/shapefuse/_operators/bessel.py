"""Bessel's functions of order 0 and 1, and Airy's.

Each is a power series near 0. Further out it is its leading asymptotic term times a factor near 1,
which is fitted as a function of 1 / x to the values that an integral gives.
"""

import functools
import math
from collections.abc import Callable

from shapefuse._builder import Value
from shapefuse._operators.promotion import composite
from shapefuse._operators.series import fitted, power_series
from shapefuse._operators.table import lowers

_EULER_GAMMA = 0.5772156649015329
_NEAR = 2.0
_NEAR_FOR_I = 8.0  # its series has no cancellation


def _factor_of_k(z: complex, order: float) -> complex:
    """K(z) exp(z) sqrt(2z / pi): the mean of (1 + u / 2z)^(order - 1/2) under a gamma distribution,
    by the trapezoidal rule in log u."""
    places = [math.exp(step / 5) for step in range(-400, 21)]
    weights = [math.exp(-u) * u ** (order + 0.5) for u in places]
    terms = [w * (1 + u / (2 * z)) ** (order - 0.5) for u, w in zip(places, weights, strict=True)]
    total = complex(math.fsum(t.real for t in terms), math.fsum(t.imag for t in terms))
    return total / math.fsum(weights)


def _decaying(t: float, order: float) -> float:
    return _factor_of_k(2 * _NEAR / (t + 1), order).real


def _oscillating(t: float, order: float, is_imaginary: bool) -> float:
    factor = _factor_of_k(-2j * _NEAR / (t + 1), order)
    return factor.imag if is_imaginary else factor.real


def _growing(t: float, order: int) -> float:
    """I(x) exp(-x) sqrt(x), by the midpoint rule over a half turn."""
    x = 2 * _NEAR_FOR_I / (t + 1)
    count = 16 + int(8 * math.sqrt(x))
    turns = (math.pi * (step + 0.5) / count for step in range(count))
    terms = (math.exp(-2 * x * math.sin(a / 2) ** 2) * math.cos(order * a) for a in turns)
    return math.fsum(terms) / count * math.sqrt(x)


def _wave(x: Value, order: float, delay: float) -> Value:
    """Hankel's form, whose leading term is cos(x - delay). That difference would round."""
    t = 2 * _NEAR / x - 1
    p, q = (fitted(t, _oscillating, order, is_imaginary) for is_imaginary in (False, True))
    c, s = math.cos(delay), math.sin(delay)
    return (p * c + q * s) * x.apply("cos") + (p * s - q * c) * x.apply("sin")


def _series(
    x: Value, order: int, sign: int, reach: float, weight: Callable[[int], float] = lambda _: 1
) -> Value:
    """I for a sign of 1, and J for -1."""

    def coefficient(k: int) -> float:
        return weight(k) / (math.factorial(k) * math.factorial(k + order))

    total = power_series(x * x * (sign / 4), coefficient, reach**2 / 4)
    return total * x * 0.5 if order else total


def _singular_series(x: Value, order: int, sign: int) -> Value:
    """The part of K, or of Y, that has the logarithm."""

    def harmonic_mean(k: int) -> float:
        return math.fsum(1 / i for last in (k, k + order) for i in range(1, last + 1)) / 2

    logarithm = x.apply("log") + (_EULER_GAMMA - math.log(2))
    plain, weighted = _series(x, order, sign, _NEAR), _series(x, order, sign, _NEAR, harmonic_mean)
    return logarithm * plain - weighted


def _with_parity(y: Value, x: Value, order: int) -> Value:
    return (x < 0).select(-y, y) if order else y


@composite
def bessel_i(x: Value, order: int, is_scaled: bool = False) -> Value:
    size = x.apply("abs")
    near = _series(size, order, 1, _NEAR_FOR_I)
    far = fitted(2 * _NEAR_FOR_I / size - 1, _growing, order) * size.apply("rsqrt")
    if is_scaled:
        near = near * (-size).apply("exp")
    else:
        far = far * size.apply("exp")
    return _with_parity((size <= _NEAR_FOR_I).select(near, far), x, order)


@composite
def bessel_k(x: Value, order: int, is_scaled: bool = False) -> Value:
    singular = _singular_series(x, order, 1)
    near = 1 / x + singular if order else -singular
    far = fitted(2 * _NEAR / x - 1, _decaying, order) * (math.pi / 2 / x).apply("sqrt")
    if is_scaled:
        near = near * x.apply("exp")
    else:
        far = far * (-x).apply("exp")
    return x.eq(0).select(math.inf, (x <= _NEAR).select(near, far))


@composite
def bessel_j(x: Value, order: int) -> Value:
    size = x.apply("abs")
    far = _wave(size, order, (order + 0.5) * math.pi / 2) * (2 / math.pi / size).apply("sqrt")
    return _with_parity((size <= _NEAR).select(_series(size, order, -1, _NEAR), far), x, order)


@composite
def bessel_y(x: Value, order: int) -> Value:
    singular = _singular_series(x, order, -1)
    near = (singular - 1 / x if order else singular) * (2 / math.pi)
    far = _wave(x, order, (order + 1.5) * math.pi / 2) * (2 / math.pi / x).apply("sqrt")
    return x.eq(0).select(-math.inf, (x <= _NEAR).select(near, far))


def _enter(name: str, function: Callable[..., Value], **options: int) -> None:
    lowers(name)(functools.partial(function, **options))


for _order, _name in enumerate(("i0", "special_i1")):
    _enter(_name, bessel_i, order=_order)
    _enter(f"special_i{_order}e", bessel_i, order=_order, is_scaled=True)
    _enter(f"special_modified_bessel_i{_order}", bessel_i, order=_order)
    _enter(f"special_modified_bessel_k{_order}", bessel_k, order=_order)
    _enter(f"special_scaled_modified_bessel_k{_order}", bessel_k, order=_order, is_scaled=True)
    _enter(f"special_bessel_j{_order}", bessel_j, order=_order)
    _enter(f"special_bessel_y{_order}", bessel_y, order=_order)


@lowers("special_spherical_bessel_j0")
@composite
def spherical_bessel_j0(x: Value) -> Value:
    return x.apply("abs").eq(math.inf).select(0, x.eq(0).select(1, x.apply("sin") / x))


def _airy_series(x: Value, first: int) -> Value:
    """The solution of y'' = xy that starts with x to the power `first`, over that power."""

    def coefficient(k: int) -> float:
        return 1 / math.prod((3 * i + first) * (3 * i + first - 1) for i in range(1, k + 1))

    return power_series(x * x * x, coefficient, (1.5 * _NEAR) ** 2)


@lowers("special_airy_ai")
@composite
def airy_ai(x: Value) -> Value:
    at_zero, slope = 3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3)
    near = _airy_series(x, 0) * at_zero + _airy_series(x, 1) * x * slope
    root = x.apply("abs").apply("sqrt")
    phase = x.apply("abs") * root * 2 / 3
    decaying = fitted(2 * _NEAR / phase - 1, _decaying, 1 / 3) * (-phase).apply("exp") * 0.5
    far = (x > 0).select(decaying, _wave(phase, 1 / 3, math.pi / 4))
    y = (phase <= _NEAR).select(near, far * (root * math.pi).apply("rsqrt"))
    return x.eq(math.inf).select(math.nan, y)  # as eager has it
