"""The derivatives of log-gamma, the zeta function, and the tails of the normal distribution."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from statistics import NormalDist

from shapefuse._builder import Operand, Value
from shapefuse._dtypes import FLOAT64, DType, math_type
from shapefuse._operators.pointwise import repeated_product
from shapefuse._operators.promotion import composite, converted, float_type
from shapefuse._operators.series import fitted, horner
from shapefuse._operators.table import Unsupported, lowers

_LARGEST_FACTORIAL = 170  # that float64 holds
_ERFCX_MIDDLE = 4.0  # the x that its fit puts at 0
# Of sqrt(-2 log p), the logarithms between which the tail of ndtri is fitted.
_TAIL_START, _TAIL_END = math.log(2), math.log(37.6)


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -Fraction(earlier) / (n + 1) if n else Fraction(1)


def _euler_maclaurin_lengths(dtype: DType) -> tuple[int, int]:
    """How many terms to add one by one, and how many corrections then reach the precision."""
    return (9, 12) if dtype is FLOAT64 else (4, 6)


@lowers("digamma")
@composite
def digamma(x: Value) -> Value:
    steps, corrections = _euler_maclaurin_lengths(x.dtype)
    start = (x < 0).select(1 - x, x)
    far = start + steps
    series = [0, *(float(_bernoulli(2 * k) / (2 * k)) for k in range(1, corrections + 1))]
    y = far.apply("log") - 0.5 / far - horner(1 / (far * far), series)
    for step in reversed(range(1, steps)):
        y = y - 1 / (start + step)
    y = y - 1 / start
    fraction = x - x.apply("round")
    reflected = fraction.eq(0).select(math.nan, y - math.pi / (fraction * math.pi).apply("tan"))
    return (x < 0).select(reflected, y)


def _hurwitz(s: Value, q: Value, inverse_power: Callable[[Value], Value], dtype: DType) -> Value:
    """The sum of (q + k)^-s over k from 0, in float64 and to the precision of `dtype`."""
    steps, corrections = _euler_maclaurin_lengths(dtype)

    def from_positive(start: Value) -> Value:
        far = start + steps
        last, inverse = inverse_power(far), 1 / far
        total, term = last * far / (s - 1) + last * 0.5, last * s * inverse
        for k in range(2, 2 * corrections + 1, 2):
            total = total + term * float(_bernoulli(k) / math.factorial(k))
            term = term * ((s + (k - 1)) * (s + k)) * (inverse * inverse)
        total = last.eq(0).select(0, total)
        for step in reversed(range(steps)):
            total = total + inverse_power(start + step)
        return total

    # From a negative q, the terms before 0 mirror those from 1 - fraction up to 1 - q.
    fraction, is_whole = q - q.apply("floor"), s.eq(s.apply("floor"))
    mirrored = from_positive(q.apply("ceil") - q) - from_positive(1 - q)
    mirrored = s.apply("rem", 2).eq(0).select(mirrored, -mirrored)
    after = from_positive((q <= 0).select(fraction, q))
    total = is_whole.select(mirrored + after, math.nan)
    return (q <= 0).select(q.eq(q.apply("floor")).select(math.inf, total), after)


@lowers("special_zeta")
def zeta(s: Operand, q: Operand) -> Value:
    dtype = float_type(s, q)
    s, q = (x.to(FLOAT64) for x in converted(dtype, s, q))
    y = _hurwitz(s, q, lambda x: x.apply("pow", -s), dtype)
    return s.eq(1).select(math.inf, (s < 1).select(math.nan, y)).to(dtype)


@lowers("polygamma")
def polygamma(n: int, x: Value) -> Value:
    if not isinstance(n, int) or not 0 <= n <= _LARGEST_FACTORIAL:
        raise Unsupported
    if n == 0:
        return digamma(x)
    dtype, s = float_type(x), x.builder.constant(n + 1, FLOAT64)
    y = _hurwitz(s, x.to(dtype).to(FLOAT64), lambda q: repeated_product(1 / q, n + 1), dtype)
    y *= float((-1) ** (n + 1) * math.factorial(n))
    if n == 1:  # eager reflects x, and the rounding of pi leaves its poles finite
        wide = x.to(dtype).to(math_type(dtype))
        sine = (wide * math.pi).apply("sin").to(FLOAT64)
        y = ((wide < 0) & wide.eq(wide.apply("floor"))).select(math.pi**2 / (sine * sine), y)
    return y.to(dtype)


def _levelled_erfcx(t: float) -> float:
    """(1 + 2x) erfcx(x). From 1 on it is an integral, taken by the trapezoidal rule."""
    x = _ERFCX_MIDDLE * (1 + t) / (1 - t)
    if x < 1:
        return (1 + 2 * x) * math.exp(x * x) * math.erfc(x)
    squares = ((step / 16) ** 2 for step in range(-112, 113))
    return (1 + 2 * x) * x / (16 * math.pi) * math.fsum(math.exp(-u) / (u + x * x) for u in squares)


@lowers("special_erfcx")
@composite
def erfcx(x: Value) -> Value:
    size = x.apply("abs")
    y = fitted(1 - 2 * _ERFCX_MIDDLE / (size + _ERFCX_MIDDLE), _levelled_erfcx) * 0.5 / (size + 0.5)
    return (x < 0).select((x * x).apply("exp") * 2 - y, y)


def _tail_ratio(t: float) -> float:
    radius = math.exp(_TAIL_START + (t + 1) / 2 * (_TAIL_END - _TAIL_START))
    return -NormalDist().inv_cdf(math.exp(-radius * radius / 2)) / radius


@lowers("special_ndtri")
@composite
def ndtri(p: Value) -> Value:
    """In the tails, 2p - 1 would lose the digits of p."""
    tail = p.minimum(1 - p)
    radius = (tail.apply("log") * -2).apply("sqrt")
    t = (radius.apply("log") - _TAIL_START) * (2 / (_TAIL_END - _TAIL_START)) - 1
    far = tail.eq(0).select(math.inf, radius * fitted(t, _tail_ratio)).apply("copysign", p - 0.5)
    return (t > -1).select(far, (p * 2 - 1).apply("erfinv") * math.sqrt(2))
