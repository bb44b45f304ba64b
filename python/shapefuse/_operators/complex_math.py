"""Complex numbers as pairs of real values.

The functions treat infinities, NaNs and signed zeros as C's Annex G does. Multiplication and
division treat them as PyTorch and NumPy do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from shapefuse._builder import Value
from shapefuse._dtypes import FLOAT64
from shapefuse._operators.pointwise import hypot, isinf, isnan

# Beyond this real part, tanh is 1 in float64, and its usual formula would soon overflow.
_TANH_SATURATES = 22.0
# Beyond this, exp overflows or soon will, and sinh and cosh are half of it.
_EXP_OVERFLOWS = 700.0
# Beyond this size, 1 is lost beside z squared, and the inverse functions take their limits.
_FAR = 1e9


class Complex(NamedTuple):
    re: Value
    im: Value


def widened(z: Complex) -> Complex:
    return Complex(z.re.to(FLOAT64), z.im.to(FLOAT64))


def select(condition: Value, a: Complex, b: Complex) -> Complex:
    return Complex(condition.select(a.re, b.re), condition.select(a.im, b.im))


def _number(like: Complex, re: float) -> Complex:
    constant = like.re.builder.constant
    return Complex(constant(re, like.re.dtype), constant(0, like.re.dtype))


def _scaled(z: Complex, factor: Value | float) -> Complex:
    return Complex(z.re * factor, z.im * factor)


def _longer_side(z: Complex) -> Value:
    return z.re.apply("abs").maximum(z.im.apply("abs"))


def _is_infinite(z: Complex) -> Value:
    """Even if the other part is NaN."""
    return isinf(z.re) | isinf(z.im)


def _is_far(z: Complex) -> Value:
    return _is_infinite(z) | (_longer_side(z) > _FAR)


def _has_no_phase(z: Complex) -> Value:
    return isinf(z.im) | isnan(z.im)


def add(a: Complex, b: Complex) -> Complex:
    return Complex(a.re + b.re, a.im + b.im)


def sub(a: Complex, b: Complex) -> Complex:
    return Complex(a.re - b.re, a.im - b.im)


def neg(z: Complex) -> Complex:
    return Complex(-z.re, -z.im)


def mul(a: Complex, b: Complex) -> Complex:
    return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def div(a: Complex, b: Complex) -> Complex:
    """Smith's method, which squares neither part of the divisor."""
    upright = b.re.apply("abs") >= b.im.apply("abs")
    a, b = (select(upright, z, Complex(z.im, -z.re)) for z in (a, b))
    by_zero = b.re.eq(0) & b.im.eq(0)
    ratio = b.im / b.re
    scale = b.re + b.im * ratio
    quotient = Complex((a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale)
    return select(by_zero, _scaled(a, math.inf), quotient)


def magnitude(z: Complex) -> Value:
    return hypot(z.re, z.im)


def angle(z: Complex) -> Value:
    return z.im.apply("atan2", z.re)


def polar(length: Value, turn: Value) -> Complex:
    return Complex(length * turn.apply("cos"), turn.eq(0).select(turn, length * turn.apply("sin")))


def sign(z: Complex) -> Complex:
    length = magnitude(z)
    return select(length.eq(0), z, div(z, Complex(length, _number(z, 0).im)))


def reciprocal(z: Complex) -> Complex:
    return div(_number(z, 1), z)


def sqrt(z: Complex) -> Complex:
    # Even powers of two keep the length from overflowing, and subnormal numbers from losing bits.
    root = (_longer_side(z) < 1e-290).select(z.re.builder.constant(2.0**60, z.re.dtype), 0.5)
    inner = _scaled(z, root * root)
    larger = ((inner.re.apply("abs") + magnitude(inner)) * 0.5).apply("sqrt") / root
    smaller = larger.eq(0).select(0, z.im.apply("abs") / (larger * 2))
    larger, smaller = (isinf(z.im).select(math.inf, part) for part in (larger, smaller))
    is_left = z.re < 0
    im = is_left.select(larger, smaller).apply("copysign", z.im)
    return Complex(is_left.select(smaller, larger), im)


def _grown(x: Value, factor: Value) -> Value:
    """exp(x) * factor, which may be finite where exp(x) is not."""
    half = (x * 0.5).apply("exp")
    return factor.eq(0).select(factor, half * factor * half)


def exp(z: Complex) -> Complex:
    length, cosine, sine = z.re.apply("exp"), z.im.apply("cos"), z.im.apply("sin")
    large = Complex(_grown(z.re, cosine), _grown(z.re, sine))
    result = select(z.re > _EXP_OVERFLOWS, large, polar(length, z.im))
    return select(isinf(z.re) & _has_no_phase(z), Complex(length, length * 0), result)


def expm1(z: Complex) -> Complex:
    half_sine, whole = (z.im * 0.5).apply("sin"), exp(z)
    near = z.re.apply("expm1") * z.im.apply("cos") - half_sine * half_sine * 2
    return Complex((z.re.apply("abs") > 1).select(whole.re - 1, near), whole.im)


def log(z: Complex) -> Complex:
    """Never forms the length, which may overflow, and near 1 has lost the shorter side."""
    longer = _longer_side(z)
    ratio = longer.eq(0).select(0, z.re.apply("abs").minimum(z.im.apply("abs")) / longer)
    re = longer.apply("log") + (ratio * ratio).apply("log1p") * 0.5
    return Complex(_is_infinite(z).select(math.inf, re), angle(z))


def log1p(z: Complex) -> Complex:
    far = log(Complex(z.re + 1, z.im))
    near = (z.re * (z.re + 2) + z.im * z.im).apply("log1p") * 0.5
    return Complex((magnitude(z) < 0.5).select(near, far.re), far.im)


def _mul_as_in_c(a: Complex, b: Complex) -> Complex:
    """Where the usual formula gives two NaNs, an infinite factor still gives an infinity."""

    def direction(z: Complex) -> Complex:
        units = (isinf(part).to(part.dtype).apply("copysign", part) for part in z)
        numbers = (isnan(part).select(0, part) for part in z)
        return select(_is_infinite(z), Complex(*units), Complex(*numbers))

    usual = mul(a, b)
    is_lost = isnan(usual.re) & isnan(usual.im) & (_is_infinite(a) | _is_infinite(b))
    return select(is_lost, _scaled(mul(direction(a), direction(b)), math.inf), usual)


def power(base: Complex, exponent: Complex) -> Complex:
    def is_zero(z: Complex) -> Value:
        return z.re.eq(0) & z.im.eq(0)

    vanishes = is_zero(base) & (exponent.re > 0)
    result = select(vanishes, _number(base, 0), exp(_mul_as_in_c(exponent, log(base))))
    return select(is_zero(exponent), _number(base, 1), result)


def _hyperbolic(name: str, x: Value, factor: Value) -> Value:
    """sinh(x) or cosh(x), times a factor. A zero wins over an infinity or a NaN."""
    sign = x.builder.constant(1, x.dtype).apply("copysign", x) if name == "sinh" else 1
    size, own = x.apply("abs"), x.apply(name)
    usual = own.eq(0).select(own * isnan(factor).select(1, factor), own * factor)
    far = _grown(size - math.log(2), factor * sign)
    return ((size > _EXP_OVERFLOWS) | factor.eq(0)).select(far, usual)


def _hyperbolic_pair(z: Complex, of_cosine: str, of_sine: str) -> Complex:
    re = _hyperbolic(of_cosine, z.re, z.im.apply("cos"))
    re = (isinf(z.re) & _has_no_phase(z)).select(math.inf, re)
    return Complex(re, _hyperbolic(of_sine, z.re, z.im.apply("sin")))


def sinh(z: Complex) -> Complex:
    return _hyperbolic_pair(z, "sinh", "cosh")


def cosh(z: Complex) -> Complex:
    return _hyperbolic_pair(z, "cosh", "sinh")


def tanh(z: Complex) -> Complex:
    """Kahan's form, which has no cancellation near the poles."""
    slope = (isinf(z.re) & _has_no_phase(z)).select(0, z.im.apply("tan"))
    secant = slope * slope + 1
    stretch = z.re.maximum(-_TANH_SATURATES).minimum(_TANH_SATURATES).apply("sinh")
    scale = secant * stretch * stretch + 1
    re = secant * (stretch * stretch + 1).apply("sqrt") * stretch / scale
    fade = ((z.re.apply("abs") - _TANH_SATURATES).maximum(0) * -2).apply("exp")
    return Complex(z.re.eq(0).select(z.re, re), z.im.eq(0).select(z.im, slope / scale * fade))


def _inverse_parts(z: Complex) -> tuple[Value, Value, Value]:
    """The real parts of asin and acos, and the size of their imaginary ones, by Kahan's forms."""
    height = z.im.apply("abs")
    a, b = sqrt(Complex(1 - z.re, -height)), sqrt(Complex(z.re + 1, height))
    is_far, is_on_axis = _is_far(z), z.re.eq(0)
    of_sine = z.re.apply("atan2", is_far.select(height, a.re * b.re - a.im * b.im))
    of_cosine = is_far.select(height.apply("atan2", z.re), a.re.apply("atan2", b.re) * 2)
    size = is_far.select(log(z).re + math.log(2), (a.re * b.im - a.im * b.re).apply("asinh"))
    return is_on_axis.select(z.re, of_sine), is_on_axis.select(math.pi / 2, of_cosine), size


def asin(z: Complex) -> Complex:
    re, _, size = _inverse_parts(z)
    return Complex(re, size.apply("copysign", z.im))


def acos(z: Complex) -> Complex:
    _, re, size = _inverse_parts(z)
    return Complex(re, size.apply("copysign", -z.im))


def acosh(z: Complex) -> Complex:
    _, turn, size = _inverse_parts(z)
    return Complex(size.apply("abs"), turn.apply("copysign", z.im))


def atanh(z: Complex) -> Complex:
    x, y = z.re.apply("abs"), z.im.apply("abs")
    to_pole = hypot(1 - x, y)
    re = (x / to_pole * 4 / to_pole).apply("log1p") * 0.25
    re = (to_pole < 1e-100).select((math.log(2) - to_pole.apply("log")) * 0.5, re)
    re = (_is_infinite(z) | x.eq(0)).select(0, re)
    im = (y * 2).apply("atan2", (1 - x) * (1 + x) - y * y) * 0.5
    im = (isinf(y) | (_longer_side(z) > 1e100)).select(math.pi / 2, im)
    return Complex(re.apply("copysign", z.re), im.apply("copysign", z.im))


def _turned(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """f(iz) / i: takes sinh to sin, asin to asinh, and so on."""

    def turned(z: Complex) -> Complex:
        result = function(Complex(-z.im, z.re))
        return Complex(result.im, -result.re)

    return turned


def sigmoid(z: Complex) -> Complex:
    is_left, one = z.re < 0, _number(z, 1)
    small = exp(select(is_left, z, neg(z)))
    return div(select(is_left, small, one), add(one, small))


FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "acos": acos,
    "acosh": acosh,
    "asin": asin,
    "asinh": _turned(asin),
    "atan": _turned(atanh),
    "atanh": atanh,
    "cos": lambda z: cosh(Complex(-z.im, z.re)),
    "cosh": cosh,
    "sin": _turned(sinh),
    "sinh": sinh,
    "tan": _turned(tanh),
    "tanh": tanh,
    "exp": exp,
    "exp2": lambda z: exp(_scaled(z, math.log(2))),
    "expm1": expm1,
    "log": log,
    "log10": lambda z: _scaled(log(z), 1 / math.log(10)),
    "log1p": log1p,
    "log2": lambda z: _scaled(log(z), 1 / math.log(2)),
    "reciprocal": reciprocal,
    "rsqrt": lambda z: reciprocal(sqrt(z)),
    "sqrt": sqrt,
    "sigmoid": sigmoid,
    "silu": lambda z: mul(z, sigmoid(z)),
    "sign": sign,
}
