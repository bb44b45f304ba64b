"""The real functions that nvFuser has and the graph's primitives do not."""

import math

from shapefuse._builder import Value
from shapefuse._dtypes import FLOAT64, extreme

# Below this, 1 - x has lost too many of x's digits to stand in for it.
_ERFCINV_TAIL = 2.0**-10
_NEWTON_STEPS = 3


def erfcinv(x: Value) -> Value:
    """In the tails, solves log erfc(y) = log x by Newton's method from the asymptotic value."""
    wide = x.to(FLOAT64)
    tail = wide.minimum(2 - wide)
    depth = -tail.apply("log")
    y = (depth - (depth * math.pi).apply("log") * 0.5).apply("sqrt")
    for _ in range(_NEWTON_STEPS):
        height = y.apply("erfc").apply("log")
        y = y + (height + depth) * (height + y * y).apply("exp") * (math.sqrt(math.pi) / 2)
    in_tail = (tail > 0) & (tail < _ERFCINV_TAIL)
    return in_tail.select(y.apply("copysign", 1 - wide), (1 - wide).apply("erfinv")).to(x.dtype)


def logical_right_shift(x: Value, count: Value) -> Value:
    lowest = x.builder.constant(extreme(x.dtype, highest=False), x.dtype)
    copies_of_sign = lowest.apply("shift_right", count).apply("shift_left", 1)
    shifts_out = (count < 0) | (count >= 8 * x.dtype.bytes)
    return shifts_out.select(0, x.apply("shift_right", count) & ~copies_of_sign)


def gcd(a: Value, b: Value) -> Value:
    """Euclid's algorithm, unrolled. It works below zero, where the lowest integer has room, and
    takes the nearer remainder, so that each step divides the numbers by at least 1 + sqrt(2)."""
    a, b = a.minimum(-a), b.minimum(-b)
    for _ in range(math.ceil(8 * a.dtype.bytes / math.log2(1 + math.sqrt(2))) + 1):
        remainder = a.apply("rem", b)
        a, b = b.eq(0).select(a, b), remainder.maximum(b - remainder)
    return -a
