"""Complex numbers as pairs of real values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from shapefuse._builder import Value
from shapefuse._dtypes import FLOAT64
from shapefuse._operators.pointwise import hypot, isinf

# Beyond this real part, tanh is 1 in float64, and its usual formula would soon overflow.
_TANH_SATURATES = 22.0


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
    ratio = by_zero.select(0, b.im / b.re)
    scale = b.re + b.im * ratio
    return Complex((a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale)


def magnitude(z: Complex) -> Value:
    return hypot(z.re, z.im)


def angle(z: Complex) -> Value:
    return z.im.apply("atan2", z.re)


def polar(length: Value, turn: Value) -> Complex:
    return Complex(length * turn.apply("cos"), turn.eq(0).select(turn, length * turn.apply("sin")))


def sign(z: Complex) -> Complex:
    length = magnitude(z)
    return select(length.eq(0), z, Complex(z.re / length, z.im / length))


def reciprocal(z: Complex) -> Complex:
    return div(_number(z, 1), z)


def sqrt(z: Complex) -> Complex:
    larger = (z.re.apply("abs") * 0.5 + magnitude(z) * 0.5).apply("sqrt")
    smaller = larger.eq(0).select(0, z.im.apply("abs") / (larger * 2))
    smaller = isinf(z.im).select(math.inf, smaller)
    is_left = z.re < 0
    im = is_left.select(larger, smaller).apply("copysign", z.im)
    return Complex(is_left.select(smaller, larger), im)


def exp(z: Complex) -> Complex:
    return polar(z.re.apply("exp"), z.im)


def expm1(z: Complex) -> Complex:
    half_sine = (z.im * 0.5).apply("sin")
    return Complex(z.re.apply("expm1") * z.im.apply("cos") - half_sine * half_sine * 2, exp(z).im)


def log(z: Complex) -> Complex:
    return Complex(magnitude(z).apply("log"), angle(z))


def log1p(z: Complex) -> Complex:
    far = log(Complex(z.re + 1, z.im))
    near = (z.re * (z.re + 2) + z.im * z.im).apply("log1p") * 0.5
    return Complex((magnitude(z) < 0.5).select(near, far.re), far.im)


def power(base: Complex, exponent: Complex) -> Complex:
    def is_zero(z: Complex) -> Value:
        return z.re.eq(0) & z.im.eq(0)

    vanishes = is_zero(base) & (exponent.re > 0)
    result = select(vanishes, _number(base, 0), exp(mul(exponent, log(base))))
    return select(is_zero(exponent), _number(base, 1), result)


def sinh(z: Complex) -> Complex:
    return Complex(z.re.apply("sinh") * z.im.apply("cos"), polar(z.re.apply("cosh"), z.im).im)


def cosh(z: Complex) -> Complex:
    return Complex(z.re.apply("cosh") * z.im.apply("cos"), polar(z.re.apply("sinh"), z.im).im)


def tanh(z: Complex) -> Complex:
    """Kahan's form, which has no cancellation near the poles."""
    slope = z.im.apply("tan")
    secant = slope * slope + 1
    stretch = z.re.maximum(-_TANH_SATURATES).minimum(_TANH_SATURATES).apply("sinh")
    scale = secant * stretch * stretch + 1
    re = secant * (stretch * stretch + 1).apply("sqrt") * stretch / scale
    fade = ((z.re.apply("abs") - _TANH_SATURATES).maximum(0) * -2).apply("exp")
    return Complex(re, slope / scale * fade)


def asin(z: Complex) -> Complex:
    a, b = sqrt(Complex(1 - z.re, -z.im)), sqrt(Complex(z.re + 1, z.im))
    re = z.re.apply("atan2", a.re * b.re - a.im * b.im)
    return Complex(re, (a.re * b.im - a.im * b.re).apply("asinh"))


def acos(z: Complex) -> Complex:
    a, b = sqrt(Complex(1 - z.re, -z.im)), sqrt(Complex(z.re + 1, z.im))
    return Complex(a.re.apply("atan2", b.re) * 2, (b.re * a.im - b.im * a.re).apply("asinh"))


def acosh(z: Complex) -> Complex:
    a, b = sqrt(Complex(z.re - 1, z.im)), sqrt(Complex(z.re + 1, z.im))
    return Complex((a.re * b.re + a.im * b.im).apply("asinh"), a.im.apply("atan2", b.re) * 2)


def atanh(z: Complex) -> Complex:
    return _scaled(sub(log1p(z), log1p(neg(z))), 0.5)


def _turned(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """f(iz) / i: takes sinh to sin, asin to asinh, and so on."""

    def turned(z: Complex) -> Complex:
        result = function(Complex(-z.im, z.re))
        return Complex(result.im, -result.re)

    return turned


def sigmoid(z: Complex) -> Complex:
    return reciprocal(add(_number(z, 1), exp(neg(z))))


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
