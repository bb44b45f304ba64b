"""Functions of a float's representation."""

import math

from shapefuse._builder import Value
from shapefuse._dtypes import FLOAT8, FLOAT64, INT32, math_type
from shapefuse._operators.bits import as_bits
from shapefuse._operators.pointwise import isnan
from shapefuse._operators.promotion import promoted
from shapefuse._operators.table import Unsupported, lowers


@lowers("nextafter")
def nextafter(x: Value, towards: Value) -> Value:
    """Eager has no slope for it."""
    x, towards = promoted(x, towards)
    if not x.dtype.is_float or x.dtype in FLOAT8 or getattr(x.builder, "differentiates", False):
        raise Unsupported
    bits = as_bits(x)
    grows = (x < towards).eq(x > 0)
    moved = (bits + grows.to(bits.dtype) * 2 - 1).bitcast(x.dtype)
    tiniest = x.builder.constant(1, bits.dtype).bitcast(x.dtype).apply("copysign", towards)
    result = x.eq(towards).select(towards, x.eq(0).select(tiniest, moved))
    return (isnan(x) | isnan(towards)).select(math.nan, result)


@lowers("frexp.Tensor")
def frexp(x: Value) -> tuple[Value, Value]:
    """The mantissa is a product with powers of 2, which is exact and has the right slope."""
    if not x.dtype.is_float or x.dtype in FLOAT8:
        raise Unsupported
    wide = x.to(math_type(x.dtype))
    digits, bias = (52, 1023) if x.dtype is FLOAT64 else (23, 127)
    size = x.builder.detach(wide).apply("abs")
    is_regular = (size > 0) & (size < math.inf)
    # One step brings subnormal and very large numbers within reach of a single power.
    step = is_regular.select((size < 1).to(as_bits(size).dtype) * (2 * digits + 2) - digits - 1, 0)

    def power_of_two(exponent: Value) -> Value:
        return (exponent + bias).apply("shift_left", digits).bitcast(wide.dtype)

    stepped = as_bits(size * power_of_two(step)).apply("shift_right", digits) - (bias - 1)
    exponent = is_regular.select(stepped, 0)
    mantissa = wide * power_of_two(step) * power_of_two(-exponent)
    return mantissa.to(x.dtype), (exponent - step).to(INT32)
