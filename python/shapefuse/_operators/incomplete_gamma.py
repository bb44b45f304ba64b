"""The regularised incomplete gamma functions, in float64 and to the precision of their dtype.

The three methods and their regions are those of Gil, Segura and Temme, 2012.
"""

import functools
import math
from fractions import Fraction

from shapefuse._builder import Value
from shapefuse._dtypes import FLOAT64
from shapefuse._operators.promotion import converted, float_type
from shapefuse._operators.series import horner
from shapefuse._operators.table import lowers

_LARGE = 12  # from this a on, the uniform expansion serves where x is near it


@functools.cache
def _of_ratio(n: int) -> Fraction:
    """A coefficient of r - 1 in powers of eta, where eta^2 / 2 = r - 1 - log(r)."""
    mixed = sum(k * _of_ratio(k) * _of_ratio(n + 1 - k) for k in range(2, n))
    return (_of_ratio(n - 1) - mixed) / (n + 1) if n > 1 else Fraction(n)


@functools.cache
def _of_inverse(n: int) -> Fraction:
    """The same of eta / (r - 1)."""
    earlier = sum(_of_inverse(k) * _of_ratio(n + 1 - k) for k in range(n))
    return -Fraction(earlier) if n else Fraction(1)


def _series(a: Value, x: Value, terms: int) -> Value:
    """1 + x / (a + 1) (1 + x / (a + 2) (1 + ...)), as one fraction."""
    scale = 1 / (a + 1)
    top = bottom = a.builder.constant(1, FLOAT64)
    for n in reversed(range(terms)):
        bottom = bottom * (scale * n + 1)
        top = bottom + top * (x * scale)
    return top / bottom


def _continued_fraction(a: Value, x: Value, terms: int) -> Value:
    """Legendre's, for Gamma(a, x) e^x / x^a."""
    scale = 1 / x
    top, bottom = a.builder.constant(1, FLOAT64), a.builder.constant(0, FLOAT64)
    for n in range(terms, 0, -1):
        link = (a - n) * scale * (scale * n)
        top, bottom = (x - a + (2 * n - 1)) * scale * top + link * bottom, top
    return bottom * scale / top


def _incomplete_gamma(is_upper: bool, a: Value, x: Value) -> Value:
    dtype = float_type(a, x)
    a, x = (a.builder.detach(each).to(FLOAT64) for each in converted(dtype, a, x))
    powers, sums, links = (30, 44, 50) if dtype is FLOAT64 else (14, 28, 14)
    is_large, excess = a >= _LARGE, (x - a) / a
    logarithm = is_large.select(x / a, x).apply("log")
    distance = excess - (excess < -0.5).select(logarithm, excess.apply("log1p"))
    eta = (distance * 2).apply("sqrt").apply("copysign", excess)
    betas = [a.builder.constant(0, FLOAT64)] * 2
    for n in reversed(range(powers)):
        betas.insert(0, betas[1] * (1 / a) * (n + 2) + float(_of_inverse(n + 1)))
    # x^a / (e^x Gamma(a + 1)). For a large a, its exponents would cancel.
    exponent = is_large.select(-a * distance, a * logarithm - x - (a + 1).apply("lgamma"))
    stirling = (a * (2 * math.pi)).apply("sqrt") * (betas[1] / a + 1)
    weight = exponent.apply("exp") / is_large.select(stirling, 1)

    is_near = is_large & (distance <= 0.5)
    gives_upper = is_near.select(x > a, (x > a + 1) & (x > 2))
    correction = weight * horner(eta, betas[:powers])
    near = (a * distance).apply("sqrt").apply("erfc") * 0.5
    near = near + gives_upper.select(correction, -correction)
    far = gives_upper.select(a * _continued_fraction(a, x, links), _series(a, x, sums))
    tail = is_near.select(near, (weight > 0).select(weight * far, 0)).minimum(1)
    y = gives_upper.eq(is_upper).select(tail, 1 - tail)

    start, end = float(is_upper), float(not is_upper)
    y = (a.ne(a) | x.ne(x)).select(math.nan, y)
    y = x.eq(math.inf).select(end, y)
    y = (x.eq(0) | a.eq(math.inf)).select(start, y)
    y = a.eq(0).select(end, y)
    is_open = (a.eq(0) & ~(x > 0)) | (a.eq(math.inf) & x.eq(math.inf))
    return (is_open | (a < 0) | (x < 0)).select(math.nan, y).to(dtype)


lowers("igamma")(functools.partial(_incomplete_gamma, False))
lowers("igammac")(functools.partial(_incomplete_gamma, True))
